// Prints the seconds that a call from C++ takes. call_overhead.py builds it, and gives it a library
// whose entry function adds two vectors.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <tensorsmith.hpp>

namespace ts = tensorsmith;

int main(int, char** argv) {
  ts::Function add = ts::Module::load(argv[1]).entry();
  auto vector = [] { return ts::Tensor::from_vector(std::vector<float>(8), {8}); };
  ts::Tensor a = vector(), b = vector(), c = vector();
  constexpr int calls = 2000;
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < 200; ++run) {
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) add(a, b, c);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  std::printf("%g\n", best.count() / calls);
}
