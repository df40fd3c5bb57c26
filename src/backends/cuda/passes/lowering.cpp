// The GPU's list of passes, and what its kernels accept.
#include "backends/cuda/passes/lowering.h"

#include <algorithm>

#include "backends/cuda/passes/absorb_norms.h"
#include "backends/cuda/passes/absorb_regions.h"
#include "backends/cuda/passes/convs.h"
#include "backends/cuda/tactics/attention.h"
#include "backends/cuda/tactics/cached_attention.h"
#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/streaming_product.h"
#include "core/types.h"
#include "ir/recurrence.h"
#include "passes/fuse/absorb_encodings.h"
#include "passes/fuse/fuse_quantised.h"
#include "passes/fuse/fuse_weight_codes.h"
#include "passes/fuse/merge_regions.h"
#include "passes/passes.h"
#include "passes/recognise/capped_attention.h"
#include "passes/recognise/norms_over_space.h"
#include "passes/simplify/store_once.h"

namespace propfan::cuda {
namespace {

bool accepts_view(const ir::Node& reader, std::size_t input, const Dims& strides, const Dim& offset) {
  if (reader.op == ir::Op::Recurrence) return ir::Recurrence(reader).role(input) != ir::Recurrence::Role::weights;
  const auto elements = static_cast<std::int64_t>(runtime::buffer_alignment / size_of(reader.inputs[input].element()));
  const auto is_aligned = [&](const Dim& stride) {
    return stride.lower() >= 0 && stride.known_divisor() % elements == 0;
  };
  if (!is_aligned(offset)) return false;
  if (reader.op == ir::Op::Attention) {
    return input < 3 && strides[3] == 1 && std::ranges::all_of(std::span(strides).first(3), is_aligned);
  }
  if (reader.op != ir::Op::MatMul || input > 1) return false;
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

bool takes_epilogue(const ir::Node& node) { return is_float(node.type().element) && !is_scaled_product(node); }

bool suits_8_bits(const ir::Node& node, const Gpu& gpu) {
  if (node.op == ir::Op::Window) return true;
  if (!gpu.multiplies(node.inputs[0].element())) return false;
  if (node.op == ir::Op::Conv && (node.attributes.integer("groups") != 1 || node.inputs[0].rank() > 4)) return false;
  return node.inputs[0].dim(-1).known_divisor() % 16 == 0;
}

}  // namespace

ir::GraphPtr lower(const ir::Graph& graph, Precision precision, const Gpu& gpu) {
  const auto has_kernel = [&](const ir::Node& node) { return is_fused_attention(node, gpu); };
  const auto is_on_tensor_cores = [&](const ir::Node& node) {
    return has_kernel(node) && suits_tensor_cores(node, gpu);
  };
  const auto stays_whole = [&](const ir::Node& node) { return has_kernel(node) || is_norm_prologue(node); };
  const auto is_8_bit = [&](const ir::Node& node) { return suits_8_bits(node, gpu); };
  const auto generates_code = [&](const ir::Node& node) {
    return has_kernel(node) || has_cached_kernel(node) || passes::has_weight_codes(node) ||
           suits_product_kernel(node, precision, gpu);
  };
  ir::GraphPtr result = passes::fuse_recurrences(*passes::untie_weights(graph), false);
  result = passes::recognise_capped_attention(*result);
  result = passes::keep_norms_in_place(*result);
  result = gather_rows(*result);
  result = fold_batches(*result);
  result = passes::fuse_quantised(*result, is_8_bit);
  result = fit_heads(*result, gpu);
  result = passes::encode_in_attention(*result, is_on_tensor_cores);
  result = passes::fuse_weight_codes(*reshape_convs(*result, precision), suits_quantised_streaming);
  result = passes::decompose_composites(*mark_norm_prologues(*result), stays_whole);
  result = pool_short_reductions(*result);
  result = narrow_early(*result);
  result = passes::fuse_epilogues(*result, takes_epilogue);
  result = pair_products(*result, generates_code);
  result = add_mask_spans(*result, gpu);
  // Decomposing again folds the rearranged weights.
  result = passes::decompose_composites(*block_narrow_convs(*result, precision), stays_whole);
  result = passes::make_views(*result, accepts_view);
  const auto may_inline = [is_table = find_mask_tables(*result)](const ir::Node& producer, const ir::Node& /*reader*/) {
    return !is_table[producer.id];
  };
  result = passes::fuse_regions(*result, {.fusible = is_fusible, .may_inline = may_inline});
  result = passes::encode_in_rows(*result);
  result = absorb_regions(*result, generates_code);
  return passes::merge_regions(*absorb_norms(*result));
}

}  // namespace propfan::cuda
