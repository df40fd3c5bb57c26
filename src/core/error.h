// Throwing errors and formatting text, without the weight of <fmt/format.h>.
#pragma once

#include <fmt/base.h>

#include <string>
#include <string_view>
#include <vector>

#include "propfan/data_type.h"
#include "propfan/error.h"

namespace propfan {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);
[[noreturn]] void fail_with(ErrorCode code, fmt::string_view pattern, fmt::format_args arguments);

/// fmt::format. Shapes and dimensions go through `to_string`.
template <class... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return format_arguments(pattern.get(), fmt::make_format_args(arguments...));
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> pattern, Args&&... arguments) {
  fail_with(code, pattern.get(), fmt::make_format_args(arguments...));
}

/// Throws `error` again with "`context`: " before its message.
[[noreturn]] void rethrow_within(const Error& error, std::string_view context);

[[noreturn]] void fail_assertion(const char* condition, const char* file, int line);

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

}  // namespace propfan

template <>
struct fmt::formatter<propfan::DataType> {
  static constexpr const char* parse(format_parse_context& context) { return context.begin(); }
  static appender format(propfan::DataType type, format_context& context) {
    return fmt::format_to(context.out(), "{}", to_string(type));
  }
};

/// For invariants that no input can break. Throws ErrorCode::internal; never compiled out.
#define PROPFAN_ASSERT(condition) \
  ((condition) ? static_cast<void>(0) : ::propfan::fail_assertion(#condition, __FILE__, __LINE__))
