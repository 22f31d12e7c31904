// Modules, functions and their values. Include <tensorsmith.hpp> rather than this file.
#ifndef TENSORSMITH_MODULE_HPP
#define TENSORSMITH_MODULE_HPP

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <variant>

#include "tensor.hpp"

namespace tensorsmith {

class Function;
class Value;

namespace detail {
struct Callable;
struct Instance;
struct Executor;
}  // namespace detail

struct Parameter {
  explicit Parameter(const TSParameter& raw)
      : name(raw.name),
        dtype(raw.dtype),
        shape_text(raw.shape_text),
        is_output(raw.is_output),
        is_optional(raw.is_optional) {
    if (raw.ndim >= 0) shape.emplace(raw.shape, raw.shape + raw.ndim);
  }

  // Such as "data: float32(batch, 3, 224, 224)".
  std::string to_string() const { return name + ": " + dtype.name() + shape_text; }

  std::string name;
  DataType dtype;
  std::optional<Shape> shape;  // none for a scalar; -1 for a size that is open
  std::string shape_text;
  bool is_output;
  bool is_optional;  // has a default, which an empty Value asks for
};

// The contents of a file, borrowed for a call.
struct Bytes : TSBytes {
  template <typename Container, typename = decltype(std::declval<const Container&>().data())>
  explicit Bytes(const Container& bytes)
      : TSBytes{bytes.data(), bytes.size() * sizeof *bytes.data()} {}
};

// A loaded library, or a graph executor. Any number of threads may share one.
class Module {
 public:
#ifdef TS_HAS_LOADER
  // With 0 threads it uses one per core that the process may use.
  static Module load(const std::string& path, int32_t threads = 0);
#endif

  // A library that is linked in, or that you opened yourself and keep open.
  explicit Module(const TSLibrary* library, int32_t threads = 0);

  std::vector<std::string> function_names() const;
  Function get_function(const std::string& name) const;

  // "main", or else the first function.
  Function entry() const;

  // Runs the entry function on named inputs, and gives new tensors by name.
  std::map<std::string, Tensor> run(const std::map<std::string, Value>& inputs) const;

  // Takes the contents of a .params file.
  void load_params(Bytes params) const;

  // Replaces a GPU library's device code by the contents of a file, in a format such as "ptx".
  void load_code(const std::string& format, Bytes code) const;

  // The library's description, as JSON.
  std::string description() const;

  // How many threads a call may use.
  int32_t threads() const;

 private:
  friend class GraphExecutor;
  explicit Module(std::shared_ptr<detail::Instance> instance) : instance_(std::move(instance)) {}

  std::shared_ptr<detail::Instance> instance_;
  std::shared_ptr<detail::Executor> executor_;  // null for a plain library
};

// An argument or a result: nothing, a number, a string, bytes, a tensor or a module.
class Value {
 public:
  Value() = default;
  Value(Tensor tensor) : held_(std::move(tensor)) {}
  Value(Module module) : held_(std::move(module)) {}
  Value(Bytes bytes) : held_(bytes) {}
  Value(std::string text) : held_(std::move(text)) {}
  Value(const char* text) : held_(std::string(text)) {}

  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>>>
  Value(T number) : held_(static_cast<Stored<T>>(number)) {}

  bool is_none() const { return held_.index() == 0; }

  template <typename T>
  bool is() const {
    return std::holds_alternative<Stored<T>>(held_);
  }

  // An integer converts to a floating-point number, or to any integer type that can hold it.
  template <typename T>
  T as() const {
    if constexpr (std::is_floating_point_v<T>) {
      if (is<int64_t>()) return static_cast<T>(as<int64_t>());
    }
    if (!is<T>()) {
      static const char* const names[] = {"nothing",  "a bool", "an integer", "a float",
                                          "a string", "bytes",  "a tensor",   "a module"};
      throw Error("TypeError", std::string("the value is ") + names[held_.index()] + ", expected " +
                                   names[index_of<Stored<T>>()]);
    }
    const auto& stored = std::get<Stored<T>>(held_);
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      if (static_cast<int64_t>(static_cast<T>(stored)) != stored ||
          (std::is_unsigned_v<T> && stored < 0)) {
        throw Error("ValueError", std::to_string(stored) + " is not a " + DataType::of<T>().name());
      }
    }
    return static_cast<T>(stored);
  }

  // Valid while this value is.
  TSValue to_c() const {
    TSValue value = {};
    auto point = [&](int32_t tag, const void* pointer) {
      value.tag = tag;
      value.as.pointer = const_cast<void*>(pointer);
    };
    if (auto* tensor = std::get_if<Tensor>(&held_)) {
      point(TS_TAG_TENSOR, &tensor->view());
      value.flags = tensor->is_read_only() ? TS_READ_ONLY : 0;
    } else if (auto* text = std::get_if<std::string>(&held_)) {
      point(TS_TAG_STRING, text->c_str());
    } else if (auto* bytes = std::get_if<Bytes>(&held_)) {
      point(TS_TAG_BYTES, static_cast<const TSBytes*>(bytes));
    } else if (is<double>()) {
      value.tag = TS_TAG_FLOAT;
      value.as.real = as<double>();
    } else if (is<bool>() || is<int64_t>()) {
      value.tag = is<bool>() ? TS_TAG_BOOL : TS_TAG_INT;
      value.as.integer = is<bool>() ? as<bool>() : as<int64_t>();
    } else if (is<Module>()) {
      throw Error("TypeError", "compiled code cannot take a module");
    }
    return value;
  }

