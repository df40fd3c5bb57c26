// Exporters name some axes by a formula, such as "past_sequence_length + sequence_length" or "floor(height/2)".
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

namespace propfan::compile {

using SizeOfName = std::function<std::optional<std::int64_t>(std::string_view name)>;

/// Nothing unless `formula` is arithmetic on names that all have a size, and gives a size. A lone name is no formula.
std::optional<std::int64_t> evaluate_axis_formula(std::string_view formula, const SizeOfName& size_of_name);

}  // namespace propfan::compile
