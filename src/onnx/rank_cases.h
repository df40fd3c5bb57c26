// Nodes whose result has one of a few ranks, depending on sizes: the If that PyTorch writes for squeeze(axis), and
// Squeeze with no axes.
#pragma once

#include <span>

#include "onnx/scope.h"

namespace propfan::onnx {

/// Exactly one of a node's cases holds.
struct RankCase {
  Dim condition;
  NodeDef node;         // does the same as the original, but with a known rank
  Initializer setting;  // the input that settles it
};

/// For a node that has just been lowered. Empty unless its rank is hidden, and hidden by sizes alone. `setting` is a
/// name that the graph does not use.
std::vector<RankCase> rank_cases(const Scope& scope, const NodeDef& node, const std::string& setting);

/// An If with a branch for each case, which runs its node and then `followers`. `conditions` are the names of the
/// cases' conditions; the last needs none.
NodeDef branch_on(std::span<const RankCase> cases, std::span<const std::string> conditions,
                  const std::vector<const NodeDef*>& followers, const std::vector<std::string>& outputs);

}  // namespace propfan::onnx
