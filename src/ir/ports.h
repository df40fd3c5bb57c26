// Finds a graph's inputs and outputs by the names that a user gives.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "ir/graph.h"

namespace propfan::ir {

/// For a message: each in quotes, or "none".
std::string quote_all(std::span<const std::string_view> names);

/// The place of `name` among the ports. If it has none, throws an error that lists them; `what` is "input" or "output".
std::size_t find_port(const std::vector<Port>& ports, std::string_view name, const char* what, ErrorCode code);

}  // namespace propfan::ir
