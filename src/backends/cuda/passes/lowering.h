// The passes that shape a graph for the GPU.
#pragma once

#include "ir/graph.h"
#include "propfan/options.h"

namespace propfan::cuda {

struct Gpu;

ir::GraphPtr lower(const ir::Graph& graph, Precision precision, const Gpu& gpu);

/// float16, bfloat16 or float32: the types that most hand-written kernels take.
bool fits_a_float(DataType type);

/// Pads the heads of attention in 16 bits to multiples of 8, and cuts values of more than 256 columns in two.
ir::GraphPtr fit_heads(const ir::Graph& graph, const Gpu& gpu);

/// The channels around products in 16 bits are widened to multiples of 8, from the first product to the last.
ir::GraphPtr align_widths(const ir::Graph& graph);

/// Gives an Attention whose heads share a mask a fifth input, with the span of keys that each query sees.
ir::GraphPtr add_mask_spans(const ir::Graph& graph, const Gpu& gpu);

/// For a graph whose regions are absorbed: an Attention reads the tables of its bias in tiles of 8 by 8.
ir::GraphPtr tile_bias_tables(const ir::Graph& graph, const Gpu& gpu);

/// Tensor cores want channels in multiples of 16 bytes, and images have three. A Conv on so few becomes one with no
/// stride or padding on blocks of pixels, each block's pixels side by side as channels.
ir::GraphPtr block_narrow_convs(const ir::Graph& graph, Precision precision);

/// Any other 8-bit product gets zeros after the channels of both operands. Its weights are left for constant folding.
ir::GraphPtr align_codes(const ir::Graph& graph);

/// A roll becomes a Gather, and rows that change places between a Norm and a product do so before the Norm.
ir::GraphPtr gather_rows(const ir::Graph& graph);

/// Batch axes along which a MatMul's right operand repeats become rows of its left one.
ir::GraphPtr fold_batches(const ir::Graph& graph);

/// A Reduce of up to 16 elements, over axes other than the last in memory, becomes a Window.
ir::GraphPtr pool_short_reductions(const ir::Graph& graph);

/// A MatMul of rows with matrices that each gathers from a constant stores no such matrix.
ir::GraphPtr multiply_experts(const ir::Graph& graph);

/// A large Window that takes maxima at every pixel becomes two.
ir::GraphPtr separate_pools(const ir::Graph& graph);

/// A Scatter that assigns becomes a choice between its operand and a Gather. That Gather is {unchecked}: its indices
/// are in range, or 0 for an empty axis.
ir::GraphPtr gather_updates(const ir::Graph& graph);

/// A Gather from a flattened tensor gets {elements: dims, along: axis}: that tensor's shape, and the one axis on which
/// its indices replace their own position. Only generated kernels know these, so no constants may be folded afterwards.
ir::GraphPtr gather_elements(const ir::Graph& graph);

/// A MatMul of tiny matrices becomes a product of elements and a short sum.
ir::GraphPtr unroll_tiny_products(const ir::Graph& graph);

/// An interpolation of a few channels is computed after the Transpose that follows it.
ir::GraphPtr transpose_early(const ir::Graph& graph);

/// A value that is computed only to be gathered or concatenated and then rounded is rounded first.
ir::GraphPtr narrow_early(const ir::Graph& graph);

}  // namespace propfan::cuda
