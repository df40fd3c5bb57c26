// Makes propfan::Error the only standard exception that leaves the library.
#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "ir/graph.h"

namespace propfan::api {

[[noreturn]] void rethrow_as_error(const std::exception& exception);

template <class Function>
auto guarded(const Function& function) {
  try {
    return function();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& exception) {
    rethrow_as_error(exception);
  }
}

/// The place of `name` among the ports. If it has none, throws an error that lists them; `what` is "input" or "output".
std::size_t find_port(const std::vector<ir::Port>& ports, std::string_view name, const char* what, ErrorCode code);

}  // namespace propfan::api
