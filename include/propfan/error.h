// The one exception type that Propfan throws.
#pragma once

#include <stdexcept>
#include <string>

namespace propfan {

enum class ErrorCode {
  invalid_argument,  // an option or a call that makes no sense
  invalid_model,     // not ONNX, damaged, or against the specification
  unsupported,       // valid, but beyond what Propfan does
  invalid_input,     // a tensor with the wrong name, type, shape or values
  invalid_engine,    // an engine file that is damaged or too new
  io,                // a file that cannot be read or written
  device,            // no such device, or a failure in its driver or libraries
  out_of_memory,
  internal,   // a fault in Propfan
  cancelled,  // see Context::stop_when
  timed_out,  // see Context::set_timeout
};

/// The message names the node or input, what was expected, what came, and what to do.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

/// The enumerator's own name, such as "invalid_model".
const char* to_string(ErrorCode code);

}  // namespace propfan
