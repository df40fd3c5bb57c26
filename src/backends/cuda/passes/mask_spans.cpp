// Summarises a mask once for all heads and layers, so that attention skips hidden keys however the mask was spelled.
//
// Each row of the mask gets an int64. Its low half counts the hidden keys at the row's start. Its high half is twice
// the count of those at the end, plus 1 unless the mask is 0 for all the keys between. A row that is hidden as a whole
// keeps all of its keys, since a finite number hides a key only beside one that is seen.
#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tactics/attention.h"
#include "ir/rewrite.h"
#include "passes/match.h"
#include "passes/recognise/causal_mask.h"

namespace propfan::cuda {
namespace {

using ir::Expr;
using ir::Scalar;

/// In FP32 arithmetic no score is assumed to be small, so only such a number hides a key.
constexpr double hiding_any_score = -1e30;

Expr spans_of(Expr mask, bool on_tensor_cores) {
  ir::Graph& graph = mask.graph();
  const Expr narrow =
      passes::is_float_cast(mask) && mask->input(0).element() == DataType::float16 ? mask->input(0) : mask;
  const double hiding = on_tensor_cores ? passes::hiding_value(narrow.element()) : hiding_any_score;
  const Expr added = cast(mask, DataType::float32);
  const Expr keys = dim_scalar(graph, mask.dim(3), DataType::int32);
  const Expr key = iota_along(graph, mask.dim(3), 3, 4, DataType::int32);
  const Expr is_hidden = added <= hiding;
  const Expr before = reduce(select(is_hidden, keys, key), {3}, "min");
  const Expr after = reduce(select(is_hidden, keys, keys - 1 - key), {3}, "min");
  const Expr zeros = reduce(cast(map(Scalar::equal, added, 0), DataType::int32), {3}, "add");
  const Expr is_mixed = cast(zeros < keys - before - after, DataType::int64);
  constexpr double high = 4294967296.0;
  const Expr span = cast(before, DataType::int64) + (cast(after, DataType::int64) * 2 + is_mixed) * high;
  return select(reduce(added, {3}, "max") > hiding / 2, span, scalar_like(span, high));
}

}  // namespace

ir::GraphPtr add_mask_spans(const ir::Graph& graph, const Gpu& gpu) {
  const auto rule = [&](ir::Rewriter& rewriter, const ir::Node& node) -> Expr {
    const Expr mask = node.op == ir::Op::Attention ? node.input(3) : Expr{};
    if (!mask || !is_fused_attention(node, gpu) || mask.dim(1) != 1 || mask.dim(3) == 1) return {};
    ir::Exprs inputs = rewriter.inputs(node);
    inputs.push_back(spans_of(inputs[3], suits_tensor_cores(node, gpu)));
    return rewriter.graph().add(ir::Op::Attention, std::move(inputs), node.attributes).result();
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::cuda
