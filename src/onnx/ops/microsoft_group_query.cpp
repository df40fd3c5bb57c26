// GroupQueryAttention: attention on a cache that holds a different number of tokens for each sequence.
#include <cmath>

#include "onnx/ops/codes.h"
#include "onnx/ops/heads.h"
#include "onnx/ops/microsoft.h"

namespace propfan::onnx {
namespace {

enum Input : std::uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,
  kTotalLength,
  kCosines,
  kSines,
  kPositionIds,
  kBias,
  kSink,
  kKeyScale,
  kValueScale,
  kQueryGain,
  kKeyGain,
  kQueryLengths,
  kInputCount,
};

/// Of `x` [batch, sequence, head, feature], the `rows` [batch, count] of each sequence; those past its end are zeros.
Expr rows_or_zeros(Expr x, Expr rows) {
  const Expr source = pad(x, {0, 0, 0, 0}, {0, 1, 0, 0});
  rows = map(Scalar::min, rows, dim_scalar(x.graph(), x.dim(1)));
  const Expr found = gather(flatten_at(source, 2), element_positions(dims_between(source, 0, 2), rows, 1), 0);
  return reshape(found, {x.dim(0), rows.dim(1), x.dim(2), x.dim(3)});
}

/// A cache [batch, `length`, head, feature] with `kept` elements [batch, 1] of each old sequence, then `x`, then zeros.
Expr write_after(const Call& call, Expr cache, Expr x, Expr kept, const Dim& length) {
  const Expr source = append_to_cache(call, cache, x, "the cache");
  const Expr capacity = dim_scalar(call.graph(), source.dim(1) - x.dim(1));
  const Expr place = iota_along(call.graph(), length, 1, 2);
  return rows_or_zeros(source, select(place < kept, place, capacity + place - kept));
}

/// The position of the first token that a sliding cache holds after `count`. When full, it drops all that the window
/// no longer needs at once.
Expr first_resident(Expr count, const Dim& capacity, std::int64_t window) {
  const Expr step = dim_scalar(count.graph(), capacity - window + 1);
  return (map(Scalar::max, count - dim_scalar(count.graph(), capacity), 0) + step - 1) / step * step;
}

/// How keys or values are stored: as they are, or as codes with a scale for all or for each head and feature.
class CacheFormat {
 public:
  CacheFormat(Call& call, Expr x, Input cache, Input scale, std::string_view attribute) : real_(x.element()) {
    const std::string mode = call.choice(attribute, {"NONE", "PER_TENSOR", "PER_CHANNEL"});
    const std::int64_t bits = call.integer("kv_cache_bit_width", 0);
    if (mode == "NONE") {
      if (call.has_input(scale)) invalid("the cache has a scale, but {} is NONE", attribute);
      return;
    }
    stored_ = call.input(cache).element();
    const bool is_byte = stored_ == DataType::int8 || stored_ == DataType::float8e4m3fn;
    if (!(is_byte && (bits == 8 || bits == 0)) && !(stored_ == DataType::uint8 && bits == 4)) {
      unsupported("a quantised cache of {} with kv_cache_bit_width {} is not supported", stored_, bits);
    }
    scale_ = widen(mode == "PER_TENSOR" ? call.scalar_input(scale) : reshape(call.input(scale), dims_between(x, 2, 4)));
  }

  [[nodiscard]] Expr store(Expr x) const {
    if (!scale_) return x;
    const Expr steps = widen(x) / scale_;
    if (stored_ != DataType::uint8) return encode(steps, {}, stored_);
    const Expr codes = clamp(map(Scalar::round, steps), -8, 7) + 8;
    const Expr pairs = reshape(codes, joined(dims_between(x, 0, 3), {floor_div(x.dim(3), 2), 2}));
    return cast(take(pairs, 4, 0) + take(pairs, 4, 1) * 16, stored_);
  }

  [[nodiscard]] Expr load(Expr x) const {
    if (!scale_) return x;
    return cast(cast(stored_ == DataType::uint8 ? unpack(x, 4) - 8 : x, DataType::float32) * scale_, real_);
  }

