/* What this machine offers: the cores that the process may use, and the processor's features. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { TEXT = 4096 };

static bool read_text(const char* folder, const char* name, char text[TEXT]) {
  char path[2 * TEXT];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  ssize_t length = read(file, text, TEXT - 1);
  close(file);
  text[length > 0 ? length : 0] = '\0';
  return length > 0;
}

/* Two threads of one core share its multipliers, so they count once. */
static int32_t physical_cores(void) {
  cpu_set_t allowed, cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return (int32_t)sysconf(_SC_NPROCESSORS_ONLN);
  CPU_ZERO(&cores);
  int32_t count = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    char folder[64], text[TEXT];
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
    long first = read_text(folder, "thread_siblings_list", text) ? strtol(text, NULL, 10) : cpu;
    count += !CPU_ISSET(first, &cores);
    CPU_SET(first, &cores);
  }
  return count;
}

/* Whole cores that the quota of one control group allows, or 0 if it has none. */
static long long quota_of(const char* group) {
  char text[TEXT], *rest;
  long long quota = 0, period = 0;
  if (read_text(group, "cpu.max", text)) {
    quota = strtoll(text, &rest, 10);
    period = strtoll(rest, NULL, 10);
  } else if (read_text(group, "cpu.cfs_quota_us", text)) {
    quota = strtoll(text, NULL, 10);
    period = read_text(group, "cpu.cfs_period_us", text) ? strtoll(text, NULL, 10) : 0;
  }
  return quota <= 0 || period <= 0 ? 0 : quota < period ? 1 : quota / period;
}

/* `cores`, limited by the group that follows `marker` in `groups` and by each group above it. */
static int32_t within_quotas(int32_t cores, const char* groups, const char* marker,
                             const char* root) {
  const char* found = strstr(groups, marker);
  if (!found) return cores;
  found += strlen(marker);
  char group[TEXT];
  snprintf(group, sizeof group, "%s%.*s", root, (int)strcspn(found, "\n"), found);
  while (strlen(group) >= strlen(root)) {
    long long quota = quota_of(group);
    if (quota && quota < cores) cores = (int32_t)quota;
    *strrchr(group, '/') = '\0';
  }
  return cores;
}

int32_t ts_usable_cores(void) {
  int32_t cores = physical_cores();
  char groups[TEXT];
  if (read_text("/proc/self", "cgroup", groups)) {
    cores = within_quotas(cores, groups, "0::", "/sys/fs/cgroup");
    cores = within_quotas(cores, groups, ":cpu,cpuacct:", "/sys/fs/cgroup/cpu");
    cores = within_quotas(cores, groups, ":cpu:", "/sys/fs/cgroup/cpu");
  }
  return cores < 1 ? 1 : cores > TS_MAX_THREADS ? TS_MAX_THREADS : cores;
}

#if defined(__x86_64__)

/* The words of CPUID that hold the flags, and the registers that the system preserves. */
enum { BASIC, STRUCTURED, EXTENDED };
typedef struct Flags {
  unsigned words[3], saved;
} Flags;

static Flags read_flags(void) {
  enum { OSXSAVE = 27 };
  Flags flags = {{0}, 0};
  unsigned unused;
  __get_cpuid(1, &unused, &unused, &flags.words[BASIC], &unused);
  __get_cpuid_count(7, 0, &unused, &flags.words[STRUCTURED], &unused, &unused);
  __get_cpuid(0x80000001, &unused, &unused, &flags.words[EXTENDED], &unused);
  if (flags.words[BASIC] >> OSXSAVE & 1) __asm__("xgetbv" : "=a"(flags.saved), "=d"(unused) : "c"(0));
  return flags;
}

static bool has_feature(Flags flags, const char* name) {
  enum { YMM = 0x06, ZMM = 0xe6 };
  static const struct {
    const char* name;
    uint8_t word, bit, state;
  } features[] = {
      {"sse3", BASIC, 0, 0},             {"ssse3", BASIC, 9, 0},
      {"fma", BASIC, 12, YMM},           {"cx16", BASIC, 13, 0},
      {"sse4.1", BASIC, 19, 0},          {"sse4.2", BASIC, 20, 0},
      {"movbe", BASIC, 22, 0},           {"popcnt", BASIC, 23, 0},
      {"avx", BASIC, 28, YMM},           {"f16c", BASIC, 29, YMM},
      {"bmi", STRUCTURED, 3, 0},         {"avx2", STRUCTURED, 5, YMM},
      {"bmi2", STRUCTURED, 8, 0},        {"avx512f", STRUCTURED, 16, ZMM},
      {"avx512dq", STRUCTURED, 17, ZMM}, {"avx512cd", STRUCTURED, 28, ZMM},
      {"avx512bw", STRUCTURED, 30, ZMM}, {"avx512vl", STRUCTURED, 31, ZMM},
      {"lzcnt", EXTENDED, 5, 0},
  };
  for (size_t i = 0; i < sizeof features / sizeof *features; ++i) {
    if (strcmp(features[i].name, name)) continue;
    return (flags.words[features[i].word] >> features[i].bit & 1) &&
           (flags.saved & features[i].state) == features[i].state;
  }
  return false;
}

#else

typedef int Flags;

static Flags read_flags(void) { return 0; }

static bool has_feature(Flags flags, const char* name) {
  (void)flags, (void)name;
  return false;
}

#endif

int32_t ts_check_processor(TSError* error) {
  Flags flags = read_flags();
  char missing[512] = "";
  for (const char* const* feature = ts_program.features; *feature; ++feature) {
    size_t used = strlen(missing);
    if (has_feature(flags, *feature)) continue;
    snprintf(missing + used, sizeof missing - used, "%s%s", used ? ", " : "", *feature);
  }
  if (!*missing) return 0;
  return ts_raise(error, "OSError",
                  "this processor lacks %s, which the library needs; compile it again for this one",
                  missing);
}
