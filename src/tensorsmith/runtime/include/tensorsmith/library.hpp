// Calls through a library's C table. Include <tensorsmith.hpp> rather than this file.
#ifndef TENSORSMITH_LIBRARY_HPP
#define TENSORSMITH_LIBRARY_HPP

#include <algorithm>

#include "registry.hpp"

namespace tensorsmith {
namespace detail {

struct Instance {
  Instance(const TSLibrary* table, int32_t threads, std::shared_ptr<void> keeper = {})
      : file(std::move(keeper)), library(table) {
    if (library->abi_version != TS_ABI_VERSION) {
      throw Error("OSError", "the library has ABI version " + std::to_string(library->abi_version) +
                                 ", expected " + std::to_string(TS_ABI_VERSION));
    }
    TSOptions options = {sizeof options, threads, serve, nullptr};
    driver = Driver::offer(library, file);
    check(library->create(&options, &handle));
  }
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { library->destroy(handle); }

  int32_t check(int32_t status) const {
    if (status >= 0) return status;
    const TSError* error = library->last_error();
    if (auto thrown = error->cause ? Registry::get().claim(error->cause) : nullptr) {
      std::rethrow_exception(thrown);
    }
    throw Error(error->kind, error->message);
  }

  std::shared_ptr<void> file;
  const TSLibrary* library;
  std::shared_ptr<Driver> driver;  // null for the CPU
  TSInstance* handle = nullptr;
};

// Values in their C form. A few of them need no allocation.
class CValues {
 public:
  CValues(const Value* values, size_t size) : count(static_cast<int32_t>(size)) {
    if (size > few_.size()) many_.resize(size);
    for (size_t i = 0; i < size; ++i) data()[i] = values[i].to_c();
  }

  TSValue* data() { return many_.empty() ? few_.data() : many_.data(); }

  const int32_t count;

 private:
  std::array<TSValue, 8> few_;
  std::vector<TSValue> many_;
};

struct CompiledFunction : Callable {
  CompiledFunction(std::shared_ptr<Instance> owner, int32_t function)
      : instance(std::move(owner)), number(function) {
    name = instance->library->function_name(number);
    for (int32_t at = 0; auto* parameter = instance->library->parameter(number, at); ++at) {
      parameters.emplace_back(*parameter);
    }
  }

  Value call(const Value* arguments, size_t count) const override {
    call_with(CValues(arguments, count), nullptr, {TS_CPU, 0});
    return {};
  }

  std::vector<Tensor> run(const std::vector<Value>& inputs) const override {
    Outputs made;
    for (const Value& input : inputs) {
      if (!instance->driver || !input.is<Tensor>() || made.device.type != TS_CPU) continue;
      made.device = input.as<Tensor>().device();
    }
    TSAllocator allocator = {allocate, &made};
    call_with(CValues(inputs.data(), inputs.size()), &allocator, made.device);
    std::vector<Tensor> outputs;
    for (const auto& entry : made.tensors) outputs.push_back(entry.second);
    return outputs;
  }

  std::vector<Shape> output_shapes(const std::vector<Value>& inputs) const override {
    std::vector<Shape> shapes;
    Shape sizes;
    for (const Parameter& parameter : parameters) {
      if (!parameter.is_output) continue;
      shapes.push_back(*parameter.shape);
      sizes.resize(sizes.size() + parameter.shape->size());
    }
    CValues values(inputs.data(), inputs.size());
    instance->check(instance->library->output_shapes(instance->handle, number, values.data(),
                                                     values.count, sizes.data()));
    auto next = sizes.begin();
    for (Shape& shape : shapes) {
      for (int64_t& size : shape) size = *next++;
    }
    return shapes;
  }

  struct Outputs {
    TSDevice device = {TS_CPU, 0};
    std::map<int32_t, Tensor> tensors;
  };

  // `device` is where `allocator` allocates.
  void call_with(CValues&& values, const TSAllocator* allocator, TSDevice device) const {
    const TSLibrary* library = instance->library;
    TSCallOptions options = {sizeof options, device.index, nullptr, allocator, true};
    instance->check(
        device.type == TS_CPU
            ? library->call(instance->handle, number, values.data(), values.count, allocator)
            : library->devices->call(instance->handle, number, values.data(), values.count,
                                     &options));
  }

  static void* allocate(void* user, int32_t output, TSDataType dtype, int32_t ndim,
                        const int64_t* shape) noexcept {
    try {
      Outputs& made = *static_cast<Outputs*>(user);
      Tensor tensor = Tensor::empty(Shape(shape, shape + ndim), dtype, made.device);
      made.tensors.insert_or_assign(output, tensor);
      return tensor.view().data;
    } catch (...) {
      return nullptr;  // the library reports which output it was
    }
  }

