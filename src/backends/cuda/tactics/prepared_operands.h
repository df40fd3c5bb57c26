// Products whose operands need work first: rows that go through a norm, and weights that are quantised. The streaming
// kernel does both itself, and the tiled ones a norm that comes with moments. For any other tactic a kernel leaves the
// operand in the workspace.
#pragma once

#include "backends/cuda/tactic.h"
#include "backends/cuda/tactics/definitions.h"
#include "ir/quantised_rows.h"

namespace propfan::cuda {

/// The Norm of a Product that passes/absorb_norms.h has made.
struct NormPrologue {
  /// Empty for any other node.
  static std::optional<NormPrologue> of(const ir::Node& node);

  /// The region's product on the region's operands, as if its rows were normalised already.
  [[nodiscard]] std::shared_ptr<const ir::Node> product() const;
  [[nodiscard]] Parameter gain() const { return Parameter::input(region->inputs.size() - 2); }
  [[nodiscard]] Parameter shift() const { return Parameter::input(region->inputs.size() - 1); }

  const ir::Node* region = nullptr;
  const ir::Node* norm = nullptr;
  std::size_t input = 0;  // whose rows it normalises: the left operand or the residual
};

/// Adds what kernels/row_norm.cuh needs besides the depth, for rows of `type` if there is no norm.
void define_norm(Definitions& definitions, const NormPrologue* prologue, DataType type);
/// Adds what kernels/quantised_rows.cuh needs.
void define_rows(Definitions& definitions, const ir::QuantisedRows& rows);

/// `product` is a tactic for `prologue.product()`, whose site this is.
std::unique_ptr<Tactic> after_norm(const Site& site, const NormPrologue& prologue, std::unique_ptr<Tactic> product);

/// For a MatMul with quantised weights: tactics that widen them, one layer at a time, and multiply as usual.
void offer_dequantising(const Site& site, Tactics& tactics);

}  // namespace propfan::cuda
