/* All that the runtime needs beyond ISO C. One of posix.c, windows.c and wasi.c provides it. */
#ifndef TENSORSMITH_PLATFORM_H
#define TENSORSMITH_PLATFORM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TS_CACHE_LINE 64

#if !defined(_WIN32) && !defined(__wasi__)
#define TS_POSIX
#endif

#if defined(TS_POSIX) && !defined(__linux__)
#include <pthread.h>
#endif

/* Nanoseconds on a clock that never goes back. */
int64_t ts_now(void);

/* Differs between a process and one that it forked. */
int64_t ts_process(void);

/* Memory that starts on a cache line, or null. */
void* ts_allocate_aligned(size_t bytes);
void ts_free_aligned(void* memory);

/* A function of the program, or of its shared library `library` if that is loaded; else null. */
void* ts_host_symbol(const char* library, const char* name);

/* Only in a library for a GPU. The first gives null if `file` cannot be loaded. */
void* ts_load_library(const char* file);
void* ts_library_symbol(void* library, const char* name);

/* The cores that this process may use. Two threads of one core count once. */
int32_t ts_count_cores(void);

/* The threads that `run` starts may use those cores, even if the caller is pinned to one. */
void ts_run_unpinned(void (*run)(void* argument), void* argument);

typedef struct TSThread {
  void (*run)(void* argument);
  void* argument;
  uintptr_t handle;
} TSThread;

/* False if the system gives no thread. `thread` must stay where it is until it is joined. */
bool ts_start_thread(TSThread* thread);
void ts_join_thread(TSThread* thread);
void ts_yield(void);

/* A word that threads can sleep on. */
typedef struct TSSignal {
  _Atomic uint32_t value;
#if defined(_WIN32)
  void *lock, *changed;
#elif defined(TS_POSIX) && !defined(__linux__)
  pthread_mutex_t lock;
  pthread_cond_t changed;
#endif
} TSSignal;

/* A signal holds nothing that needs releasing. */
void ts_init_signal(TSSignal* signal);
/* Sleeps only if the value is still `seen`, and may wake for no reason. */
void ts_await_signal(TSSignal* signal, uint32_t seen);
void ts_wake_all(TSSignal* signal);

#endif
