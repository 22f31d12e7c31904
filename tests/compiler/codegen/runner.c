/* Runs a library on three threads. Its parameters are raw tensors in the files 0, 1 and so on.
 *
 * The library is the file "library.bin", or else LINKED lists the functions of those linked in.
 * If there is a file "another_float_mode", the mode changes once the workers have started.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#if defined(_WIN32)
#include <windows.h>
#elif !defined(LINKED)
#include <dlfcn.h>
#endif

#include "tensorsmith.h"

enum { MOST_PARAMETERS = 100 };

static void transfer(int number, TSTensor* tensor, size_t bytes, bool writes) {
  char name[3] = {(char)('0' + number / 10), (char)('0' + number % 10)};
  FILE* file = fopen(name + (number < 10), writes ? "wb" : "rb");
  size_t done = writes ? fwrite(tensor->data, 1, bytes, file) : fread(tensor->data, 1, bytes, file);
  if (fclose(file) || done != bytes) exit(3);
}

static void check(const TSLibrary* library, int32_t status) {
  if (!status) return;
  puts(library->last_error()->message);
  exit(1);
}

/* Long enough for idle workers to go to sleep. */
static void rest(void) {
#if defined(_WIN32)
  Sleep(20);
#else
  nanosleep(&(struct timespec){0, 20 * 1000 * 1000}, NULL);
#endif
}

/* Rounds upwards, and flushes denormals where the processor can. */
static void change_float_mode(void) {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0xc040);
#elif defined(__aarch64__)
  __asm__ volatile("msr fpcr, %0" : : "r"(1ul << 24 | 1ul << 22));
#elif defined(__riscv)
  __asm__ volatile("fsrmi 3");
#endif
}

/* Gives the number of files that it used, from `first` on. */
static int run(const TSLibrary* library, int first) {
  static TSTensor tensors[MOST_PARAMETERS];
  static TSValue values[MOST_PARAMETERS];
  static size_t bytes[MOST_PARAMETERS];
  int count = 0;
  for (const TSParameter* p; (p = library->parameter(0, count)); ++count) {
    bytes[count] = p->dtype.bits / 8;
    for (int axis = 0; axis < p->ndim; ++axis) bytes[count] *= (size_t)p->shape[axis];
    tensors[count] = (TSTensor){malloc(bytes[count]), {TS_CPU, 0}, p->ndim, p->dtype, p->shape};
    values[count] = (TSValue){.tag = TS_TAG_TENSOR, .as.pointer = &tensors[count]};
    if (!p->is_output) transfer(first + count, &tensors[count], bytes[count], false);
  }
  TSInstance *instance, *automatic;
  check(library, library->create(NULL, &automatic));
  check(library, library->create(&(TSOptions){sizeof(TSOptions), 3}, &instance));
  for (int repeat = 0; repeat < 2; ++repeat) {
    check(library, library->call(instance, 0, values, count, NULL));
    rest();
    if (fopen("another_float_mode", "rb")) change_float_mode();
  }
  library->destroy(instance);
  library->destroy(automatic);
  for (int i = 0; i < count; ++i) {
    if (library->parameter(0, i)->is_output) transfer(first + i, &tensors[i], bytes[i], true);
  }
  return count;
}

int main(void) {
#if defined(LINKED)
  TSLibraryFunction libraries[] = {LINKED};
#elif defined(_WIN32)
  HMODULE file = LoadLibraryA(".\\library.bin");
  if (!file) return 2;
  TSLibraryFunction libraries[] = {(TSLibraryFunction)GetProcAddress(file, "tensorsmith_library")};
#else
  void* file = dlopen("./library.bin", RTLD_NOW);
  if (!file) return puts(dlerror()), 2;
  TSLibraryFunction libraries[] = {(TSLibraryFunction)dlsym(file, "tensorsmith_library")};
#endif
  int used = 0;
  for (size_t i = 0; i < sizeof libraries / sizeof *libraries; ++i) used += run(libraries[i](), used);
  return 0;
}

#if !defined(LINKED)
/* A C library's start-up code would take long to build for each target, so this does without. */
void __main(void) {}
#if defined(__x86_64__)
__attribute__((force_align_arg_pointer))
#endif
void _start(void) { exit(main()); }
#endif
