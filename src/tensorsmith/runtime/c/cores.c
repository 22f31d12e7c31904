/* How many cores a POSIX system lets the process use. */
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

enum { SMALL_FILE = 4096 };

static bool read_small_file(const char* folder, const char* name, char text[SMALL_FILE]) {
  char path[2 * SMALL_FILE];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  ssize_t length = read(file, text, SMALL_FILE - 1);
  close(file);
  text[length > 0 ? length : 0] = '\0';
  return length > 0;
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
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return online_processors();
  CPU_ZERO(&cores);
  int32_t count = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    char folder[64], text[SMALL_FILE];
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
    bool listed = read_small_file(folder, "thread_siblings_list", text);
    long first = listed ? strtol(text, NULL, 10) : cpu;
    count += !CPU_ISSET(first, &cores);
    CPU_SET(first, &cores);
  }
  return count;
}

/* Whole cores that the quota of one control group allows, or 0 if it has none. */
static long long quota_of(const char* group) {
  char text[SMALL_FILE], *rest;
  long long quota = 0, period = 0;
  if (read_small_file(group, "cpu.max", text)) {
    quota = strtoll(text, &rest, 10);
    period = strtoll(rest, NULL, 10);
  } else if (read_small_file(group, "cpu.cfs_quota_us", text)) {
    quota = strtoll(text, NULL, 10);
    period = read_small_file(group, "cpu.cfs_period_us", text) ? strtoll(text, NULL, 10) : 0;
  }
  return quota <= 0 || period <= 0 ? 0 : quota < period ? 1 : quota / period;
}

/* `cores`, limited by the group that follows `marker` in `groups` and by each group above it. */
static int32_t within_quotas(int32_t cores, const char* groups, const char* marker,
                             const char* root) {
  const char* found = strstr(groups, marker);
  if (!found) return cores;
  found += strlen(marker);
  char group[SMALL_FILE];
  snprintf(group, sizeof group, "%s%.*s", root, (int)strcspn(found, "\n"), found);
  while (strlen(group) >= strlen(root)) {
    long long quota = quota_of(group);
    if (quota && quota < cores) cores = (int32_t)quota;
    *strrchr(group, '/') = '\0';
  }
  return cores;
}

int32_t ts_count_cores(void) {
  int32_t cores = physical_cores();
  char groups[SMALL_FILE];
  if (read_small_file("/proc/self", "cgroup", groups)) {
    cores = within_quotas(cores, groups, "0::", "/sys/fs/cgroup");
    cores = within_quotas(cores, groups, ":cpu,cpuacct:", "/sys/fs/cgroup/cpu");
    cores = within_quotas(cores, groups, ":cpu:", "/sys/fs/cgroup/cpu");
  }
  return cores;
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
