// The C++17 interface of a library compiled by tensorsmith. There is nothing to link against.
//
//   auto module = tensorsmith::Module::load("model.so");
//   auto outputs = module.run({{"data", tensorsmith::Tensor::borrow(pixels, {1, 3, 224, 224})}});
//   std::vector<float> logits = outputs.at("logits").to_vector<float>();
//
// Every class is a shared handle, cheap to copy. Every failure is a tensorsmith::Error.
#ifndef TENSORSMITH_HPP
#define TENSORSMITH_HPP

#include "tensorsmith/device.hpp"
#include "tensorsmith/error.hpp"
#include "tensorsmith/executor.hpp"
#include "tensorsmith/library.hpp"
#include "tensorsmith/module.hpp"
#include "tensorsmith/registry.hpp"
#include "tensorsmith/tensor.hpp"

namespace tensorsmith {

inline std::map<std::string, Function> detail::builtin_functions() {
  Function create([](const std::vector<Value>& arguments) -> Value {
    if (arguments.size() != 4) {
      throw Error("TypeError", "expected (graph JSON, module, device type, device index)");
    }
    TSDevice device = {arguments[2].as<int32_t>(), arguments[3].as<int32_t>()};
    return GraphExecutor(arguments[0].as<std::string>(), arguments[1].as<Module>(), device);
  });
  return {{"tvm.graph_runtime.create", create}};
}

}  // namespace tensorsmith

#endif
