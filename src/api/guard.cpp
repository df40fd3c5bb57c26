// Errors at the library's edge.
#include "api/guard.h"

#include <new>

#include "propfan/context.h"

namespace propfan {
namespace {

std::string quote_all(const std::vector<std::string_view>& names) {
  std::vector<std::string> quoted;
  quoted.reserve(names.size());
  for (const std::string_view name : names) quoted.push_back(text("'{}'", name));
  return quoted.empty() ? "none" : join(quoted);
}

}  // namespace

void detail::no_such_name(std::string_view name, const std::vector<std::string_view>& names) {
  fail(ErrorCode::invalid_argument, "there is nothing named '{}'; the names are: {}", name, quote_all(names));
}

void api::rethrow_as_error(const std::exception& exception) {
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr ||
      dynamic_cast<const std::length_error*>(&exception) != nullptr) {
    throw Error(ErrorCode::out_of_memory, "out of host memory");
  }
  fail(ErrorCode::internal, "internal error: {}; please report this", exception.what());
}

std::size_t api::find_port(const std::vector<ir::Port>& ports, std::string_view name, const char* what,
                           ErrorCode code) {
  std::vector<std::string_view> names;
  for (const ir::Port& port : ports) {
    if (port.name == name) return names.size();
    names.emplace_back(port.name);
  }
  fail(code, "the model has no {} named '{}'; its {}s are: {}", what, name, what, quote_all(names));
}

}  // namespace propfan
