// The one exception. Include <tensorsmith.hpp> rather than this file.
#ifndef TENSORSMITH_ERROR_HPP
#define TENSORSMITH_ERROR_HPP

#include <memory>
#include <stdexcept>
#include <string>

namespace tensorsmith {

class Error : public std::runtime_error {
 public:
  Error(const std::string& kind, const std::string& message)
      : std::runtime_error(message), kind_(std::make_shared<std::string>(kind)) {}

  // The name of a Python exception, such as "ValueError".
  const std::string& kind() const { return *kind_; }

 private:
  std::shared_ptr<const std::string> kind_;  // copying an exception must not throw
};

}  // namespace tensorsmith

#endif
