// Makes a Norm the prologue of the Products that read it, which then read the Norm's operand instead. That is for a few
// rows, where a launch would cost as much as either, and for the Norms of fold_norms.h.
#pragma once

#include "ir/graph.h"

namespace propfan::cuda {

/// A Norm of rows with the casts and the gain that follow it.
struct NormChain {
  NormChain(const ir::Node& node, const ir::Uses& uses);

  /// Whether it has a fixed, modest depth and constant factors, which keep the result within float16's range.
  [[nodiscard]] bool is_modest() const;
  /// As a prologue on these values of another graph.
  [[nodiscard]] ir::Expr marked(ir::Expr new_source, ir::Expr new_gain, ir::Expr new_shift,
                                bool with_moments = false) const;

  const ir::Node* norm;
  ir::Expr source;  // before it is widened
  ir::Expr gain;
  ir::Expr end;
};

bool is_row_norm(const ir::Node& node);
/// Whether it is a decoder's step, in which every product has a few rows.
bool is_step(const ir::Graph& graph);
/// Whether a Norm outside a step has so few at any size.
bool has_few_rows(const ir::Node& norm);

/// Marks each Norm that only such products read, and gives it the casts and the gain around it.
ir::GraphPtr mark_norm_prologues(const ir::Graph& graph);
inline bool is_norm_prologue(const ir::Node& node) { return node.op == ir::Op::Norm && node.attributes.has("type"); }

/// Puts marked Norms into their readers, after `absorb_regions`. The product before one of `fold_norms` gets the
/// moments of its rows as a second result.
ir::GraphPtr absorb_norms(const ir::Graph& graph);

}  // namespace propfan::cuda
