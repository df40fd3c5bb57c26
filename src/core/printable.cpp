// fmt's escapes, less those of quotes and backslashes, which names may hold.
#include "propfan/printable.h"

#include <algorithm>

#include "core/error.h"
#include "core/guard.h"

namespace propfan {

std::string printable(std::string_view text, bool keep_lines) try {
  const std::string_view kept = keep_lines ? "\"\\\n\t" : "\"\\";
  std::string shown;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of(kept), text.size());
    const std::string quoted = propfan::text("{:?}", text.substr(0, end));
    shown.append(quoted, 1, quoted.size() - 2).append(text.substr(end, 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return shown;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

}  // namespace propfan
