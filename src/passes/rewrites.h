// The steps of the pipelines in passes.h, one for each file. None enters the graphs of If and Loop.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// Computes what follows from constants alone, unless that would take much more memory than the constants do.
ir::GraphPtr fold_constants(const ir::Graph& graph);

/// The same, except that weights of 8 bits or fewer stay that small.
ir::GraphPtr fold_for_storage(const ir::Graph& graph);

/// Applies the identities of passes/simplify/simplify.h to every node.
ir::GraphPtr simplify(const ir::Graph& graph);

/// Moves each Transpose towards the outputs, so that those around channels-last nodes meet and cancel.
ir::GraphPtr sink_transposes(const ir::Graph& graph);

/// Turns spelled-out gelu, gelu_tanh, silu and hard_swish into one Map each.
ir::GraphPtr recognise_activations(const ir::Graph& graph);

/// Turns spelled-out LayerNorm, RMSNorm and Softmax into composites.
ir::GraphPtr recognise_norms(const ir::Graph& graph);

/// A sum over the product of two tensors that repeat along different axes becomes a MatMul.
ir::GraphPtr recognise_products(const ir::Graph& graph);

/// Folds constant scales and shifts after a MatMul or Conv, such as a BatchNorm, into its weights and one bias.
ir::GraphPtr fold_scales(const ir::Graph& graph);

/// Moves a Pad of zeros into the Conv that reads it.
ir::GraphPtr fold_padding(const ir::Graph& graph);

/// Gives the named inputs and outputs other floating-point types.
ir::GraphPtr convert_ports(const ir::Graph& graph, const std::map<std::string, DataType>& types);

/// Turns softmax(scale * Q K + mask) V into an Attention node.
ir::GraphPtr recognise_attention(const ir::Graph& graph);

/// Takes a mask that is a constant of zeros from its Attention.
ir::GraphPtr drop_empty_masks(const ir::Graph& graph);

/// Makes one MatMul of those that apply different weights to one value, such as the three for Q, K and V.
ir::GraphPtr merge_products(const ir::Graph& graph);

/// Moves a Slice that keeps a few rows back through the nodes that treat rows one by one.
ir::GraphPtr hoist_slices(const ir::Graph& graph);

/// Computes MatMul and Conv on 8-bit integers in float32, exactly.
ir::GraphPtr float_integer_products(const ir::Graph& graph);

}  // namespace propfan::passes
