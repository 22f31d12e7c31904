#include <cstdint>
#include <stdexcept>
#include <string>

namespace acme {

__global__ static void saturate_kernel(const float* x, float* y, size_t count, float top) {
  const size_t at = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
  if (at < count) y[at] = fminf(fmaxf(x[at], -top), top);
}

void launch_saturate(const float* x, float* y, size_t count, float top, cudaStream_t stream) {
  // With no GPU to launch on, this is how a test sees what arrived.
  if (top < 0) {
    const auto text = [](const void* p) { return " " + std::to_string((uintptr_t)p); };
    throw std::invalid_argument("given" + text(x) + text(y) + text(stream));
  }
  saturate_kernel<<<(count + 255) / 256, 256, 0, stream>>>(x, y, count, top);
}

}  // namespace acme
