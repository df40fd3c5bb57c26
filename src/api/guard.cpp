// Errors at the library's edge.
#include "api/guard.h"

#include <new>

#include "ir/ports.h"
#include "propfan/context.h"

namespace propfan {

void detail::no_such_name(std::string_view name, const std::vector<std::string_view>& names) {
  fail(ErrorCode::invalid_argument, "there is nothing named '{}'; the names are: {}", name, ir::quote_all(names));
}

void api::rethrow_as_error(const std::exception& exception) {
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr ||
      dynamic_cast<const std::length_error*>(&exception) != nullptr) {
    throw Error(ErrorCode::out_of_memory, "out of host memory");
  }
  fail(ErrorCode::internal, "internal error: {}; please report this", exception.what());
}

}  // namespace propfan