  std::shared_ptr<Instance> instance;
  int32_t number;
};

struct Executor {
  Executor(std::shared_ptr<Instance> owner, const std::string& json, TSDevice device)
      : instance(std::move(owner)) {
    instance->check(instance->library->create_executor(instance->handle, json.data(), json.size(),
                                                       device, &handle));
  }
  ~Executor() { instance->library->destroy_executor(handle); }

  std::shared_ptr<Instance> instance;
  TSExecutor* handle = nullptr;
  std::mutex lock;
};

struct ExecutorMethod : Callable {
  ExecutorMethod(std::shared_ptr<Executor> owner, const std::string& method)
      : executor(std::move(owner)) {
    name = method;
  }

  Value call(const Value* arguments, size_t count) const override {
    const Instance& instance = *executor->instance;
    CValues values(arguments, count);
    TSValue result;
    std::lock_guard<std::mutex> guard(executor->lock);
    instance.check(instance.library->executor_call(executor->handle, name.c_str(), values.data(),
                                                   values.count, &result));
    Value value = Value::from_c(result);
    return value.is<Tensor>() ? Value(value.as<Tensor>().clone()) : value;
  }

  std::shared_ptr<Executor> executor;
};

inline Error unknown_name(const std::string& what, const std::string& name,
                          const std::vector<std::string>& known) {
  std::string list;
  for (const std::string& one : known) list += (list.empty() ? "" : ", ") + one;
  return Error("KeyError",
               "there is no " + what + " '" + name + "'; the " + what + "s are " + list);
}

inline bool contains(const std::vector<std::string>& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

}  // namespace detail

#ifdef TS_HAS_LOADER
inline Module Module::load(const std::string& path, int32_t threads) {
  std::shared_ptr<TSLoaded> file(new TSLoaded(), [](TSLoaded* loaded) {
    ts_close(loaded);
    delete loaded;
  });
  TSError error;
  if (ts_open(path.c_str(), file.get(), &error)) throw Error(error.kind, error.message);
  return Module(std::make_shared<detail::Instance>(file->library, threads, file));
}
#endif

inline Module::Module(const TSLibrary* library, int32_t threads)
    : Module(std::make_shared<detail::Instance>(library, threads)) {}

inline std::vector<std::string> Module::function_names() const {
  auto name_of =
      executor_ ? instance_->library->executor_method : instance_->library->function_name;
  std::vector<std::string> names;
  for (int32_t at = 0; const char* name = name_of(at); ++at) names.push_back(name);
  return names;
}

inline Function Module::get_function(const std::string& name) const {
  if (!executor_) {
    int32_t number = instance_->check(instance_->library->find(name.c_str()));
    return Function(std::make_shared<detail::CompiledFunction>(instance_, number));
  }
  std::vector<std::string> methods = function_names();
  if (!detail::contains(methods, name)) throw detail::unknown_name("function", name, methods);
  return Function(std::make_shared<detail::ExecutorMethod>(executor_, name));
}

inline Function Module::entry() const {
  if (executor_) return get_function("run");
  std::vector<std::string> names = function_names();
  return get_function(detail::contains(names, "main") ? "main" : names.front());
}

inline std::map<std::string, Tensor> Module::run(const std::map<std::string, Value>& inputs) const {
  if (executor_) throw Error("TypeError", "a graph executor takes its inputs through set_input");
  Function function = entry();
  std::vector<Parameter> parameters = function.inputs();
  std::vector<std::string> names;
  for (const Parameter& input : parameters) names.push_back(input.name);
  for (const auto& given : inputs) {
    if (!detail::contains(names, given.first))
      throw detail::unknown_name("input", given.first, names);
  }
  std::vector<Value> arguments;
  for (const Parameter& input : parameters) {
    bool is_given = inputs.count(input.name);
    if (!is_given && !input.is_optional) {
      throw Error("KeyError", "the input " + input.to_string() + " is missing");
    }
    arguments.push_back(is_given ? inputs.at(input.name) : Value());
  }
  std::vector<Tensor> results = function.run(arguments);
  std::map<std::string, Tensor> outputs;
  auto result = results.begin();
  for (const Parameter& output : function.outputs()) outputs.emplace(output.name, *result++);
  return outputs;
}

inline void Module::load_params(Bytes params) const {
  if (executor_) {
    get_function("load_params")(params);
  } else {
    instance_->check(instance_->library->load_params(instance_->handle, params.data, params.size));
  }
}

inline void Module::load_code(const std::string& format, Bytes code) const {
  if (!instance_->driver) throw Error("ValueError", "a library for the CPU takes no device code");
  TSDeviceCode record = {format.c_str(), 0, code.data, code.size};
  instance_->check(instance_->driver->devices->load_code(instance_->handle, &record));
}

inline std::string Module::description() const { return instance_->library->describe(); }

inline int32_t Module::threads() const { return instance_->library->threads(instance_->handle); }

}  // namespace tensorsmith

#endif
