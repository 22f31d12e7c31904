/* platform.h on Linux, Android, macOS and iOS. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "platform.h"

#if defined(TS_POSIX)

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* Before glibc 2.34 these are in libpthread and libdl. A host without them runs on one thread. */
#if defined(TS_SHARED) && defined(__GLIBC__)
#pragma weak dlclose
#pragma weak dlopen
#pragma weak dlsym
#pragma weak pthread_create
#pragma weak pthread_join
#pragma weak pthread_sigmask
#define TS_MISSING(function) !(function)
#else
#define TS_MISSING(function) false
#endif

int64_t ts_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

int64_t ts_process(void) { return getpid(); }

void* ts_allocate_aligned(size_t bytes) {
  void* memory;
#if defined(__linux__)
  /* Huge pages spare a first call most of its page faults. */
  enum { HUGE_PAGE = 2 << 20 };
  if (bytes >= HUGE_PAGE) {
    if (posix_memalign(&memory, HUGE_PAGE, bytes)) return NULL;
    madvise(memory, bytes - bytes % HUGE_PAGE, MADV_HUGEPAGE);
    return memory;
  }
#endif
  return posix_memalign(&memory, TS_CACHE_LINE, bytes ? bytes : 1) ? NULL : memory;
}

void ts_free_aligned(void* memory) { free(memory); }

void* ts_host_symbol(const char* library, const char* name) {
  if (TS_MISSING(dlsym)) return NULL;
  void* function = dlsym(RTLD_DEFAULT, name);
#if defined(TS_SHARED) /* linking a static program would warn of `dlopen` */
  void* host = function || !library ? NULL : dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (host) {
    function = dlsym(host, name);
    dlclose(host);
  }
#else
  (void)library;
#endif
  return function;
}

#if defined(TS_DEVICE_TYPE)
void* ts_load_library(const char* file) {
  return TS_MISSING(dlopen) ? NULL : dlopen(file, RTLD_LAZY | RTLD_LOCAL);
}

void* ts_library_symbol(void* library, const char* name) { return dlsym(library, name); }
#endif

static void* run_thread(void* argument) {
  TSThread* thread = argument;
  thread->run(thread->argument);
  return NULL;
}

bool ts_start_thread(TSThread* thread) {
  if (TS_MISSING(pthread_create)) return false;
  /* The thread inherits this mask, so the host's signals go to the host's threads. */
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t handle;
  bool started = !pthread_create(&handle, NULL, run_thread, thread);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (started) thread->handle = (uintptr_t)handle;
  return started;
}

void ts_join_thread(TSThread* thread) { pthread_join((pthread_t)thread->handle, NULL); }

void ts_yield(void) { sched_yield(); }

#if defined(__linux__)

#include <sys/syscall.h>

/* From <linux/futex.h>, which not every system has installed. */
enum { PRIVATE_FUTEX_WAIT = 128, PRIVATE_FUTEX_WAKE = 129 };

void ts_init_signal(TSSignal* signal) { atomic_init(&signal->value, 0); }

void ts_await_signal(TSSignal* signal, uint32_t seen) {
  syscall(SYS_futex, &signal->value, (long)PRIVATE_FUTEX_WAIT, (long)seen, NULL, NULL, 0L);
}

void ts_wake_all(TSSignal* signal) {
  syscall(SYS_futex, &signal->value, (long)PRIVATE_FUTEX_WAKE, (long)INT_MAX, NULL, NULL, 0L);
}

#else

void ts_init_signal(TSSignal* signal) {
  *signal = (TSSignal){0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

void ts_await_signal(TSSignal* signal, uint32_t seen) {
  pthread_mutex_lock(&signal->lock);
  if (atomic_load(&signal->value) == seen) pthread_cond_wait(&signal->changed, &signal->lock);
  pthread_mutex_unlock(&signal->lock);
}

void ts_wake_all(TSSignal* signal) {
  pthread_mutex_lock(&signal->lock);
  pthread_cond_broadcast(&signal->changed);
  pthread_mutex_unlock(&signal->lock);
}

#endif
#endif
