// Classifies a photo with a compiled ResNet-18.
//
//   tensorsmith demo -o demo
//   c++ -std=c++17 -O2 examples/cpp/classify.cpp $(tensorsmith config --cflags --libs) -o classify
//   ./classify demo
//
// With a second argument, it also writes the logits to that file.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <tensorsmith.hpp>

namespace ts = tensorsmith;

// The elements of a .npy file follow a header of one line.
static void read_npy(const std::string& path, const ts::Tensor& tensor) {
  std::ifstream file(path, std::ios::binary);
  file.ignore(10).ignore(1 << 16, '\n');
  file.read(reinterpret_cast<char*>(tensor.data<float>()), tensor.size() * sizeof(float));
  if (!file) throw std::runtime_error("cannot read the photo from " + path);
}

static void print_top_five(const std::vector<float>& logits, const std::string& labels_path) {
  std::vector<std::string> labels(logits.size());
  std::ifstream file(labels_path);
  for (std::string& label : labels) std::getline(file, label);

  std::vector<size_t> ranking(logits.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::sort(ranking.begin(), ranking.end(),
            [&](size_t a, size_t b) { return logits[a] > logits[b]; });
  auto power = [&](size_t at) { return std::exp(logits[at] - logits[ranking[0]]); };
  float total = 0;
  for (size_t at : ranking) total += power(at);
  ranking.resize(std::min<size_t>(ranking.size(), 5));
  for (size_t at : ranking)
    std::printf("%.3f  %3zu  %s\n", power(at) / total, at, labels[at].c_str());
}

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: classify FOLDER [LOGITS]");
  std::string folder = argv[1];
  ts::Module module = ts::Module::load(folder + "/resnet18.so");
  std::puts(module.entry().signature().c_str());

  // The library says what it takes, and allocates what it gives.
  ts::Parameter input = module.entry().inputs().at(0);
  ts::Tensor photo = ts::Tensor::empty(input.shape.value(), input.dtype);
  read_npy(folder + "/cat.npy", photo);
  std::vector<float> logits = module.run({{input.name, photo}}).at("logits").to_vector<float>();

  print_top_five(logits, folder + "/labels.txt");
  if (argc > 2) {
    std::ofstream(argv[2], std::ios::binary)
        .write(reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
