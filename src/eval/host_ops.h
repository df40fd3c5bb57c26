// The functions that Host nodes name: strings, sequences, optionals and rare operators.
#pragma once

#include <span>

#include "ir/graph.h"
#include "propfan/value.h"

namespace propfan::eval {

/// Runs a Host node. A null input is an empty Value. Tensors are on the host, unless `moves_tensors_only(node)`.
std::vector<Value> run_host(const ir::Node& node, std::span<const Value> inputs);

/// Throws ErrorCode::invalid_engine if the node names no function that this version has.
void check_host_function(const ir::Node& node);

/// Whether the function never reads the elements of input `index`, so that its tensors may stay on a GPU.
bool moves_tensors_only(const ir::Node& node, std::size_t index);

/// Throws ErrorCode::unsupported for a regular expression that "string_match" cannot take.
void check_pattern(const std::string& pattern);

}  // namespace propfan::eval
