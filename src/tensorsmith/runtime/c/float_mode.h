/* How a thread rounds floats, and whether it flushes denormals, which <fenv.h> cannot ask.
 *
 * A mode leaves out traps: workers block signals, so one in a worker would end the process.
 */
#ifndef TENSORSMITH_FLOAT_MODE_H
#define TENSORSMITH_FLOAT_MODE_H

#include <stdint.h>

typedef uint64_t TSFloatMode;

#if defined(__x86_64__)

/* MXCSR, and above it the control word of the x87 unit, which the C library consults. */
static inline TSFloatMode ts_float_mode(void) {
  enum { SSE_FLAGS = 0x3f, SSE_NO_TRAPS = 0x1f80, X87_NO_TRAPS = 0x3f };
  uint32_t sse;
  uint16_t x87;
  __asm__ volatile("stmxcsr %0\n fnstcw %1" : "=m"(sse), "=m"(x87));
  return (TSFloatMode)(x87 | X87_NO_TRAPS) << 32 | (sse & ~SSE_FLAGS) | SSE_NO_TRAPS;
}

static inline void ts_set_float_mode(TSFloatMode mode) {
  uint32_t sse = (uint32_t)mode;
  uint16_t x87 = (uint16_t)(mode >> 32);
  __asm__ volatile("ldmxcsr %0\n fldcw %1" : : "m"(sse), "m"(x87));
}

#elif defined(__aarch64__)

static inline TSFloatMode ts_float_mode(void) {
  enum { FPCR_TRAPS = 0x9f00 };
  TSFloatMode mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode & ~(TSFloatMode)FPCR_TRAPS;
}

static inline void ts_set_float_mode(TSFloatMode mode) {
  __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}

#elif defined(__riscv_flen)

static inline TSFloatMode ts_float_mode(void) {
  unsigned long mode;
  __asm__ volatile("frrm %0" : "=r"(mode));
  return mode;
}

static inline void ts_set_float_mode(TSFloatMode mode) {
  __asm__ volatile("fsrm %0" : : "r"((unsigned long)mode));
}

#else

/* WebAssembly has one mode. */
static inline TSFloatMode ts_float_mode(void) { return 0; }
static inline void ts_set_float_mode(TSFloatMode mode) { (void)mode; }

#endif
#endif
