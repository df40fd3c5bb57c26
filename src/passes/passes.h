// The rewrites. Each takes a graph and returns a new one with the same inputs, outputs and symbols.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "ir/graph.h"
#include "propfan/options.h"

namespace propfan::passes {

/// The graph that an engine file stores: folded, simplified, with norms and activations recognised, Q, K and V merged
/// and precision assigned, in subgraphs too. It is right for every shape.
ir::GraphPtr make_portable(const ir::Graph& graph, Precision precision,
                           const std::map<std::string, DataType>& io_types);

struct Specialised {
  ir::GraphPtr graph;
  /// Conditions on the symbols of the original graph's inputs. `graph` is right when none of them is 0.
  Dims guards;
};

/// Simplifies under assumptions that hold at the `typical` values of the inputs' symbols and are likely to hold at
/// others: sizes with one name are equal, a dynamic size is not a broadcast 1, a slice is not clamped.
Specialised specialise(const ir::Graph& graph, SymbolValues typical);

/// What every fast device wants: attention recognised, transposes sunk, unread rows dropped and constants folded.
ir::GraphPtr optimise(const ir::Graph& graph);

// A back end's list of passes has these, in this order.

using NodePredicate = std::function<bool(const ir::Node&)>;

/// Replaces each counted Loop whose carried values go only through Maps and products with fixed weights by Recurrence
/// nodes. The rest of its body is computed beforehand, for all steps at once. With `widen`, the nodes have float32 for
/// every 16-bit input and result.
ir::GraphPtr fuse_recurrences(const ir::Graph& graph, bool widen);

/// Replaces the composites that `keep` refuses by primitives, and folds constants.
ir::GraphPtr decompose_composites(const ir::Graph& graph, const NodePredicate& keep);

/// Makes a Product of each MatMul, Conv or integer product that `accepts` and the terms of ir/product.h that follow it.
ir::GraphPtr fuse_epilogues(const ir::Graph& graph, const NodePredicate& accepts);

/// Turns chains of Reshape, Transpose, Slice and Broadcast into a View where `accepts(reader, input, strides, offset)`.
using ViewPredicate = std::function<bool(const ir::Node&, std::size_t, const Dims&, const Dim&)>;
ir::GraphPtr make_views(const ir::Graph& graph, const ViewPredicate& accepts);

struct FusionRules {
  /// Whether a node may be in a region. Asked of Dims, Map, Iota, Random, movement, Gather, Reduce and Window.
  NodePredicate fusible;
  /// Whether `producer` may be computed inside its reader's region. Empty allows all.
  std::function<bool(const ir::Node& producer, const ir::Node& reader)> may_inline = {};
  /// Whether to form regions of the forms "row" and "reduce" around a Reduce, or leave each Reduce alone in its own.
  bool fuse_reductions = true;
};

/// Puts every fusible node into a Fused node, except a Reshape of a stored value, which costs nothing. The forms:
///  - element: no Reduce. Each element of the result is an expression over loads.
///  - row: every Reduce has an operand of one shape [rows…, columns…] and reduces the same trailing axes. The result
///    has the elements of that shape or of the reduced one, and only Map, Reshape and Broadcast lie between.
///  - reduce: one Reduce over any axes, with only Map and Reshape between it and the result.
///  - norm: see passes/recognise/norms_over_space.h.
/// One-element constants are inside the body; other constants are inputs.
ir::GraphPtr fuse_regions(const ir::Graph& graph, const FusionRules& rules);

}  // namespace propfan::passes
