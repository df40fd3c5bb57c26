// Sizes that a model accepts, for the axes that nobody has given a size.
#pragma once

#include <span>
#include <string>

#include "runtime/typical.h"

namespace propfan::compile {

struct NamedAxis {
  int symbol = 0;
  std::string name;  // may be empty
  bool is_free = false;
  bool is_only_length = false;  // its input has no other dynamic axis but the first
};

/// Changes the symbols of the free axes, from their present values, until the requirements hold, and returns whether
/// they do. As far as the model allows, axes of one name stay equal, and one that is named by a formula follows it.
bool find_sizes(const runtime::Requirements& requirements, std::span<const NamedAxis> axes,
                std::span<std::int64_t> symbols);

}  // namespace propfan::compile
