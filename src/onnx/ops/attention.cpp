// ONNX's own Attention and RotaryEmbedding.
#include <cmath>

#include "onnx/ops/heads.h"

namespace propfan::onnx {
namespace {

/// An input of rank 3 or 4. The attribute `heads` is needed only for rank 3.
Expr read_heads(Call& call, std::size_t index, std::string_view heads) {
  if (call.input(index).rank() == 3) return split_heads(call, call.input(index), positive_integer(call, heads));
  call.ignore(heads);
  return swap_heads(call.input(index, 4));
}

bool is_causal_by_lengths(Call& call) { return call.flag("is_causal") && call.has_input(6) && !call.has_input(4); }

Expr read_mask(Call& call, const Dim& batch, const Dim& queries, const Dim& keys) {
  Expr mask = call.optional_input(3);
  if (mask) {
    mask = mask.element() == DataType::boolean ? additive_mask(mask, -HUGE_VAL)
           : is_float(mask.element())          ? mask
                                               : cast(mask, DataType::float32);
  }
  if (mask && mask.rank() > 0 && call.opset() >= 24) {
    call.require(less_equal(mask.dim(-1), keys), "attn_mask covers {} keys, but there are {}", {mask.dim(-1), keys});
    Dims after(mask.rank(), 0);
    after.back() = keys - mask.dim(-1);
    mask = pad(mask, Dims(mask.rank(), 0), after, scalar_like(mask, -HUGE_VAL));
  }
  if (!call.has_input(6)) return mask;
  const Expr lengths = along_axis(with_shape(call, call.input(6), {batch}, "nonpad_kv_seqlen"), 0, 4);
  // Causal queries are the last of each sequence's real keys.
  const Expr ends = is_causal_by_lengths(call)
                        ? lengths + iota_along(call.graph(), queries, 0, 2) + dim_scalar(call.graph(), 1 - queries)
                        : lengths;
  return add_masks(mask, additive_mask(iota(call.graph(), keys) < ends, -HUGE_VAL));
}

Exprs scaled_dot_product(Call& call) {
  if (call.has_input(4) != call.has_input(5)) invalid("past_key and past_value must be given together");
  AttentionOperands operands;
  operands.q = read_heads(call, 0, "q_num_heads");
  operands.k = append_to_cache(call, call.optional_input(4), read_heads(call, 1, "kv_num_heads"), "past_key");
  operands.v = append_to_cache(call, call.optional_input(5), read_heads(call, 2, "kv_num_heads"), "past_value");
  operands.mask = read_mask(call, operands.q.dim(0), operands.q.dim(1), operands.k.dim(1));
  operands.softcap = call.real("softcap", 0);
  if (call.flag("is_causal") && !is_causal_by_lengths(call))
    operands.causal_offset = call.has_input(4) ? call.input(4).dim(2) : 0;
  const bool merged = call.input(0).rank() == 3;
  operands.scale = call.has("scale") ? call.real("scale") : scale_or_default(call, 0, operands.q);
  call.ignore("softmax_precision");
  const std::int64_t stage = call.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage > 3) invalid("qk_matmul_output_mode is {}; expected 0 to 3", stage);

  const Expr result = attend(call, operands, static_cast<bool>(operands.mask));
  const Expr scores = call.has_output(3) ? cast(attention_scores(call, operands)[stage], result.element()) : Expr{};
  return {merged ? merge_heads(result) : swap_heads(result), swap_heads(operands.k), swap_heads(operands.v), scores};
}

Expr rotary_embedding(Call& call) {
  const Expr x = read_heads(call, 0, "num_heads");
  const std::int64_t turned = call.integer("rotary_embedding_dim", 0);
  const Dim pairs = divide_evenly(call, turned > 0 ? Dim(turned) : x.dim(3), 2, "the number of features to turn");
  const auto angles = [&](std::size_t index) {
    const Expr table = call.has_input(3) ? gather(call.input(index, 2), call.input(3, 2), 0) : call.input(index, 3);
    return with_shape(call, table, {table.dim(0), table.dim(1), pairs}, "the cache of angles");
  };
  const Expr cosines = angles(1);
  const Expr result = rotate(call, x, cosines, angles(2), call.flag("interleaved"));
  return call.input(0).rank() == 3 ? merge_heads(result) : swap_heads(result);
}

const Family family("Attention", [](Registry& registry) {
  registry.add("Attention", 23, scaled_dot_product);
  registry.add("RotaryEmbedding", 23, rotary_embedding);
});

}  // namespace
}  // namespace propfan::onnx
