// Throwing errors and formatting text.
#include "core/error.h"

#include <fmt/format.h>

#include "core/guard.h"
#include "propfan/printable.h"

namespace propfan {

const char* to_string(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
      return "invalid_argument";
    case ErrorCode::invalid_model:
      return "invalid_model";
    case ErrorCode::unsupported:
      return "unsupported";
    case ErrorCode::invalid_input:
      return "invalid_input";
    case ErrorCode::invalid_engine:
      return "invalid_engine";
    case ErrorCode::io:
      return "io";
    case ErrorCode::device:
      return "device";
    case ErrorCode::out_of_memory:
      return "out_of_memory";
    case ErrorCode::cancelled:
      return "cancelled";
    case ErrorCode::timed_out:
      return "timed_out";
    case ErrorCode::internal:
      break;
  }
  return "internal";
}

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

void fail_with(ErrorCode code, fmt::string_view pattern, fmt::format_args arguments) try {
  throw Error(code, printable(fmt::vformat(pattern, arguments), true));
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

void rethrow_within(const Error& error, std::string_view context) {
  fail(error.code(), "{}: {}", context, error.what());
}

void fail_assertion(const char* condition, const char* file, int line) {
  fail(ErrorCode::internal, "internal error at {}:{}: expected {}; please report this", file, line, condition);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string result;
  for (const std::string& part : parts) {
    if (&part != parts.data()) result += separator;
    result += part;
  }
  return result;
}

}  // namespace propfan
