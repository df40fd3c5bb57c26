// The GPU's list of passes, and what its kernels accept.
#include "backends/cuda/passes/lowering.h"

#include <algorithm>

#include "backends/cuda/passes/absorb_norms.h"
#include "backends/cuda/passes/convs.h"
#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/passes/fuse_excitations.h"
#include "backends/cuda/passes/join_extremes.h"
#include "backends/cuda/passes/join_in_place.h"
#include "backends/cuda/tactics/attention.h"
#include "backends/cuda/tactics/cached_attention.h"
#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/product_problem.h"
#include "core/types.h"
#include "ir/recurrence.h"
#include "passes/fuse/absorb_encodings.h"
#include "passes/fuse/absorb_regions.h"
#include "passes/fuse/fuse_quantised.h"
#include "passes/fuse/fuse_weight_codes.h"
#include "passes/fuse/merge_regions.h"
#include "passes/pass_list.h"
#include "passes/passes.h"
#include "passes/recognise/capped_attention.h"
#include "passes/recognise/norms_over_space.h"
#include "passes/simplify/store_once.h"

namespace propfan::cuda {
namespace {

bool accepts_view(const ir::Node& reader, std::size_t input, const Dims& strides, const Dim& offset,
                  const passes::NodePredicate& takes_gaps) {
  if (reader.op == ir::Op::Recurrence) return ir::Recurrence(reader).role(input) != ir::Recurrence::Role::weights;
  const auto elements = static_cast<std::int64_t>(runtime::buffer_alignment / size_of(reader.inputs[input].element()));
  const auto is_aligned = [&](const Dim& stride) {
    return stride.lower() >= 0 && stride.known_divisor() % elements == 0;
  };
  if (!is_aligned(offset)) return false;
  if (is_conv(reader)) return takes_channels_of_wider(reader, input, strides, takes_gaps);
  if (reader.op == ir::Op::Attention) {
    return input < 3 && strides[3] == 1 && std::ranges::all_of(std::span(strides).first(3), is_aligned);
  }
  if (!is_matmul(reader) || input > 1) return false;
  const std::optional<MatrixLayout> layout = matrix_layout(reader, input, strides);
  if (!layout || layout->batch_stride.lower() < 0) return false;
  const bool has_packed_weights = reader.inputs[1].is(ir::Op::Constant) && size_of(reader.inputs[1].element()) <= 2;
  const auto steps_forward = [](const Dim& stride) { return stride != 0 && stride.lower() >= 0; };
  return (layout->column_stride == 1 && steps_forward(layout->row_stride)) ||
         (layout->row_stride == 1 && steps_forward(layout->column_stride) && !has_packed_weights);
}

bool is_fusible(const ir::Node& node) {
  const auto is_string = [](ir::Expr value) { return value && value.element() == DataType::string; };
  return !is_norm_prologue(node) && !is_string(node.result()) && std::ranges::none_of(node.inputs, is_string);
}

ir::GraphPtr fuse_regions(const ir::Graph& graph, const passes::NodePredicate& takes_gaps) {
  const std::vector<bool> is_table = passes::find_mask_tables(graph);
  const auto may_inline = [&](const ir::Node& producer, const ir::Node& reader) {
    return !is_table[producer.id] && !is_stored_for_concat(producer, reader, takes_gaps);
  };
  return passes::fuse_regions(graph, {.fusible = is_fusible, .may_inline = may_inline});
}

/// Whether the product keeps its quantised weights, to stream them or to widen them in each run.
bool takes_weight_codes(const ir::Node& product, const ir::QuantisedRows& rows) {
  return fits_a_float(product.type().element) && rows.columns % 8 == 0;
}

bool suits_8_bits(const ir::Node& node, const Gpu& gpu) {
  if (node.op == ir::Op::Window) return true;
  if (!gpu.multiplies(node.inputs[0].element())) return false;
  if (!is_conv(node)) return true;
  if (node.attributes.integer("groups") != 1) return suits_depthwise_kernel(node);
  const std::vector<PlaneAxis> axes = axes_of(node);
  const std::int64_t channels = node.inputs[1].dim(-1).constant();
  // In floating point, a waveform's taps become its channels. Here most of each chunk would be padding.
  if (axes.size() > 2 || (axes.size() == 1 && channels < 8)) return false;
  const auto has_patches = [](const PlaneAxis& axis) { return axis.kernel == axis.stride && axis.dilation == 1; };
  const bool becomes_pointwise = axes.size() == 2 && channels < 16 && std::ranges::all_of(axes, has_patches);
  const bool suits_cudnn = node.inputs[0].element() == DataType::int8 && channels % 16 == 0;
  return is_within_reach(axes, 2) || becomes_pointwise || suits_cudnn;
}

}  // namespace

bool fits_a_float(DataType type) { return is_half(type) || type == DataType::float32; }

ir::GraphPtr lower(const ir::Graph& graph, Precision precision, const Gpu& gpu) {
  const auto has_kernel = [&](const ir::Node& node) { return is_fused_attention(node, gpu); };
  const auto is_on_tensor_cores = [&](const ir::Node& node) {
    return has_kernel(node) && suits_tensor_cores(node, gpu);
  };
  const auto stays_whole = [&](const ir::Node& node) { return has_kernel(node) || is_norm_prologue(node); };
  const auto stays_at_first = [&](const ir::Node& node) { return has_kernel(node) || is_row_norm(node); };
  const auto is_tiled = [&](const ir::Node& node) { return suits_product_kernel(node, precision, gpu); };
  // Elsewhere the libraries, which take no gaps, win too often.
  const auto takes_gaps = [&](const ir::Node& node) { return gpu.has_wgmma && is_tiled(node); };
  const auto takes_view = [&](const ir::Node& reader, std::size_t input, const Dims& strides, const Dim& offset) {
    return accepts_view(reader, input, strides, offset, takes_gaps);
  };
  const auto is_8_bit = [&](const ir::Node& node) { return suits_8_bits(node, gpu); };
  const auto generates_code = [&](const ir::Node& node) {
    return has_kernel(node) || has_cached_kernel(node) || passes::has_weight_codes(node) || is_tiled(node);
  };
  using passes::with;
  // clang-format off
  return passes::run_passes(graph, {
      {"untie_weights",              passes::untie_weights},
      {"fuse_recurrences",           with(passes::fuse_recurrences, false)},
      {"recognise_capped_attention", passes::recognise_capped_attention},
      {"gather_updates",             gather_updates},
      {"keep_norms_in_place",        passes::keep_norms_in_place},
      {"gather_rows",                gather_rows},
      {"multiply_experts",           multiply_experts},
      {"fold_batches",               fold_batches},
      {"fuse_quantised",             with(passes::fuse_quantised, is_8_bit, false)},
      {"fit_heads",                  with(fit_heads, gpu)},
      {"encode_in_attention",        with(passes::encode_in_attention, is_on_tensor_cores)},
      {"align_widths",               align_widths},
      {"reshape_convs",              with(reshape_convs, precision)},
      {"fuse_weight_codes",          with(passes::fuse_weight_codes, takes_weight_codes)},
      {"decompose_composites",       with(passes::decompose_composites, stays_at_first)},
      {"join_extremes",              join_extremes},
      {"separate_pools",             separate_pools},
      {"pool_short_reductions",      pool_short_reductions},
      {"unroll_tiny_products",       unroll_tiny_products},
      {"transpose_early",            transpose_early},
      {"narrow_early",               narrow_early},
      {"fuse_epilogues",             with(passes::fuse_epilogues, ir::is_matmul_or_conv)},
      {"fold_norms",                 with(fold_norms, is_tiled)},
      {"mark_norm_prologues",        mark_norm_prologues},
      {"pair_products",              with(passes::pair_products, generates_code)},
      {"add_mask_spans",             with(add_mask_spans, gpu)},
      {"block_narrow_convs",         with(block_narrow_convs, precision)},
      {"align_codes",                align_codes},
      {"decompose_composites",       with(passes::decompose_composites, stays_whole)},  // also folds the new weights
      {"make_views",                 with(passes::make_views, takes_view)},
      {"gather_elements",            gather_elements},
      {"fuse_regions",               with(fuse_regions, takes_gaps)},
      {"encode_in_rows",             passes::encode_in_rows},
      {"fuse_excitations",           fuse_excitations},
      {"absorb_regions",             with(passes::absorb_regions, generates_code, 8)},
      {"absorb_norms",               absorb_norms},
      {"merge_regions",              passes::merge_regions},
      {"tile_bias_tables",           with(tile_bias_tables, gpu)},
      {"join_in_place",              with(join_in_place, takes_gaps, takes_view)},
  });
  // clang-format on
}

}  // namespace propfan::cuda
