// Functions that compiled code finds by name. Include <tensorsmith.hpp> rather than this file.
#ifndef TENSORSMITH_REGISTRY_HPP
#define TENSORSMITH_REGISTRY_HPP

#include <cstdio>
#include <exception>
#include <mutex>

#include "module.hpp"

namespace tensorsmith {
namespace detail {

inline std::map<std::string, Function> builtin_functions();

struct Registry {
  std::mutex lock;
  std::map<std::string, Function> functions = builtin_functions();

  // Exceptions on their way through compiled code, by the `cause` that stands for them there. When
  // several threads of one call fail, only one is claimed, so the oldest are dropped.
  std::map<uint64_t, std::exception_ptr> in_flight;
  uint64_t last_cause = 0;
  static constexpr size_t most_in_flight = 1024;

  static Registry& get() {
    static Registry registry;
    return registry;
  }

  uint64_t send(std::exception_ptr exception) {
    std::lock_guard<std::mutex> guard(lock);
    if (in_flight.size() == most_in_flight) in_flight.erase(in_flight.begin());
    in_flight[++last_cause] = std::move(exception);
    return last_cause;
  }

  std::exception_ptr claim(uint64_t cause) {
    std::lock_guard<std::mutex> guard(lock);
    auto entry = in_flight.extract(cause);
    return entry ? entry.mapped() : nullptr;
  }
};

}  // namespace detail

// Compiled code may call `body` from several threads at once, with tensors that last until it
// returns. What it throws reaches the caller of the compiled function.
inline void register_global_function(const std::string& name, Function::Body body,
                                     bool replace = false) {
  Function function(std::move(body));
  auto& registry = detail::Registry::get();
  std::lock_guard<std::mutex> guard(registry.lock);
  auto [entry, is_new] = registry.functions.emplace(name, function);
  if (!is_new && !replace) throw Error("ValueError", "'" + name + "' is already registered");
  std::swap(entry->second, function);
}

inline Function get_global_function(const std::string& name) {
  auto& registry = detail::Registry::get();
  std::lock_guard<std::mutex> guard(registry.lock);
  auto entry = registry.functions.find(name);
  if (entry != registry.functions.end()) return entry->second;
  throw Error("KeyError", "no global function is registered as '" + name + "'");
}

inline std::vector<std::string> global_function_names() {
  auto& registry = detail::Registry::get();
  std::lock_guard<std::mutex> guard(registry.lock);
  std::vector<std::string> names;
  for (const auto& entry : registry.functions) names.push_back(entry.first);
  return names;
}

namespace detail {

inline int32_t serve(void*, const char* name, const TSValue* arguments, int32_t count,
                     TSValue* result, TSError* error) noexcept {
  try {
    std::vector<Value> values;
    for (int32_t i = 0; i < count; ++i) values.push_back(Value::from_c(arguments[i]));
    Value answer = get_global_function(name).call(values);
    if (answer.is<bool>() || answer.is<int64_t>() || answer.is<double>()) *result = answer.to_c();
    return 0;
  } catch (...) {
    std::snprintf(error->kind, sizeof error->kind, "RuntimeError");
    std::snprintf(error->message, sizeof error->message, "the global function '%s' failed", name);
    error->cause = Registry::get().send(std::current_exception());
    return -1;
  }
}

}  // namespace detail
}  // namespace tensorsmith

#endif
