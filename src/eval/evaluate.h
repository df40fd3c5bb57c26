// The meaning of each primitive, as plain loops on the host. It folds constants, is the reference back end, and runs
// the nodes that another back end leaves.
#pragma once

#include <optional>
#include <span>

#include "ir/graph.h"
#include "propfan/value.h"

namespace propfan::eval {

/// Computes one node that is neither dynamic, an Input, a View nor Fused (composites are fine). Inputs and outputs are
/// dense host memory with the node's types and shapes; a null input is null. Sums are wide, and each result is rounded
/// once. An index out of range throws ErrorCode::invalid_input. Suppress, whose time can be quadratic, calls
/// `checkpoint` every few milliseconds, which may throw.
void evaluate(const ir::Node& node, SymbolValues symbols, std::span<const void* const> inputs,
              std::span<void* const> outputs, ir::RandomKeys random_keys = {},
              const std::function<void()>& checkpoint = {});

/// The same, allocating the results.
std::vector<Tensor> evaluate(const ir::Node& node, SymbolValues symbols, std::span<const Tensor> inputs);

struct SortedRows {
  DataType type;
  std::int64_t rows;
  std::int64_t length;
  std::int64_t count;  // the results of each row, at least 1
  bool descending;
};

/// Some rows of a Sort, for a back end that shares them out among threads.
void sort_rows(const SortedRows& how, const void* from, void* to, std::int64_t* indices);

/// The content of `x` if it follows from constants alone, within the limit on what a build computes.
std::optional<Tensor> constant_value(ir::Expr x);

}  // namespace propfan::eval
