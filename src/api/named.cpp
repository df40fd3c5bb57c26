// The error for a name that a `Named` lacks.
#include "core/error.h"
#include "ir/ports.h"
#include "propfan/context.h"

namespace propfan {

void detail::no_such_name(std::string_view name, const std::vector<std::string_view>& names) {
  fail(ErrorCode::invalid_argument, "there is nothing named '{}'; the names are: {}", name, ir::quote_all(names));
}

}  // namespace propfan
