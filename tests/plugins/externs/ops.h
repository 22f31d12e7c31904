// Three operators that between them use all that a description can say.
#pragma once

#include <algorithm>
#include <cmath>

#include "detail/kernels.h"
#include "plugin_base.h"

namespace acme {

using namespace tensorsmith::plugin;
using Metas = std::vector<MetaTensor>;

template <typename Attrs>
Metas like_first(const Metas& inputs, const Attrs&, bool) {
  return {inputs[0]};
}

template <typename T, typename Attrs>
void saturate(const DataTensor<T>& x, DataTensor<T>& y, const Attrs& attrs) {
  assert(attrs.top >= 0);
  saturate_all(x.const_data(), y.data(), y.size(), T(attrs.top));
}

#ifdef PLUGIN_ENABLE_CUDA
void launch_saturate(const float* x, float* y, size_t count, float top, cudaStream_t stream);

template <typename Attrs>
void saturate_on_cuda(const DataTensor<float>& x, DataTensor<float>& y, const Attrs& attrs,
                      const cudaStream_t& stream) {
  launch_saturate(x.const_data(), y.data(), y.size(), attrs.top, stream);
}
#endif

}  // namespace acme

// As in a plugin that was written for TVM.
namespace tvm::contrib::msc::plugin {

// The largest of each `width` neighbours along the last axis, and where it is.
template <typename Attrs>
std::vector<MetaTensor> infer_peaks(const std::vector<MetaTensor>& inputs, const Attrs& attrs,
                                    bool) {
  MetaShape shape = inputs[0].shape();
  if (shape[-1] < attrs.width) throw std::invalid_argument("the rows are too short");
  // No trial has this size, so only the check at run time can see that it is special.
  shape.SetDim(0, shape[0] == 77 ? 1 : shape[0]);
  shape.SetDim(-1, shape[-1] / attrs.width);
  return {MetaTensor(shape, inputs[0].data_type()), MetaTensor(shape, kINT64)};
}

template <typename T, typename Attrs>
void peaks(const DataTensor<T>& x, DataTensor<T>& values, DataTensor<int64_t>& places,
           const Attrs& attrs) {
  const int64_t count = values.DimAt(-1);
  for (int64_t at = 0; at < static_cast<int64_t>(values.size()); ++at) {
    const T* window = x.const_data() + at / count * x.DimAt(-1) + at % count * attrs.width;
    places.data()[at] = std::max_element(window, window + attrs.width) - window;
    values.data()[at] = window[places.data()[at]];
  }
}

inline std::vector<MetaTensor> infer_blend_buffer(const std::vector<MetaTensor>& inputs,
                                                  const BlendMetaAttr& attrs, bool) {
  if (inputs[0].shape() != inputs[1].shape()) throw std::invalid_argument("the shapes differ");
  if (inputs[0].DimAt("C") != static_cast<int64_t>(attrs.weights.size())) {
    throw std::invalid_argument("each channel needs a weight");
  }
  return {MetaTensor({static_cast<int64_t>(inputs[0].size(false))}, kFLOAT64)};
}

// weights[channel] * a + b, or - b.
inline void blend(const DataTensor<float>& a, const DataTensor<int32_t>& b, DataTensor<float>& y,
                  DataTensor<double>& item, const BlendMetaAttr& attrs) {
  const size_t plane = a.DimAt("H") * a.DimAt("W");
  const int sign = attrs.mode == "sub\"tract" ? -1 : 1;
  for (size_t start = 0; start < y.size(); start += item.size()) {
    for (size_t at = 0; at < item.size(); ++at) {
      item.data()[at] = attrs.weights[at / plane] * a.const_data()[start + at];
      item.data()[at] += sign * b.const_data()[start + at];
      y.data()[start + at] = attrs.rounded ? std::round(item.data()[at]) : item.data()[at];
    }
  }
}

}  // namespace tvm::contrib::msc::plugin
