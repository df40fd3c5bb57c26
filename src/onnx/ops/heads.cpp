// Pieces of the attention operators.
#include "onnx/ops/heads.h"

#include <cmath>

namespace propfan::onnx {
namespace {

void check_shapes(const Call& call, AttentionOperands& operands) {
  auto& [q, k, v, mask, scale, softcap, causal_offset] = operands;
  k = with_shape(call, k, {q.dim(0), k.dim(1), k.dim(2), q.dim(3)}, "the keys");
  v = with_shape(call, cast(v, q.element()), {q.dim(0), k.dim(1), k.dim(2), v.dim(3)}, "the values");
  divide_evenly(call, q.dim(2), k.dim(2), "the number of query heads");
}

Expr with_causal_mask(const AttentionOperands& operands) {
  if (!operands.causal_offset) return operands.mask;
  ir::Graph& graph = operands.q.graph();
  const Expr last = iota_along(graph, operands.q.dim(1), 0, 2) + dim_scalar(graph, *operands.causal_offset);
  return add_masks(operands.mask, additive_mask(iota(graph, operands.k.dim(1)) <= last, -HUGE_VAL));
}

/// Keys or values as [batch, head, sequence, feature], with each group repeated for the heads that share it.
Expr for_each_head(Expr x, const Dim& heads) {
  const Dims shape{x.dim(0), x.dim(2), floor_div(heads, x.dim(2)), x.dim(1), x.dim(3)};
  return reshape(broadcast_to(unsqueeze(swap_heads(x), 2), shape), {x.dim(0), heads, x.dim(1), x.dim(3)});
}

}  // namespace

Expr split_heads(const Call& call, Expr x, std::int64_t heads) {
  if (x.rank() != 3) invalid("expected [batch, sequence, hidden], but an input has rank {}", x.rank());
  return reshape(x, {x.dim(0), x.dim(1), heads, divide_evenly(call, x.dim(2), heads, "the hidden size")});
}

Expr merge_heads(Expr x) { return reshape(x, {x.dim(0), x.dim(1), x.dim(2) * x.dim(3)}); }

Expr swap_heads(Expr x) { return transpose(x, {0, 2, 1, 3}); }

Expr append_to_cache(const Call& call, Expr cache, Expr x, std::string_view name) {
  if (!cache) return x;
  cache = with_shape(call, cache, {x.dim(0), x.dim(2), cache.dim(2), x.dim(3)}, name);
  return swap_heads(ir::concat({cache, swap_heads(x)}, 2));
}

Expr additive_mask(Expr allowed, double blocked) {
  ir::Graph& graph = allowed.graph();
  return select(allowed, ir::scalar(graph, DataType::float32, 0), ir::scalar(graph, DataType::float32, blocked));
}

Expr add_masks(Expr a, Expr b) {
  if (!a || !b) return a ? a : b;
  const DataType type = size_of(a.element()) > size_of(b.element()) ? a.element() : b.element();
  return cast(a, type) + cast(b, type);
}

Expr rotate(const Call& call, Expr x, Expr cosines, Expr sines, bool interleaved) {
  const Dim pairs = cosines.dim(-1);
  call.require(less_equal(2 * pairs, x.dim(3)), "cannot turn {} features of a head that has {}", {2 * pairs, x.dim(3)});
  const Dims shape{x.dim(0), x.dim(1), 1, pairs};
  cosines = widen(broadcast_to(unsqueeze(cosines, -2), shape));
  sines = widen(broadcast_to(unsqueeze(sines, -2), shape));
  const Expr first = widen(slice_axis(x, 3, 0, pairs, interleaved ? 2 : 1));
  const Expr second = widen(slice_axis(x, 3, interleaved ? Dim(1) : pairs, pairs, interleaved ? 2 : 1));
  const Exprs halves{cast(cosines * first - sines * second, x.element()),
                     cast(sines * first + cosines * second, x.element())};
  const Expr turned =
      interleaved ? reshape(stack(halves, 4), {x.dim(0), x.dim(1), x.dim(2), 2 * pairs}) : concat(halves, 3);
  return 2 * pairs == x.dim(3) ? turned : ir::concat({turned, slice_axis(x, 3, 2 * pairs, x.dim(3) - 2 * pairs)}, 3);
}

double scale_or_default(const Call& call, double stated, Expr q) {
  if (stated != 0) return stated;
  // This defers the node until the size is known. It follows from the queries, or from the weights that project them.
  for (std::size_t index = 0; index < 2 && !q.dim(3).is_constant(); ++index) {
    if (call.has_input(index)) static_cast<void>(call.static_size(index, -1));
  }
  if (!q.dim(3).is_constant()) unsupported("the size of a head is known only at run time; set the attribute 'scale'");
  return 1 / std::sqrt(static_cast<double>(q.dim(3).constant()));
}

Exprs attention_scores(const Call& call, AttentionOperands operands) {
  check_shapes(call, operands);
  const Expr keys = transpose(for_each_head(operands.k, operands.q.dim(2)), {0, 1, 3, 2});
  const Expr scaled = matmul(widen(swap_heads(operands.q)) * operands.scale, widen(keys));
  const Expr capped = operands.softcap > 0 ? map(Scalar::tanh, scaled / operands.softcap) * operands.softcap : scaled;
  const Expr mask = with_causal_mask(operands);
  const Expr masked = mask ? capped + broadcast_to(cast(mask, capped.element()), capped.shape()) : capped;
  return {scaled, capped, masked, softmax(masked, -1)};
}

Expr attend(const Call& call, AttentionOperands operands, bool zero_empty_rows) {
  check_shapes(call, operands);
  const auto& [q, k, v, mask, scale, softcap, causal_offset] = operands;
  if (softcap > 0) {
    const Expr weights = cast(attention_scores(call, operands).back(), v.element());
    const Expr result = matmul(weights, for_each_head(v, q.dim(2)));
    if (!zero_empty_rows || !mask) return swap_heads(result);
    const Expr largest = reduce(with_causal_mask(operands), {-1}, "max");
    return swap_heads(select(largest <= -HUGE_VAL, scalar_like(result, 0), result));
  }
  const bool aligned_at_end = causal_offset == k.dim(1) - q.dim(1);
  return attention(q, k, v, aligned_at_end ? mask : with_causal_mask(operands), scale, aligned_at_end, zero_empty_rows);
}

}  // namespace propfan::onnx
