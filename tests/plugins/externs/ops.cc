#include <sstream>

#include "detail/kernels.h"
#include "plugin_base.h"

namespace acme {

// Loading must construct these, and unloading must destroy them.
static const std::string kComplaint = std::string("found a NaN, which has no size, at") + " ";
static thread_local std::vector<size_t> counts;

template <typename T>
void saturate_all(const T* x, T* y, size_t count, T top) {
  counts.assign(1, count);
  for (size_t at = 0; at < counts[0]; ++at) {
    if (x[at] != x[at]) {
      std::ostringstream text;
      text << kComplaint << at;
      throw std::runtime_error(text.str());
    }
    y[at] = x[at] > top ? top : x[at] < -top ? -top : x[at];
  }
}

using tensorsmith::plugin::bfloat16;
using tensorsmith::plugin::float16;
template void saturate_all(const bfloat16*, bfloat16*, size_t, bfloat16);
template void saturate_all(const float*, float*, size_t, float);
template void saturate_all(const double*, double*, size_t, double);
template void saturate_all(const float16*, float16*, size_t, float16);

}  // namespace acme
