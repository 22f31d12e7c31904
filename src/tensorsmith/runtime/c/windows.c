/* platform.h on Windows. */
#include "platform.h"

#if defined(_WIN32)

#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <malloc.h>
#include <stdarg.h>
#include <stdio.h>
#include <windows.h>

int64_t ts_now(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  int64_t seconds = ticks.QuadPart / rate.QuadPart, rest = ticks.QuadPart % rate.QuadPart;
  return seconds * 1000000000 + rest * 1000000000 / rate.QuadPart;
}

int64_t ts_process(void) { return 0; }

void* ts_allocate_aligned(size_t bytes) { return _aligned_malloc(bytes ? bytes : 1, TS_CACHE_LINE); }

void ts_free_aligned(void* memory) { _aligned_free(memory); }

void* ts_host_symbol(const char* library, const char* name) {
  HMODULE host = GetModuleHandleA(library);
  return host ? (void*)GetProcAddress(host, name) : NULL;
}

void* ts_load_library(const char* file) { return LoadLibraryA(file); }

void* ts_library_symbol(void* library, const char* name) {
  return (void*)GetProcAddress(library, name);
}

int32_t ts_count_cores(void) {
  DWORD_PTR allowed, all;
  DWORD bytes = 0;
  GetLogicalProcessorInformation(NULL, &bytes);
  SYSTEM_LOGICAL_PROCESSOR_INFORMATION* parts = malloc(bytes);
  if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) || !allowed) allowed = ~0ull;
  int32_t cores = 0;
  if (parts && GetLogicalProcessorInformation(parts, &bytes)) {
    for (size_t i = 0; i < bytes / sizeof *parts; ++i) {
      cores += parts[i].Relationship == RelationProcessorCore && parts[i].ProcessorMask & allowed;
    }
  }
  free(parts);
  return cores;
}

static HMODULE this_module(DWORD flags) {
  HMODULE module = NULL;
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags, (LPCSTR)this_module, &module);
  return module;
}

static DWORD WINAPI run_thread(void* argument) {
  TSThread* thread = argument;
  thread->run(thread->argument);
  FreeLibraryAndExitThread(this_module(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT), 0);
}

/* Joining a thread while a DLL unloads would deadlock, so each thread keeps the DLL loaded. */
bool ts_start_thread(TSThread* thread) {
  HMODULE module = this_module(0);
  thread->handle = (uintptr_t)CreateThread(NULL, 0, run_thread, thread, 0, NULL);
  if (!thread->handle) FreeLibrary(module);
  return thread->handle;
}

void ts_join_thread(TSThread* thread) {
  WaitForSingleObject((HANDLE)thread->handle, INFINITE);
  CloseHandle((HANDLE)thread->handle);
}

void ts_yield(void) { SwitchToThread(); }

void ts_init_signal(TSSignal* signal) { *signal = (TSSignal){0, NULL, NULL}; }

void ts_await_signal(TSSignal* signal, uint32_t seen) {
  SRWLOCK* lock = (SRWLOCK*)&signal->lock;
  AcquireSRWLockExclusive(lock);
  if (atomic_load(&signal->value) == seen) {
    SleepConditionVariableSRW((CONDITION_VARIABLE*)&signal->changed, lock, INFINITE, 0);
  }
  ReleaseSRWLockExclusive(lock);
}

void ts_wake_all(TSSignal* signal) {
  AcquireSRWLockExclusive((SRWLOCK*)&signal->lock);
  WakeAllConditionVariable((CONDITION_VARIABLE*)&signal->changed);
  ReleaseSRWLockExclusive((SRWLOCK*)&signal->lock);
}

/* Our DLL links nothing but the system's DLLs. The rest is what a static C library would add. */
#if defined(TS_SHARED)

int vsnprintf(char* out, size_t size, const char* format, va_list values) {
  return __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, out, size, format,
                                 NULL, values);
}

int snprintf(char* out, size_t size, const char* format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(out, size, format, values);
  va_end(values);
  return length;
}

/* The compiler makes these calls out of others. `volatile` keeps it from doing so here. */
float ldexpf(float x, int exponent) {
  volatile double wide = x;
  return (float)__builtin_ldexp(wide, exponent);
}

void sincos(double x, double* sine, double* cosine) {
  volatile double same = x;
  *sine = __builtin_sin(x);
  *cosine = __builtin_cos(same);
}

/* The linker sorts thread-local variables between these two, and the loader reads `_tls_used`. */
ULONG _tls_index;
__attribute__((section(".tls"))) char _tls_start = 0;
__attribute__((section(".tls$ZZZ"))) char _tls_end = 0;
const IMAGE_TLS_DIRECTORY _tls_used = {(ULONG_PTR)&_tls_start, (ULONG_PTR)&_tls_end,
                                       (ULONG_PTR)&_tls_index, 0};

/* Touches each page of a new frame of %rax bytes in turn, as the stack's guard page requires. */
__attribute__((naked)) void ___chkstk_ms(void) {
  __asm__(
      "push %rcx\n push %rax\n lea 24(%rsp), %rcx\n"
      "1: cmp $4096, %rax\n jbe 2f\n"
      "sub $4096, %rcx\n test %rcx, (%rcx)\n sub $4096, %rax\n jmp 1b\n"
      "2: sub %rax, %rcx\n test %rcx, (%rcx)\n"
      "pop %rax\n pop %rcx\n ret");
}

#endif
#endif
