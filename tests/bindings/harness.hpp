// A test program takes the folder of the samples, and then the names of the tests to run.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <tensorsmith.hpp>

namespace ts = tensorsmith;
using Floats = std::vector<float>;

#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define FAILS(kind, words, ...) fails(kind, words, [&] { __VA_ARGS__; }, __LINE__)

inline void check(bool holds, const std::string& text, int line) {
  if (holds) return;
  std::fprintf(stderr, "line %d: %s\n", line, text.c_str());
  std::_Exit(1);
}

template <typename Attempt>
void fails(const std::string& kind, const std::string& words, Attempt attempt, int line) {
  try {
    attempt();
  } catch (const ts::Error& error) {
    std::string text = error.kind() + ": " + error.what();
    return check(error.kind() == kind && text.find(words) != text.npos, text, line);
  }
  check(false, "no error", line);
}

inline std::string folder;

inline ts::Module load(const std::string& name, int threads = 2) {
  return ts::Module::load(folder + "/" + name, threads);
}

inline std::string contents(const std::string& name) {
  std::ifstream file(folder + "/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline Floats floats(const std::string& name) {
  std::string bytes = contents(name);
  Floats elements(bytes.size() / sizeof(float));
  std::memcpy(elements.data(), bytes.data(), bytes.size());
  return elements;
}

inline ts::Tensor image() { return ts::Tensor::from_vector(floats("image.bin"), {1, 3, 8, 8}); }

inline Floats classify(const ts::Module& model, const ts::Tensor& data = image()) {
  return model.run({{"data", data}}).at("logits").to_vector<float>();
}

// Another C compiler may round differently.
inline bool are_the_logits(const Floats& found) {
  Floats expected = floats("logits.bin");
  auto close = [](float a, float b) { return std::abs(a - b) < 1e-4; };
  return std::equal(found.begin(), found.end(), expected.begin(), expected.end(), close);
}

inline int run_tests(int argc, char** argv, const std::map<std::string, void (*)()>& tests) {
  folder = argv[1];
  for (int i = 2; i < argc; ++i) tests.at(argv[i])();
  return 0;
}
