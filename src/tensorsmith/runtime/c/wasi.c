/* platform.h on WebAssembly, which has one thread and no other libraries. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "platform.h"

#if defined(__wasi__)

#include <stdlib.h>
#include <time.h>

int64_t ts_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

int64_t ts_process(void) { return 0; }

void* ts_allocate_aligned(size_t bytes) { return aligned_alloc(TS_CACHE_LINE, bytes ? bytes : 1); }

void ts_free_aligned(void* memory) { free(memory); }

void* ts_host_symbol(const char* library, const char* name) { return NULL; }

int32_t ts_count_cores(void) { return 1; }

bool ts_start_thread(TSThread* thread) { return false; }

void ts_join_thread(TSThread* thread) {}

void ts_yield(void) {}

void ts_init_signal(TSSignal* signal) { atomic_init(&signal->value, 0); }

void ts_await_signal(TSSignal* signal, uint32_t seen) {}

void ts_wake_all(TSSignal* signal) {}

#endif
