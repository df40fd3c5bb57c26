// Errors at the library's edge.
#include "core/guard.h"

#include <new>

namespace propfan {

void api::rethrow_as_error(const std::exception& exception) {
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr ||
      dynamic_cast<const std::length_error*>(&exception) != nullptr) {
    throw Error(ErrorCode::out_of_memory, "out of host memory");
  }
  fail(ErrorCode::internal, "internal error: {}; please report this", exception.what());
}

}  // namespace propfan
