// Continues a sequence of tokens with a compiled language model, always with the likeliest.
//
//   tensorsmith compile HuggingFaceTB/SmolLM2-135M-Instruct --weights q4 -o smol.so
//   c++ -std=c++17 -O2 examples/cpp/generate.cpp $(tensorsmith config --cflags --libs) -o generate
//   ./generate smol.so 32 6403 1980 253 655
//
// That is at most 32 tokens after "Once upon a time". It prints their numbers.
#include <algorithm>
#include <iostream>
#include <numeric>
#include <sstream>
#include <tensorsmith.hpp>

namespace ts = tensorsmith;

// A number or a list from the model's settings, which are JSON in a string of the description.
static std::vector<int64_t> setting(const ts::Module& module, const std::string& name) {
  std::string description = module.description(), key = "\\\"" + name + "\\\":";
  size_t at = description.find(key);
  if (at == std::string::npos) throw std::runtime_error("the library is not a language model");
  std::istringstream text(description.substr(description.find_first_not_of(" [", at + key.size())));
  std::vector<int64_t> numbers;
  for (int64_t number; text >> number; text.ignore()) numbers.push_back(number);
  return numbers;
}

// One sequence, with a cache for so many positions.
class Session {
 public:
  Session(const ts::Module& module, int64_t positions)
      : main_(module.entry()), pages_(positions / setting(module, "page_tokens").at(0) + 1) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::vector<ts::Parameter> inputs = main_.inputs();
    for (auto state = inputs.begin() + 3; state != inputs.end(); ++state) {
      ts::Shape shape = state->shape.value();
      shape[0] = static_cast<int64_t>(pages_.size());
      cache_.push_back(ts::Tensor::empty(shape, state->dtype));
    }
    logits_.resize(main_.outputs().at(0).shape.value().at(1));
  }

  // Appends tokens, and gives the logits that follow the last.
  const std::vector<float>& feed(std::vector<int64_t> tokens) {
    ts::Tensor start = ts::Tensor::borrow(&length_, {1});
    std::vector<ts::Value> arguments = {row(tokens), start, row(pages_)};
    // The cache is both input and output, so it is updated in place.
    arguments.insert(arguments.end(), cache_.begin(), cache_.end());
    arguments.push_back(row(logits_));
    arguments.insert(arguments.end(), cache_.begin(), cache_.end());
    main_.call(arguments);
    length_ += static_cast<int64_t>(tokens.size());
    return logits_;
  }

 private:
  template <typename T>
  static ts::Tensor row(std::vector<T>& elements) {
    return ts::Tensor::borrow(elements.data(), {1, static_cast<int64_t>(elements.size())});
  }

  ts::Function main_;
  std::vector<int64_t> pages_;
  std::vector<ts::Tensor> cache_;
  std::vector<float> logits_;
  int64_t length_ = 0;
};

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: generate LIBRARY COUNT TOKEN...");
  ts::Module module = ts::Module::load(argv[1]);
  int64_t count = std::stoi(argv[2]), positions = count + argc - 3;
  if (count < 0 || positions > setting(module, "context").at(0)) {
    throw std::runtime_error("so many tokens do not fit in the context");
  }
  std::vector<int64_t> tokens, stops = setting(module, "stop_tokens");
  for (int at = 3; at < argc; ++at) tokens.push_back(std::stoll(argv[at]));

  Session session(module, positions);
  while (count--) {
    const std::vector<float>& logits = session.feed(tokens);
    tokens = {std::max_element(logits.begin(), logits.end()) - logits.begin()};
    std::cout << tokens[0] << std::endl;
    if (std::count(stops.begin(), stops.end(), tokens[0])) break;
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
