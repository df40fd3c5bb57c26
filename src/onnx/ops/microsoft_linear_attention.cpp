// The layers of hybrid language models, which carry a state of fixed size in place of a cache, as ONNX Runtime's model
// builder writes them.
#include "onnx/ops/heads.h"
#include "onnx/ops/microsoft.h"
#include "onnx/subgraphs.h"

namespace propfan::onnx {
namespace {

void require_default(Call& call, std::string_view name, std::int64_t usual) {
  if (call.integer(name, usual) != usual) unsupported("{} other than {} is not supported", name, usual);
}

Exprs causal_conv(Call& call) {
  for (const char* name :
       {"input_channel_offset", "input_channels", "state_length", "state_update_capacity", "state_window"}) {
    require_default(call, name, 0);
  }
  require_default(call, "ndim", 1);
  require_default(call, "state_channels_last", -1);
  if (call.has_output(2)) unsupported("the output state_update is not supported");
  const bool is_last = call.flag("channels_last"),
             has_silu = call.choice("activation", {"none", "silu", "swish"}) != "none";
  const std::int64_t dilation = positive_integer(call, "dilation", 1);

  // [batch, time, channel axes…]
  const Expr given = is_last ? call.input(0) : channels_last(call.input(0, 3));
  const Dims channel_axes = dims_between(given, 2, given.rank());
  const Dim &batch = given.dim(0), &steps = given.dim(1), channels = product(channel_axes);
  const Dim taps = call.static_size(1, -1), reach = (taps - 1) * dilation;
  const Dims state = joined({batch, reach}, channel_axes);
  const Expr past = !call.has_input(3) ? broadcast_to(scalar_like(given, 0), state)
                                       : with_shape(call, is_last ? call.input(3) : channels_last(call.input(3, 3)),
                                                    state, "past_state");
  const Expr all = ir::concat({past, given}, 1);
  const Expr weights = channels_last(with_shape(call, call.input(1), {channels, 1, taps}, "weight"));
  Expr y = conv(reshape(all, {batch, reach + steps, channels}), weights, {{1}, {dilation}, {0}, {0}},
                call.static_size(1, 0));
  y = plus_optional(y, call.optional_input(2));
  y = reshape(has_silu ? map(Scalar::silu, y) : y, given.shape());
  const Expr present = slice_axis(all, 1, steps, reach);
  return is_last ? Exprs{y, present} : Exprs{channels_first(y), channels_first(present)};
}

/// From [batch, time, heads, feature] to `count` heads, of which neighbours share one.
Expr repeat_heads(const Call& call, Expr x, const Dim& count) {
  const Dim copies = divide_evenly(call, count, x.dim(2), "the number of heads");
  const Expr repeated = broadcast_to(unsqueeze(x, 3), {x.dim(0), x.dim(1), x.dim(2), copies, x.dim(3)});
  return reshape(repeated, {x.dim(0), x.dim(1), count, x.dim(3)});
}

/// Each head's state is a matrix from keys to values, which each token decays and then adds to.
Exprs linear_attention(Call& call) {
  require_default(call, "state_window", 0);
  call.ignore("chunk_size");
  const std::string rule = call.choice("update_rule", {"gated_delta", "delta", "gated", "linear"});
  const std::int64_t heads = positive_integer(call, "q_num_heads"), groups = positive_integer(call, "kv_num_heads");
  const Expr given = split_heads(call, widen(call.input(0)), heads);
  const Dim &batch = given.dim(0), &steps = given.dim(1), &size = given.dim(3);
  const auto by_step = [&](std::size_t index, std::string_view name) {
    return with_shape(call, widen(call.input(index)), {batch, steps, call.input(index, 3).dim(2)}, name);
  };

  // The axes of all that a step reads are [batch, time, group, rows of a product, its columns].
  const Dim readers = heads > groups ? divide_evenly(call, heads, groups, "q_num_heads") : 1;
  const Expr scaled = given * scale_or_default(call, call.real("scale", 0), given);
  const Expr q = reshape(repeat_heads(call, scaled, readers * groups), {batch, steps, groups, readers, size});
  const Dim key_heads = divide_evenly(call, call.input(1, 3).dim(2), size, "the size of the keys");
  const Expr k = unsqueeze(repeat_heads(call, reshape(by_step(1, "key"), {batch, steps, key_heads, size}), groups), 4);
  const Expr v = unsqueeze(split_heads(call, by_step(2, "value"), groups), 3);
  Expr decay;
  if (rule.starts_with("gated")) decay = map(Scalar::exp, unsqueeze(split_heads(call, by_step(4, "decay"), groups), 4));
  const Expr rate = rule.ends_with("delta") ? unsqueeze(unsqueeze(by_step(5, "beta"), 3), 4) : Expr{};

  const Dims shape{batch, groups, size, v.dim(4)};
  const Expr first = call.has_input(3) ? with_shape(call, call.input(3), shape, "past_state")
                                       : broadcast_to(scalar_like(call.input(0), 0), shape);
  const auto body = [](Expr step, const Exprs& carried, const Exprs& operands) {
    Exprs now;
    for (const Expr operand : operands) now.push_back(operand ? gather(operand, step, 1) : operand);
    const Expr query = now[0], key = now[1], value = now[2], kept = now[3], share = now[4];
    Expr state = kept ? carried[0] * broadcast_to(kept, carried[0].shape()) : carried[0];
    const Expr news = share ? (value - reduce(key * state, {2}, "add")) * broadcast_to(share, value.shape()) : value;
    state = state + key * news;
    return LoopStep{.carried = {state}, .items = {matmul(query, state)}};
  };
  const Exprs results =
      build_loop(call.graph(), dim_scalar(call.graph(), steps), {}, {widen(first)}, {q, k, v, decay, rate}, body);
  const Expr y = reshape(move_axis(results[1], 0, 1), {batch, steps, readers * groups * v.dim(4)});
  return {cast(y, call.input(0).element()), cast(results[0], first.element())};
}

Exprs linear_attention_gate(Call& call) {
  const Expr a = call.input(0);
  const Expr decay = map(Scalar::softplus, plus_optional(widen(a), call.input(1, 1))) * call.input(2, 1);
  return {cast(decay, a.element()), call.has_input(3) ? map(Scalar::sigmoid, call.input(3)) : Expr{}};
}

Expr gated_rms_norm(Call& call) {
  const Expr x = call.input(0), scale = call.input(1, 1);
  const Scalar op =
      call.choice("activation", {"silu", "swish", "sigmoid"}) == "sigmoid" ? Scalar::sigmoid : Scalar::silu;
  const Dims rows = joined(dims_between(x, 0, x.rank() - 1),
                           {divide_evenly(call, x.dim(-1), scale.dim(0), "the last axis"), scale.dim(0)});
  const Expr normal = reshape(norm(reshape(widen(x), rows), scale, {}, call.real("epsilon", 1e-5), false), x.shape());
  return cast(normal * map(op, widen(with_shape(call, call.input(2), x.shape(), "gate"))), x.element());
}

Expr gated_add(Call& call) { return plus_optional(call.input(0), call.input(1) * call.input(2)); }

const Family family("ONNX Runtime's linear attention", [](Registry& registry) {
  registry.add("com.microsoft.CausalConvWithState", 1, with_inputs<4, causal_conv>).note =
      "one spatial axis, and only the last state";
  registry.add("com.microsoft.GatedAdd", 1, with_inputs<3, gated_add>).note = "no gate_weight";
  registry.add("com.microsoft.GatedRMSNorm", 1, with_inputs<3, gated_rms_norm>);
  registry.add("com.microsoft.LinearAttention", 1, with_inputs<6, linear_attention>).note =
      "only the last state; one step for each token";
  registry.add("com.microsoft.LinearAttentionGate", 1, with_inputs<4, linear_attention_gate>);
});

}  // namespace
}  // namespace propfan::onnx