 private:
  DataType real_;
  DataType stored_ = DataType::undefined;  // uint8 holds two codes of 4 bits
  Expr scale_;
};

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

/// Where the new tokens stand in their sequences.
struct Places {
  Dim total;       // no sequence is longer
  Dim is_prompt;   // 1 for a first prompt, which starts at 0 and may be padded at its end
  Expr ends;       // [batch, 1]: the lengths, with the new tokens
  Expr past;       // [batch, 1]: and without them
  Expr positions;  // [batch, query]
};

Places read_places(const Call& call, Expr q) {
  ir::Graph& graph = call.graph();
  const auto column = [&](Input index) { return cast(reshape(call.input(index), {q.dim(0), 1}), DataType::int64); };
  const Dim total = call.dim(kTotalLength, false);
  const Expr ends = column(kLastPositions) + 1;
  if (call.has_input(kQueryLengths)) {
    const Expr past = ends - column(kQueryLengths);
    // Padding takes the last real position, since its own may be beyond the tables of angles.
    return {total, 0, ends, past, map(Scalar::min, past + iota(graph, q.dim(1)), ends - 1)};
  }
  const Dim is_prompt = equal(total, q.dim(1));
  const Expr past = (ends - dim_scalar(graph, q.dim(1))) * dim_scalar(graph, 1 - is_prompt);
  return {total, is_prompt, ends, past, past + iota(graph, q.dim(1))};
}

/// The new queries, keys and values, by head.
AttentionOperands read_tokens(Call& call) {
  const std::int64_t heads = positive_integer(call, "num_heads"), groups = positive_integer(call, "kv_num_heads");
  if (call.has_input(kKey)) {
    return {.q = split_heads(call, call.input(kQuery), heads),
            .k = split_heads(call, call.input(kKey), groups),
            .v = split_heads(call, call.input(kValue), groups)};
  }
  const Expr packed = split_heads(call, call.input(kQuery), (Dim(heads) + 2 * Dim(groups)).constant());
  return {.q = slice_axis(packed, 2, 0, heads),
          .k = slice_axis(packed, 2, heads, groups),
          .v = slice_axis(packed, 2, heads + groups, groups)};
}

void normalise_and_rotate(Call& call, AttentionOperands& operands, const Places& places) {
  const double epsilon = call.real("qk_norm_epsilon", 1e-6);
  const double for_queries = call.real("q_norm_epsilon", epsilon), for_keys = call.real("k_norm_epsilon", epsilon);
  if (call.has_input(kQueryGain) || call.has_input(kKeyGain)) {
    operands.q = norm(operands.q, call.input(kQueryGain, 1), {}, for_queries, false);
    operands.k = norm(operands.k, call.input(kKeyGain, 1), {}, for_keys, false);
  }
  const bool interleaved = call.flag("rotary_interleaved");
  if (!call.flag("do_rotary")) return;
  const Expr turns = call.has_input(kPositionIds)
                         ? stated_positions(call.input(kPositionIds, 2), places.positions.shape(), places.is_prompt)
                         : places.positions;
  const auto turn = [&](Expr x) {
    const Expr own = slice_axis(turns, 1, 0, x.dim(1));
    const Expr cosines = gather(call.input(kCosines, 2), own, 0);
    return rotate(call, x, cosines, gather(call.input(kSines, 2), own, 0), interleaved);
  };
  if (call.has_input(kKey) || call.has_input(kQueryGain) || !operands.q.is(ir::Op::Slice)) {
    for (Expr* x : {&operands.q, &operands.k}) *x = turn(*x);
    return;
  }
  // Packed queries and keys are neighbours, so one kernel can turn both.
  const Dim heads = operands.q.dim(2), groups = operands.k.dim(2);
  const Expr both = turn(slice_axis(operands.q->input(0), 2, 0, heads + groups));
  operands.q = slice_axis(both, 2, 0, heads);
  operands.k = slice_axis(both, 2, heads, groups);
}

struct Caches {
  Exprs present;   // keys and values
  Expr positions;  // of the keys that the queries meet; it broadcasts against the scores
};

/// Stores the new keys and values of `operands`, and puts there all those that the queries meet.
Caches update_caches(Call& call, AttentionOperands& operands, const Places& places, std::int64_t window) {
  ir::Graph& graph = call.graph();
  // A layer that reads another's cache brings no keys, and finds its queries' own among those of the past.
  const Dim queries = operands.q.dim(1), added = operands.k.dim(1);
  call.require(max(equal(added, queries), equal(added, 0)),
               "there are {} new keys for {} queries; expected as many, or none", {added, queries});
  const Expr is_shared = dim_scalar(graph, equal(added, 0), DataType::boolean);
  Expr kept = added == queries ? places.past : select(is_shared, places.ends, places.past);

  const bool slides = call.flag("sliding_window_cache");
  const Dim capacity = slides || call.has_input(kPastKey) ? call.input(kPastKey, 4).dim(2) : 0;
  const Dim seen = slides ? capacity + added : places.total;
  Caches caches{.positions = iota(graph, seen)};
  Expr remaining;
  if (slides) {
    if (window < 1) invalid("sliding_window_cache needs a local_window_size");
    if (call.has_input(kBias) || call.has_output(3))
      unsupported("a sliding cache with attention_bias or output_qk is not supported");
    for (const Dim& rows : {capacity, call.input(kPastValue, 4).dim(2)}) {
      call.require(less_equal(window, rows), "the cache holds {} tokens, but the window has {}", {rows, window});
    }
    const Expr first = first_resident(kept, capacity, window);
    remaining = first_resident(places.ends, capacity, window) - first + iota(graph, capacity);
    kept = kept - first;
    caches.positions = caches.positions + along_axis(first, 0, 4);
  }
  const auto update = [&](Expr& x, Input cache, Input scale, std::string_view attribute) {
    const CacheFormat format(call, x, cache, scale, attribute);
    const Expr all =
        write_after(call, call.optional_input(cache), format.store(x), kept, slides ? seen : max(seen, capacity));
    caches.present.push_back(swap_heads(slides ? rows_or_zeros(all, remaining) : all));
    x = format.load(slice_axis(all, 1, 0, seen));
  };
  update(operands.k, kPastKey, kKeyScale, "k_quant_type");
  update(operands.v, kPastValue, kValueScale, "v_quant_type");
  return caches;
}

Expr allowed_keys(Call& call, const Places& places, Expr key, std::int64_t window) {
  const Expr behind = unsqueeze(unsqueeze(places.positions, 1), 3) - key;
  const Expr ends = along_axis(places.ends, 0, 4);
  Expr allowed = key < ends;
  if (call.flag("causal", true)) allowed = map(Scalar::bit_and, allowed, behind >= 0);
  if (window <= 0) return allowed;
  // A padded query sees what the last real one does, so that its row is never empty.
  return map(Scalar::bit_and, allowed, map(Scalar::min, behind, ends - 1 - key) < dim_scalar(call.graph(), window));
}

Exprs group_query_attention(Call& call) {
  const std::int64_t window = call.integer("local_window_size", -1), stage = call.integer("qk_output", 0);
  if (stage < 0 || stage > 2) invalid("qk_output is {}; expected 0, 1 or 2", stage);
  AttentionOperands operands = read_tokens(call);
  const Places places = read_places(call, operands.q);
  normalise_and_rotate(call, operands, places);
  const Caches caches = update_caches(call, operands, places, window);

  const Dim keys = operands.k.dim(1);
  const Expr allowed = allowed_keys(call, places, caches.positions, window);
  operands.mask = add_masks(additive_mask(allowed, -HUGE_VAL), call.optional_input(kBias));
  operands.scale = scale_or_default(call, call.real("scale", 0), operands.q);
  operands.softcap = call.real("softcap", 0);
  if (call.integer("smooth_softmax", 0) == 1 || call.has_input(kSink)) {
    add_sink(operands, call.has_input(kSink) ? call.input(kSink, 1) : reshape(scalar_like(operands.q, 0), {1}));
  }
  Expr scores;
  if (stage > 0 && call.has_output(3)) {
    scores = slice_axis(attention_scores(call, operands)[stage + 1], 3, 0, keys);
    scores = cast(select(allowed, scores, scalar_like(scores, 0)), operands.q.element());
  }
  return {merge_heads(attend(call, operands)), caches.present[0], caches.present[1], scores};
}

const Family family("ONNX Runtime's attention", [](Registry& registry) {
  registry.add("com.microsoft.GroupQueryAttention", 1, with_inputs<kInputCount, group_query_attention>).note =
      "no attention_bias or output_qk with a sliding cache";
});

}  // namespace
}  // namespace propfan::onnx
