// Makes propfan::Error the only standard exception that leaves the library.
#pragma once

#include <exception>

#include "core/error.h"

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

}  // namespace propfan::api
