// The graph executor. Include <tensorsmith.hpp> rather than this file.
#ifndef TENSORSMITH_EXECUTOR_HPP
#define TENSORSMITH_EXECUTOR_HPP

#include "library.hpp"

namespace tensorsmith {

// Runs a model that was exported as TVM's three files. A key is a name or a position. Tensors are
// copied in and out. As a module, it offers the same methods as packed functions.
class GraphExecutor : public Module {
 public:
  GraphExecutor(const std::string& json, const Module& kernels, TSDevice device = {TS_CPU, 0})
      : Module(kernels) {
    executor_ = std::make_shared<detail::Executor>(instance_, json, device);
  }

  void set_input(const Value& key, const Tensor& tensor) const {
    get_function("set_input")(key, tensor);
  }

  void run() const { get_function("run")(); }

  Tensor get_output(const Value& key) const { return get_function("get_output")(key).as<Tensor>(); }

  void get_output(const Value& key, const Tensor& out) const {
    get_function("get_output")(key, out);
  }

  size_t get_num_outputs() const { return get_function("get_num_outputs")().as<size_t>(); }

  // The inputs that `load_params` has not filled.
  std::vector<Parameter> get_input_info() const { return info(false); }

  std::vector<Parameter> get_output_info() const { return info(true); }

 private:
  std::vector<Parameter> info(bool of_outputs) const {
    std::lock_guard<std::mutex> guard(executor_->lock);
    auto parameter_at = instance_->library->executor_parameter;
    std::vector<Parameter> chosen;
    for (int32_t at = 0; auto* parameter = parameter_at(executor_->handle, at); ++at) {
      if (parameter->is_output == of_outputs && !parameter->is_optional)
        chosen.emplace_back(*parameter);
    }
    return chosen;
  }
};

}  // namespace tensorsmith

#endif
