// The attention operators that ONNX Runtime's optimiser and model builder write into models.
#include <cfloat>
#include <cmath>

#include "onnx/ops/codes.h"
#include "onnx/ops/heads.h"
#include "onnx/ops/microsoft.h"

namespace propfan::onnx {
namespace {

/// Which keys take part, from a mask of ones and zeros, or from the ends and perhaps the starts of the sequences.
Expr allowed_keys(const Call& call, Expr mask, const AttentionOperands& operands) {
  ir::Graph& graph = call.graph();
  const Dim batch = operands.q.dim(0), queries = operands.q.dim(1), keys = operands.k.dim(1);
  if (mask.rank() == 2) return reshape(mask > 0, {mask.dim(0), 1, 1, mask.dim(1)});
  if (mask.rank() == 3) return unsqueeze(mask > 0, 1);
  if (mask.rank() == 4) return slice_axis(slice_axis(mask > 0, 2, keys - queries, queries), 3, 0, keys);
  const Dim count = product(mask.shape());
  // The longest form goes on with where the sequences would start if they were packed, which says nothing new.
  const Dim has_starts = equal(count, 2 * batch), used = batch + batch * has_starts;
  call.require(max(max(equal(count, batch), has_starts), equal(count, 3 * batch + 2)),
               "the mask has {} elements; expected {}, {} or {}", {count, batch, 2 * batch, 3 * batch + 2});
  const Expr bounds =
      pad(slice_axis(cast(reshape(mask, {count}), DataType::int64), 0, 0, used), {0}, {2 * batch - used});
  const Expr key = iota(graph, keys);
  const Expr before_end = key < along_axis(slice_axis(bounds, 0, 0, batch), 0, 4);
  return map(Scalar::bit_and, before_end, key >= along_axis(slice_axis(bounds, 0, batch, batch), 0, 4));
}

/// Reads what Attention and MultiHeadAttention have in common. The keys include `past` earlier ones.
void read_masking(Call& call, AttentionOperands& operands, Expr mask, Expr bias, const Dim& past) {
  const double blocked = call.real("mask_filter_value", -10000);
  operands.mask = add_masks(mask ? additive_mask(allowed_keys(call, mask, operands), blocked) : Expr{}, bias);
  if (call.flag("unidirectional")) operands.causal_offset = past;
  operands.scale = scale_or_default(call, call.real("scale", 0), operands.q);
}

/// Attention on the queries, keys and values that lie side by side in `packed`. `past_input` names the cache.
Exprs attend_to_projection(Call& call, Expr packed, Expr mask, std::size_t past_input, Expr bias) {
  if (call.flag("past_present_share_buffer")) unsupported("a buffer that past and present share is not supported");
  if (call.flag("do_rotary")) unsupported("do_rotary is not supported; use a RotaryEmbedding node");
  call.ignore("rotary_embedding_dim");
  const std::int64_t heads = positive_integer(call, "num_heads");
  if (call.has_input(2)) packed = packed + with_shape(call, call.input(2), {packed.dim(2)}, "bias");
  const Ints sizes = call.ints("qkv_hidden_sizes", Ints(3, call.static_size(1, 1) / 3));
  if (sizes.size() != 3 || Dim(sizes[0]) + sizes[1] + sizes[2] != packed.dim(2)) {
    invalid("the weights' {} columns do not divide into queries, keys and values", to_string(packed.dim(2)));
  }
  const Expr past = call.has_input(past_input) ? call.input(past_input, 5) : Expr{};
  AttentionOperands operands;
  operands.q = split_heads(call, slice_axis(packed, 2, 0, sizes[0]), heads);
  operands.k = append_to_cache(call, past ? take(past, 0, 0) : past,
                               split_heads(call, slice_axis(packed, 2, sizes[0], sizes[1]), heads), "past");
  operands.v = append_to_cache(call, past ? take(past, 0, 1) : past,
                               split_heads(call, slice_axis(packed, 2, sizes[0] + sizes[1], sizes[2]), heads), "past");
  read_masking(call, operands, mask, bias, past ? past.dim(3) : 0);
  const Expr present = call.has_output(1) ? stack({swap_heads(operands.k), swap_heads(operands.v)}, 0) : Expr{};
  return {merge_heads(attend(call, operands)), present};
}

Exprs projected_attention(Call& call) {
  const Expr packed = matmul(call.input(0, 3), call.input(1, 2));
  return attend_to_projection(call, packed, call.optional_input(3), 4, call.optional_input(5));
}

Exprs quantised_attention(Call& call) {
  const Expr zero_point = call.has_input(6) ? call.scalar_input(6) : Expr{};
  const Expr sums = centred_product(call.input(0, 3), zero_point, call.input(1, 2), parameter(call, 7));
  const Expr scale = broadcast_to(widen(call.scalar_input(3)) * widen(call.input(4)), sums.shape());
  const Expr packed = cast(cast(sums, DataType::float32) * scale, call.input(3).element());
  return attend_to_projection(call, packed, call.optional_input(5), 8, {});
}

/// With more new keys than queries, ONNX Runtime's causal mask still hides nothing from the last query.
void show_all_keys_to_last_query(AttentionOperands& operands) {
  ir::Graph& graph = operands.q.graph();
  const Dim queries = operands.q.dim(1);
  const Expr query = iota_along(graph, queries, 0, 2);
  const Expr is_earlier = iota(graph, operands.k.dim(1)) <= query + dim_scalar(graph, *operands.causal_offset);
  const Expr allowed = map(Scalar::bit_or, is_earlier, query >= dim_scalar(graph, queries - 1));
  operands.mask = add_masks(operands.mask, additive_mask(allowed, -HUGE_VAL));
  operands.causal_offset.reset();
}

Exprs multi_head_attention(Call& call) {
  if (call.has_input(8) || call.has_input(9)) unsupported("a buffer that past and present share is not supported");
  const std::int64_t heads = positive_integer(call, "num_heads");
  Exprs parts;
  for (std::size_t index = 0; parts.size() < 3; ++index) {
    const Expr x = call.input(index);
    if (x.rank() == 5) {
      for (std::int64_t part = 0; parts.size() < 3; ++part) parts.push_back(take(x, 3, part));
    } else {
      parts.push_back(x.rank() == 4 ? swap_heads(x) : split_heads(call, x, heads));
    }
  }
  if (call.has_input(3)) {
    // Keys and values that come head by head are from a cache, and already have their bias.
    const std::size_t biased = call.has_input(1) && call.input(1).rank() == 4 ? 1 : 3;
    Dim start = 0;
    for (std::size_t index = 0; index < biased; ++index) {
      const Dims shape = dims_between(parts[index], 2, 4);
      parts[index] = parts[index] + reshape(slice_axis(call.input(3, 1), 0, start, product(shape)), shape);
      start = start + product(shape);
    }
  }
  AttentionOperands operands;
  operands.q = parts[0];
  operands.k = append_to_cache(call, call.optional_input(6), parts[1], "past_key");
  operands.v = append_to_cache(call, call.optional_input(7), parts[2], "past_value");
  read_masking(call, operands, call.optional_input(4), call.optional_input(5), operands.k.dim(1) - parts[1].dim(1));
  if (operands.causal_offset && parts[1].dim(1) != operands.q.dim(1)) show_all_keys_to_last_query(operands);
  Expr scores;
  if (call.has_output(3)) {
    // ONNX Runtime's causal mask is the lowest number, not infinite.
    scores = cast(map(Scalar::max, attention_scores(call, operands)[2], -FLT_MAX), operands.q.element());
  }
  return {merge_heads(attend(call, operands)), swap_heads(operands.k), swap_heads(operands.v), scores};
}

/// A table [position, pair] for `turned` features, or for as many as it has if that is 0. ONNX Runtime steps through a
/// wider table by the narrower rows, so it takes the first elements, not the first columns.
Expr table_for(const Call& call, Expr table, std::int64_t turned) {
  if (turned <= 0) return table;
  const Dims shape = {table.dim(0), divide_evenly(call, turned, 2, "rotary_embedding_dim")};
  call.require(less_equal(shape[1], table.dim(1)), "rotary_embedding_dim needs {} angles, but the tables have {}",
               {shape[1], table.dim(1)});
  return reshape(slice_axis(reshape(table, {product(table.shape())}), 0, 0, product(shape)), shape);
}

/// Input 0 of the rotary embeddings, by head.
Expr read_rotated(Call& call) {
  if (call.flag("is_packed_batching")) unsupported("packed batches are not supported");
  if (call.real("scale", 1) != 1) unsupported("a scale other than 1 is not supported");
  std::int64_t heads = call.integer("num_heads", 0);
  if (call.input(0).rank() != 3) return swap_heads(call.input(0, 4));
  if (heads <= 0) heads = call.static_size(0, 2) / std::max<std::int64_t>(2 * call.static_size(2, -1), 1);
  return split_heads(call, call.input(0), heads);
}

/// `look_up` gives the angles [batch, sequence, pair] from a table of cosines or sines.
template <class LookUp>
Expr rotate_by_tables(Call& call, Expr x, const LookUp& look_up) {
  const std::int64_t turned = call.integer("rotary_embedding_dim", 0);
  const Expr cosines = look_up(table_for(call, call.input(2, 2), turned));
  const Expr sines = look_up(table_for(call, call.input(3, 2), turned));
  const Expr result = rotate(call, x, cosines, sines, call.flag("interleaved"));
  return call.input(0).rank() == 3 ? merge_heads(result) : swap_heads(result);
}

Expr rotary_embedding(Call& call) {
  const Expr x = read_rotated(call);
  const Expr positions =
      call.input(1).rank() == 2 ? call.input(1) : call.scalar_input(1) + iota_along(call.graph(), x.dim(1), 1, 2);
  return rotate_by_tables(call, x, [&](Expr table) { return gather(table, positions, 0); });
}

/// A token has positions in time, height and width, and each turns some of the pairs: a run of them, or every third.
Expr multimodal_rotary_embedding(Call& call) {
  ir::Graph& graph = call.graph();
  const Dims counts = to_dims(call.ints("mrope_section"));
  if (counts.size() != 3) invalid("mrope_section has {} values; expected 3", counts.size());
  const bool alternates = call.flag("mrope_layout");
  const Expr x = read_rotated(call);
  const Expr positions = with_shape(call, call.input(1), {3, x.dim(0), x.dim(1)}, "position_ids");
  return rotate_by_tables(call, x, [&](Expr table) {
    call.require(equal(counts[0] + counts[1] + counts[2], table.dim(1)), "mrope_section does not add up to {}",
                 {table.dim(1)});
    const Expr pair = iota(graph, table.dim(1));
    Expr angles = gather(table, take(positions, 0, 0), 0);
    Dim start = 0;
    for (int axis = 1; axis < 3; ++axis) {
      start = start + counts[axis - 1];
      const Expr is_its = alternates ? map(Scalar::bit_and, map(Scalar::equal, map(Scalar::mod, pair, 3), axis),
                                           pair < dim_scalar(graph, 3 * counts[axis]))
                                     : pair >= dim_scalar(graph, start);
      angles = select(is_its, gather(table, take(positions, 0, axis), 0), angles);
    }
    return angles;
  });
}

const Family family("ONNX Runtime's attention", [](Registry& registry) {
  constexpr const char* limits = "no shared buffer or built-in rotation";
  constexpr const char* rotary_limits = "no packed batches, or scale other than 1";
  registry.add("com.microsoft.Attention", 1, with_inputs<7, projected_attention>).note = limits;
  registry.add("com.microsoft.MRotaryEmbedding", 1, with_inputs<4, multimodal_rotary_embedding>).note = rotary_limits;
  registry.add("com.microsoft.MultiHeadAttention", 1, with_inputs<10, multi_head_attention>).note = "no shared buffer";
  registry.add("com.microsoft.QAttention", 1, with_inputs<9, quantised_attention>).note = limits;
  registry.add("com.microsoft.RotaryEmbedding", 1, with_inputs<4, rotary_embedding>).note = rotary_limits;
});

}  // namespace
}  // namespace propfan::onnx
