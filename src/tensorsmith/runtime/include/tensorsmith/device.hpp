// GPUs, through the libraries that are loaded. Include <tensorsmith.hpp> rather than this file.
#ifndef TENSORSMITH_DEVICE_HPP
#define TENSORSMITH_DEVICE_HPP

#include <list>
#include <mutex>

#include "../tensorsmith.h"
#include "error.hpp"

namespace tensorsmith {
namespace detail {

// The earliest library for each type of device serves all tensors, so that they share a context.
struct Driver {
  // Null for a library for the CPU.
  static std::shared_ptr<Driver> offer(const TSLibrary* library, std::shared_ptr<void> file) {
    if (!ts_devices(library)) return nullptr;
    std::shared_ptr<Driver> driver(new Driver{library, library->devices, std::move(file)});
    std::lock_guard<std::mutex> guard(lock);
    offered.remove_if([](const std::weak_ptr<Driver>& one) { return one.expired(); });
    offered.push_back(driver);
    return driver;
  }

  static std::shared_ptr<Driver> find(int32_t type) {
    std::lock_guard<std::mutex> guard(lock);
    for (const auto& one : offered) {
      if (auto driver = one.lock(); driver && driver->devices->type == type) return driver;
    }
    return nullptr;
  }

  static std::shared_ptr<Driver> of(TSDevice device) {
    if (auto driver = find(device.type)) return driver;
    throw Error("ValueError", "to use a device of type " + std::to_string(device.type) +
                                  ", first load a library that was compiled for it");
  }

  void check(int32_t status) const {
    if (status) throw Error(library->last_error()->kind, library->last_error()->message);
  }

  const TSLibrary* library;
  const TSDevices* devices;
  std::shared_ptr<void> file;

  static inline std::mutex lock;
  static inline std::list<std::weak_ptr<Driver>> offered;
};

}  // namespace detail

// Whether this machine has `device`, and a loaded library can reach it.
inline bool exists(TSDevice device) {
  auto driver = detail::Driver::find(device.type);
  return driver ? 0 <= device.index && device.index < driver->devices->count()
                : device.type == TS_CPU;
}

// Waits for the device's work.
inline void synchronize(TSDevice device) {
  if (device.type == TS_CPU) return;
  auto driver = detail::Driver::of(device);
  driver->check(driver->devices->synchronize(device.index, nullptr));
}

}  // namespace tensorsmith

#endif
