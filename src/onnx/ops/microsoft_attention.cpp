// The attention operators that ONNX Runtime's optimiser and model builder write into models.
#include <cmath>

#include "onnx/ops/heads.h"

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
  call.require(max(equal(count, batch), equal(count, 2 * batch)),
               "the mask has {} elements; expected one or two for each of {} sequences", {count, batch});
  const Expr bounds = pad(cast(reshape(mask, {count}), DataType::int64), {0}, {2 * batch - count});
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

Exprs projected_attention(Call& call) {
  if (call.flag("past_present_share_buffer")) unsupported("a buffer that past and present share is not supported");
  if (call.flag("do_rotary")) unsupported("do_rotary is not supported; use a RotaryEmbedding node");
  call.ignore("rotary_embedding_dim");
  const std::int64_t heads = positive_integer(call, "num_heads");
  Expr packed = matmul(call.input(0, 3), call.input(1, 2));
  if (call.has_input(2)) packed = packed + with_shape(call, call.input(2), {packed.dim(2)}, "bias");
  const Ints sizes = call.ints("qkv_hidden_sizes", Ints(3, call.static_size(1, 1) / 3));
  if (sizes.size() != 3 || Dim(sizes[0]) + sizes[1] + sizes[2] != packed.dim(2)) {
    invalid("the weights' {} columns do not divide into queries, keys and values", to_string(packed.dim(2)));
  }
  const Expr past = call.has_input(4) ? call.input(4, 5) : Expr{};
  AttentionOperands operands;
  operands.q = split_heads(call, slice_axis(packed, 2, 0, sizes[0]), heads);
  operands.k = append_to_cache(call, past ? take(past, 0, 0) : past,
                               split_heads(call, slice_axis(packed, 2, sizes[0], sizes[1]), heads), "past");
  operands.v = append_to_cache(call, past ? take(past, 0, 1) : past,
                               split_heads(call, slice_axis(packed, 2, sizes[0] + sizes[1], sizes[2]), heads), "past");
  read_masking(call, operands, call.optional_input(3), call.optional_input(5), past ? past.dim(3) : 0);
  const Expr present = call.has_output(1) ? stack({swap_heads(operands.k), swap_heads(operands.v)}, 0) : Expr{};
  return {merge_heads(attend(call, operands)), present};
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
  if (call.has_output(3)) unsupported("the output qk is not supported");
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
  return {merge_heads(attend(call, operands)), swap_heads(operands.k), swap_heads(operands.v)};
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

Expr rotate_to(const Call& call, Expr x, Expr positions, std::size_t cosines, bool interleaved,
               std::int64_t turned = 0) {
  const auto angles = [&](std::size_t index) {
    return gather(table_for(call, call.input(index, 2), turned), positions, 0);
  };
  const Expr first = angles(cosines);
  return rotate(call, x, first, angles(cosines + 1), interleaved);
}

Expr rotary_embedding(Call& call) {
  if (call.flag("is_packed_batching")) unsupported("packed batches are not supported");
  if (call.real("scale", 1) != 1) unsupported("a scale other than 1 is not supported");
  const Expr input = call.input(0);
  std::int64_t heads = call.integer("num_heads", 0);
  if (heads <= 0 && input.rank() == 3) {
    heads = call.static_size(0, 2) / std::max<std::int64_t>(2 * call.static_size(2, -1), 1);
  }
  const Expr x = input.rank() == 3 ? split_heads(call, input, heads) : swap_heads(call.input(0, 4));
  const Expr positions =
      call.input(1).rank() == 2 ? call.input(1) : call.scalar_input(1) + iota_along(call.graph(), x.dim(1), 1, 2);
  const Expr result =
      rotate_to(call, x, positions, 2, call.flag("interleaved"), call.integer("rotary_embedding_dim", 0));
  return input.rank() == 3 ? merge_heads(result) : swap_heads(result);
}

/// A cache [batch, `length`, head, feature] with `past` elements [batch, 1] of each old sequence, then `x`, then zeros.
Expr write_after(const Call& call, Expr cache, Expr x, Expr past, const Dim& length) {
  ir::Graph& graph = call.graph();
  const Expr source = pad(append_to_cache(call, cache, x, "the cache"), {0, 0, 0, 0}, {0, 1, 0, 0});
  const Expr capacity = dim_scalar(graph, source.dim(1) - x.dim(1) - 1);
  const Expr place = iota_along(graph, length, 1, 2);
  const Expr row =
      map(Scalar::min, select(place < past, place, capacity + place - past), dim_scalar(graph, source.dim(1) - 1));
  const Expr rows = gather(flatten_at(source, 2), element_positions(dims_between(source, 0, 2), row, 1), 0);
  return reshape(rows, {x.dim(0), length, x.dim(2), x.dim(3)});
}

/// Adds a key of zeros with the score `sink` [head or 1], which takes weight from the others and gives nothing.
void add_sink(AttentionOperands& operands, Expr sink) {
  Dims shape = broadcast_shapes(sink.graph(), operands.mask.shape(), {sink.dim(0), 1, 1});
  const Expr mask = broadcast_to(operands.mask, shape);
  shape.back() = 1;
  operands.mask = ir::concat({mask, broadcast_to(along_axis(cast(sink, mask.element()), 1, 4), shape)}, 3);
  for (Expr* x : {&operands.k, &operands.v}) *x = pad(*x, {0, 0, 0, 0}, {0, 1, 0, 0});
}

/// From `position_ids`. A first prompt counts on from the very first of them, in all its sequences.
Expr stated_positions(Expr ids, const Dims& shape, const Dim& is_prompt) {
  ir::Graph& graph = ids.graph();
  const Expr flat = reshape(cast(ids, DataType::int64), {product(ids.shape())});
  const Expr places = reshape(iota(graph, product(shape)), shape) * dim_scalar(graph, 1 - is_prompt);
  return gather(flat, places, 0) + iota(graph, shape[1]) * dim_scalar(graph, is_prompt);
}

Exprs group_query_attention(Call& call) {
  ir::Graph& graph = call.graph();
  for (std::size_t index = 12; index < call.input_count(); ++index) {
    if (call.has_input(index))
      unsupported("input {} is not supported: it is for a quantised cache, a norm for each head, or query lengths",
                  index);
  }
  if (call.integer("qk_output", 0) != 0) unsupported("the output output_qk is not supported");
  const std::int64_t heads = positive_integer(call, "num_heads"), groups = positive_integer(call, "kv_num_heads");
  const bool packed = !call.has_input(1);
  const Expr first = split_heads(call, call.input(0), packed ? heads + 2 * groups : heads);
  Expr q = slice_axis(first, 2, 0, heads);
  Expr k = packed ? slice_axis(first, 2, heads, groups) : split_heads(call, call.input(1), groups);
  const Expr v = packed ? slice_axis(first, 2, heads + groups, groups) : split_heads(call, call.input(2), groups);

  // The first prompt starts at 0 and may be padded at its end; later tokens end where their sequence does.
  const Dim queries = q.dim(1), total = call.dim(6, false);
  const Expr ends = cast(reshape(call.input(5), {q.dim(0), 1}), DataType::int64) + 1;
  const Expr past = (ends - dim_scalar(graph, queries)) * dim_scalar(graph, 1 - equal(total, queries));
  const Expr positions = past + iota(graph, queries);
  // A layer that reads another's cache brings no keys, and finds its queries' own among those of the past.
  const Dim added = k.dim(1);
  call.require(max(equal(added, queries), equal(added, 0)),
               "there are {} new keys for {} queries; expected as many, or none", {added, queries});
  const Expr kept = added == queries ? past : select(dim_scalar(graph, equal(added, 0), DataType::boolean), ends, past);
  const bool interleaved = call.flag("rotary_interleaved");
  if (call.flag("do_rotary")) {
    const Expr turns =
        call.has_input(9) ? stated_positions(call.input(9, 2), positions.shape(), equal(total, queries)) : positions;
    q = rotate_to(call, q, turns, 7, interleaved);
    k = rotate_to(call, k, slice_axis(turns, 1, 0, added), 7, interleaved);
  }
  const Dim length = call.has_input(3) ? max(total, call.input(3, 4).dim(2)) : total;
  const Expr keys = write_after(call, call.optional_input(3), k, kept, length);
  const Expr values = write_after(call, call.optional_input(4), v, kept, length);

  const Expr key = iota(graph, total);
  const Expr behind = reshape(positions, {q.dim(0), 1, queries, 1}) - key;
  Expr allowed = key < along_axis(ends, 0, 4);
  if (call.flag("causal", true)) allowed = map(Scalar::bit_and, allowed, behind >= 0);
  if (const std::int64_t window = call.integer("local_window_size", -1); window > 0) {
    // A padded query sees what the last real one does, so that its row is never empty.
    const Expr to_end = along_axis(ends, 0, 4) - 1 - key;
    allowed = map(Scalar::bit_and, allowed, map(Scalar::min, behind, to_end) < dim_scalar(graph, window));
  }
  AttentionOperands operands{.q = q,
                             .k = slice_axis(keys, 1, 0, total),
                             .v = slice_axis(values, 1, 0, total),
                             .mask = add_masks(additive_mask(allowed, -HUGE_VAL), call.optional_input(10)),
                             .scale = scale_or_default(call, call.real("scale", 0), q),
                             .softcap = call.real("softcap", 0)};
  if (call.integer("smooth_softmax", 0) == 1 || call.has_input(11)) {
    add_sink(operands, call.has_input(11) ? call.input(11, 1) : reshape(scalar_like(q, 0), {1}));
  }
  return {merge_heads(attend(call, operands)), swap_heads(keys), swap_heads(values)};
}

const Family family("ONNX Runtime's attention", [](Registry& registry) {
  registry.add("com.microsoft.Attention", 1, projected_attention).note = "no shared buffer or built-in rotation";
  registry.add("com.microsoft.GroupQueryAttention", 1, group_query_attention).note =
      "no quantised or sliding cache, or output_qk";
  registry.add("com.microsoft.MultiHeadAttention", 1, multi_head_attention).note = "no shared buffer or output qk";
  registry.add("com.microsoft.RotaryEmbedding", 1, rotary_embedding).note = "no packed batches, or scale other than 1";
});

}  // namespace
}  // namespace propfan::onnx
