/* How many cores a POSIX system lets the process use. runtime/cores.py does the same for builds. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "platform.h"

#if defined(__linux__)

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_PATH = 4096 };

/* Gives each line of a file to `take`, without its newline. */
static void each_line(const char* path, void (*take)(char* line, void* state), void* state) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  FILE* file = descriptor < 0 ? NULL : fdopen(descriptor, "r");
  if (!file) return;
  char* line = NULL;
  for (size_t size = 0; getdelim(&line, &size, '\n', file) > 0; take(line, state)) {
    line[strcspn(line, "\n")] = '\0';
  }
  free(line);
  fclose(file);
}

static bool is_there(const char* path) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  return descriptor >= 0 && !close(descriptor);
}

typedef struct Numbers {
  long long first, second;
} Numbers;

static void take_numbers(char* line, void* state) {
  Numbers* numbers = state;
  numbers->first = strtoll(line, &line, 10);
  numbers->second = strtoll(line, NULL, 10);
}

/* What a file of the kernel's starts with. A number that is not there is 0, or less. */
static Numbers numbers_in(const char* folder, const char* name) {
  char path[2 * LONGEST_PATH];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  Numbers numbers = {-1, -1};
  each_line(path, take_numbers, &numbers);
  return numbers;
}

/* OpenMP pins the thread that loads it to the first of its places, and new threads inherit that.
 * All its places together are what the process had before. */
static void undo_openmp(const char* library, cpu_set_t* mask) {
  int (*count_places)(void) = (int (*)(void))ts_host_symbol(library, "omp_get_num_places");
  void (*list)(int, int*) = (void (*)(int, int*))ts_host_symbol(library, "omp_get_place_proc_ids");
  cpu_set_t places;
  CPU_ZERO(&places);
  for (int place = 0; count_places && list && place < count_places(); ++place) {
    int cpus[CPU_SETSIZE + 1];
    memset(cpus, -1, sizeof cpus);
    list(place, cpus);
    for (int* cpu = cpus; *cpu >= 0; ++cpu) CPU_SET(*cpu, &places);
    if (!place && !CPU_EQUAL(&places, mask)) return;
    *mask = places;
  }
}

static void take_mapping(char* line, void* mask) {
  const char* name = strrchr(line, '/');
  if (name && strstr(name, "omp") && strstr(line, " r-xp ")) undo_openmp(strchr(line, '/'), mask);
}

/* The calling thread's processors, or those that it had before OpenMP pinned it. */
static bool allowed_processors(cpu_set_t* mask) {
  if (sched_getaffinity(0, sizeof *mask, mask)) return false;
  /* A question would start an OpenMP runtime that is idle, so ask only where it pins threads. */
  if (getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
      getenv("KMP_AFFINITY")) {
    undo_openmp(NULL, mask);
    each_line("/proc/self/maps", take_mapping, mask);
  }
  return true;
}

/* Android is built with musl's headers, which number the questions of `sysconf` differently. */
static int32_t online_processors(void) {
#if defined(__ANDROID__)
  return 1;
#else
  return (int32_t)sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

/* Two threads of one core share its multipliers, so they count once. */
static int32_t physical_cores(void) {
  cpu_set_t allowed, cores;
  if (!allowed_processors(&allowed)) return online_processors();
  CPU_ZERO(&cores);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    char folder[64];
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
    long long first = numbers_in(folder, "thread_siblings_list").first;
    CPU_SET(first < 0 ? cpu : first, &cores);
  }
  return CPU_COUNT(&cores);
}

/* Limits `cores` to the quota of one control group, rounded to the nearest core. */
static void obey_quota(const char* group, int32_t* cores) {
  Numbers limit = numbers_in(group, "cpu.max");
  long long quota = limit.first, period = limit.second;
  if (quota < 0) {
    quota = numbers_in(group, "cpu.cfs_quota_us").first;
    period = numbers_in(group, "cpu.cfs_period_us").first;
  }
  if (quota <= 0 || period <= 0) return;
  long long whole = quota < period ? 1 : (quota + period / 2) / period;
  if (whole < *cores) *cores = (int32_t)whole;
}

/* Limits `cores` by the group `path` of the hierarchy at `mount`, and by each group above it. */
static void obey_quotas(const char* mount, const char* path, int32_t* cores) {
  char group[LONGEST_PATH];
  size_t top = (size_t)snprintf(group, sizeof group, "/sys/fs/cgroup/%.64s", mount);
  /* A container may have only its own part of the hierarchy, which lacks the first names. */
  for (;; path += 1 + strcspn(path + 1, "/")) {
    snprintf(group + top, sizeof group - top, "%s", path);
    if (!*path || is_there(group)) break;
  }
  for (; strlen(group) >= top; *strrchr(group, '/') = '\0') obey_quota(group, cores);
}

/* A line is NUMBER:CONTROLLERS:PATH. In version 2 it names no controllers. */
static void take_group(char* line, void* cores) {
  char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : NULL;
  if (!path) return;
  *path++ = '\0';
  char listed[256];
  snprintf(listed, sizeof listed, ",%s,", controllers);
  if (*controllers && !strstr(listed, ",cpu,")) return;
  obey_quotas(controllers, path, cores);
  /* The folder of several controllers may list them in another order. Then this links to it. */
  if (strchr(controllers, ',')) obey_quotas("cpu", path, cores);
}

int32_t ts_count_cores(void) {
  int32_t cores = physical_cores();
  each_line("/proc/self/cgroup", take_group, &cores);
  return cores;
}

void ts_run_unpinned(void (*run)(void*), void* argument) {
  cpu_set_t own, wide;
  bool known = !sched_getaffinity(0, sizeof own, &own) && allowed_processors(&wide);
  /* A thread with one processor has none to share, so take those of the main thread. */
  if (known && CPU_COUNT(&wide) == 1) sched_getaffinity(getpid(), sizeof wide, &wide);
  bool moved = known && CPU_COUNT(&wide) > CPU_COUNT(&own);
  if (moved) sched_setaffinity(0, sizeof wide, &wide);
  run(argument);
  if (moved) sched_setaffinity(0, sizeof own, &own);
}

#elif defined(__APPLE__)

#include <sys/sysctl.h>

/* Level 0 is the fast cores. Intel Macs have no levels. */
int32_t ts_count_cores(void) {
  int32_t cores = 1;
  size_t size = sizeof cores;
  if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &size, NULL, 0)) {
    sysctlbyname("hw.physicalcpu", &cores, &size, NULL, 0);
  }
  return cores;
}

#elif defined(TS_POSIX)

#include <unistd.h>

int32_t ts_count_cores(void) { return (int32_t)sysconf(_SC_NPROCESSORS_ONLN); }

#endif

#if !defined(__linux__)
/* Elsewhere a new thread does not inherit its starter's processors. */
void ts_run_unpinned(void (*run)(void*), void* argument) { run(argument); }
#endif
