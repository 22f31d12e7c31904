/* Seeds for the random operators that have none of their own. */
#include "runtime.h"

int64_t ts_fresh_seed(void) {
  /* The count sets draws apart. Its address, the process and the time set programs apart. */
  static _Atomic uint32_t draws;
  const uint64_t parts[] = {(uintptr_t)&draws, (uint64_t)ts_process(), (uint64_t)ts_now(), ++draws};
  uint64_t seed = 0;
  for (size_t at = 0; at < sizeof parts / sizeof *parts; ++at) {
    seed = (seed ^ (seed >> 32) ^ parts[at]) * 0x9E3779B97F4A7C15u;
  }
  return (int64_t)seed;
}
