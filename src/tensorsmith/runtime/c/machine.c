/* What this machine offers: the cores that the process may use, and the processor's features. */
#include <string.h>

#include "runtime.h"

int32_t ts_usable_cores(void) {
  int32_t cores = ts_count_cores();
  return cores < 1 ? 1 : cores > TS_MAX_THREADS ? TS_MAX_THREADS : cores;
}

#if defined(__x86_64__)

#include <cpuid.h>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

/* The words of CPUID that hold the flags, and the registers that the system preserves. */
enum { BASIC, STRUCTURED, STRUCTURED_ECX, STRUCTURED_EDX, LEAF1, LEAF1_EDX, EXTENDED, WORDS };
enum { YMM = 0x06, ZMM = 0xe6, APX = 1 << 19 };
typedef struct Flags {
  unsigned words[WORDS], saved;
} Flags;

static Flags read_flags(void) {
  enum { OSXSAVE = 27 };
  Flags flags = {{0}, 0};
  unsigned unused;
  __get_cpuid(1, &unused, &unused, &flags.words[BASIC], &unused);
  unsigned last = 0;
  __get_cpuid_count(7, 0, &last, &flags.words[STRUCTURED], &flags.words[STRUCTURED_ECX],
                    &flags.words[STRUCTURED_EDX]);
  if (last) __get_cpuid_count(7, 1, &flags.words[LEAF1], &unused, &unused, &flags.words[LEAF1_EDX]);
  __get_cpuid(0x80000001, &unused, &unused, &flags.words[EXTENDED], &unused);
  if (flags.words[BASIC] >> OSXSAVE & 1) {
    __asm__ volatile("xgetbv" : "=a"(flags.saved), "=d"(unused) : "c"(0));
  }
#if defined(__APPLE__)
  /* macOS starts to preserve a thread's AVX-512 registers only when it first uses them. */
  int offered = 0;
  size_t size = sizeof offered;
  if (!sysctlbyname("hw.optional.avx512f", &offered, &size, NULL, 0) && offered) flags.saved |= ZMM;
#endif
  return flags;
}

static bool has_feature(Flags flags, const char* name) {
  static const struct {
    const char* name;
    uint8_t word, bit;
    unsigned state;
  } features[] = {
      {"sse3", BASIC, 0, 0},
      {"ssse3", BASIC, 9, 0},
      {"fma", BASIC, 12, YMM},
      {"cx16", BASIC, 13, 0},
      {"sse4.1", BASIC, 19, 0},
      {"sse4.2", BASIC, 20, 0},
      {"movbe", BASIC, 22, 0},
      {"popcnt", BASIC, 23, 0},
      {"avx", BASIC, 28, YMM},
      {"f16c", BASIC, 29, YMM},
      {"bmi", STRUCTURED, 3, 0},
      {"avx2", STRUCTURED, 5, YMM},
      {"bmi2", STRUCTURED, 8, 0},
      {"avx512f", STRUCTURED, 16, ZMM},
      {"avx512dq", STRUCTURED, 17, ZMM},
      {"avx512cd", STRUCTURED, 28, ZMM},
      {"avx512bw", STRUCTURED, 30, ZMM},
      {"avx512vl", STRUCTURED, 31, ZMM},
      {"lzcnt", EXTENDED, 5, 0},
      {"avxvnni", LEAF1, 4, YMM},
      {"avx512vnni", STRUCTURED_ECX, 11, ZMM},
      /* Only the flags that exported C is compiled with ask for the rest. */
      {"sse4a", EXTENDED, 6, 0},
      {"xop", EXTENDED, 11, YMM},
      {"fma4", EXTENDED, 16, YMM},
      {"tbm", EXTENDED, 21, 0},
      {"avx512ifma", STRUCTURED, 21, ZMM},
      {"avx512vbmi", STRUCTURED_ECX, 1, ZMM},
      {"avx512vbmi2", STRUCTURED_ECX, 6, ZMM},
      {"gfni", STRUCTURED_ECX, 8, 0},
      {"avx512bitalg", STRUCTURED_ECX, 12, ZMM},
      {"avx512vpopcntdq", STRUCTURED_ECX, 14, ZMM},
      {"avx512fp16", STRUCTURED_EDX, 23, ZMM},
      {"avx512bf16", LEAF1, 5, ZMM},
      {"avxifma", LEAF1, 23, YMM},
      {"avxvnniint8", LEAF1_EDX, 4, YMM},
      {"avxneconvert", LEAF1_EDX, 5, YMM},
      {"avxvnniint16", LEAF1_EDX, 10, YMM},
      {"apx_f", LEAF1_EDX, 21, APX},
  };
  for (size_t i = 0; i < sizeof features / sizeof *features; ++i) {
    if (strcmp(features[i].name, name)) continue;
    return (flags.words[features[i].word] >> features[i].bit & 1) &&
           (flags.saved & features[i].state) == features[i].state;
  }
  return false;
}