  // A tensor still borrows its elements.
  static Value from_c(const TSValue& value) {
    switch (value.tag) {
      case TS_TAG_INT: return value.as.integer;
      case TS_TAG_BOOL: return value.as.integer != 0;
      case TS_TAG_FLOAT: return value.as.real;
      case TS_TAG_STRING: return static_cast<const char*>(value.as.pointer);
      case TS_TAG_TENSOR:
        return Tensor(*static_cast<const TSTensor*>(value.as.pointer), value.flags & TS_READ_ONLY);
      default: return {};
    }
  }

 private:
  using Held =
      std::variant<std::monostate, bool, int64_t, double, std::string, Bytes, Tensor, Module>;

  template <typename T>
  static constexpr bool is_integer =
      (std::is_integral_v<T> && !std::is_same_v<T, bool>) || std::is_enum_v<T>;
  template <typename T>
  using Stored = std::conditional_t<is_integer<T>, int64_t,
                                    std::conditional_t<std::is_floating_point_v<T>, double, T>>;

  template <typename T, size_t at = 0>
  static constexpr size_t index_of() {
    if constexpr (std::is_same_v<T, std::variant_alternative_t<at, Held>>) {
      return at;
    } else {
      return index_of<T, at + 1>();
    }
  }

  Held held_;
};

struct detail::Callable {
  virtual ~Callable() = default;
  virtual Value call(const Value* arguments, size_t count) const = 0;
  virtual std::vector<Tensor> run(const std::vector<Value>&) const { throw not_compiled(); }
  virtual std::vector<Shape> output_shapes(const std::vector<Value>&) const {
    throw not_compiled();
  }

  static Error not_compiled() {
    return Error("TypeError", "only a compiled function has outputs; call this one directly");
  }

  std::string name;
  std::vector<Parameter> parameters;
};

// A compiled function, a method of a graph executor, or a closure. It keeps its module loaded.
class Function {
 public:
  using Body = std::function<Value(const std::vector<Value>&)>;

  explicit Function(Body body) : callable_(std::make_shared<Closure>(std::move(body))) {}

  const std::string& name() const { return callable_->name; }

  // In the order of a call. Only a compiled function declares any.
  const std::vector<Parameter>& parameters() const { return callable_->parameters; }
  std::vector<Parameter> inputs() const { return side(false); }
  std::vector<Parameter> outputs() const { return side(true); }

  // Such as "main(data: float32(1, 3)) -> (logits: float32(1, 10))".
  std::string signature() const {
    auto joined = [](const std::vector<Parameter>& list) {
      std::string text;
      for (const Parameter& one : list) text += (text.empty() ? "" : ", ") + one.to_string();
      return text;
    };
    return name() + "(" + joined(inputs()) + ") -> (" + joined(outputs()) + ")";
  }

  // A compiled function takes every parameter, and fills the outputs among them.
  template <typename... Arguments>
  Value operator()(Arguments&&... arguments) const {
    std::array<Value, sizeof...(Arguments)> values{Value(std::forward<Arguments>(arguments))...};
    return callable_->call(values.data(), values.size());
  }

  Value call(const std::vector<Value>& arguments) const {
    return callable_->call(arguments.data(), arguments.size());
  }

  // Takes the inputs only, and gives new tensors. If an input is on a GPU, so are they.
  std::vector<Tensor> run(const std::vector<Value>& inputs) const { return callable_->run(inputs); }

  // The shapes that `run` would give, with -1 for a size that depends on data.
  std::vector<Shape> output_shapes(const std::vector<Value>& inputs) const {
    return callable_->output_shapes(inputs);
  }

 private:
  friend class Module;

  struct Closure : detail::Callable {
    explicit Closure(Body given) : body(std::move(given)) {}
    Value call(const Value* arguments, size_t count) const override {
      return body(std::vector<Value>(arguments, arguments + count));
    }
    Body body;
  };

  explicit Function(std::shared_ptr<const detail::Callable> callable)
      : callable_(std::move(callable)) {}

  std::vector<Parameter> side(bool is_output) const {
    std::vector<Parameter> chosen;
    for (const Parameter& parameter : parameters()) {
      if (parameter.is_output == is_output) chosen.push_back(parameter);
    }
    return chosen;
  }

  std::shared_ptr<const detail::Callable> callable_;
};

}  // namespace tensorsmith

#endif
