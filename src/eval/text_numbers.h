// Casts between numbers and strings.
#pragma once

#include <span>
#include <string>

#include "propfan/data_type.h"

namespace propfan::eval {

/// Floats get the fewest digits that read back as the same number, or "NaN", "INF" or "-INF".
void print_numbers(const void* from, DataType type, std::span<std::string> to);

/// Throws ErrorCode::invalid_input for a string that is not a number.
void parse_numbers(std::span<const std::string> from, void* to, DataType type, bool saturate);

}  // namespace propfan::eval