#elif defined(__aarch64__) && defined(__APPLE__)

#include <sys/sysctl.h>

typedef int Flags;

static Flags read_flags(void) { return 0; }

static bool has_feature(Flags flags, const char* name) {
  static const struct {
    const char *name, *key;
    bool on_every_mac; /* macOS 11 cannot be asked */
  } features[] = {
      {"dotprod", "hw.optional.arm.FEAT_DotProd", true}, {"fp16", "hw.optional.arm.FEAT_FP16", true},
      {"fp16fml", "hw.optional.arm.FEAT_FHM", true},     {"i8mm", "hw.optional.arm.FEAT_I8MM", false},
      {"bf16", "hw.optional.arm.FEAT_BF16", false},
  };
  for (size_t i = 0, size = sizeof flags; i < sizeof features / sizeof *features; ++i) {
    if (strcmp(features[i].name, name)) continue;
#if defined(__ENVIRONMENT_MAC_OS_X_VERSION_MIN_REQUIRED__)
    if (features[i].on_every_mac) return true;
#endif
    return !sysctlbyname(features[i].key, &flags, &size, NULL, 0) && flags;
  }
  return false;
}

#elif defined(__aarch64__) || defined(__riscv)

#include <sys/auxv.h>

/* The low half of AT_HWCAP, and above it that of AT_HWCAP2. */
typedef uint64_t Flags;

static Flags read_flags(void) { return (uint32_t)getauxval(AT_HWCAP) | getauxval(AT_HWCAP2) << 32; }

static bool has_feature(Flags flags, const char* name) {
  static const char* const features[64] = {
#if defined(__riscv)
      ['v' - 'a'] = "v",
#else
      [8] = "atomics",  [10] = "fp16",     [17] = "sha3",      [20] = "dotprod",   [22] = "sve",
      [23] = "fp16fml", [32 + 1] = "sve2", [32 + 13] = "i8mm", [32 + 14] = "bf16",
#endif
  };
  for (int bit = 0; bit < 64; ++bit) {
    if (features[bit] && !strcmp(features[bit], name)) return flags >> bit & 1;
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

/* Exported C has a list of its own, which follows the flags that it is compiled with. */
#ifndef TS_FEATURES
#define TS_FEATURES ts_program.features
#endif

int32_t ts_choose_level(TSError* error) {
  Flags flags = read_flags();
  int32_t level = 0;
  while (TS_FEATURES[level]) ++level;
  TSText missing = {""};
  while (level--) {
    missing = (TSText){""};
    for (const char* const* feature = TS_FEATURES[level]; *feature; ++feature) {
      if (!has_feature(flags, *feature)) ts_list(&missing, *feature);
    }
    if (!*missing.text) return level;
  }
  return ts_raise(error, "OSError",
                  "this processor lacks %s, which the library needs; compile it again for this one",
                  missing.text);
}
