// The norms, embeddings and activations that ONNX Runtime's optimisers and quantiser write into models.
#include "onnx/ops/codes.h"
#include "onnx/ops/microsoft.h"

namespace propfan::onnx {
namespace {

template <bool centre>
Exprs skip_norm(Call& call) {
  const Expr sum = plus_optional(plus_optional(call.input(0), call.optional_input(centre ? 4 : 3)), call.input(1));
  const Expr shift = centre ? call.optional_input(3) : Expr{};
  const double epsilon = call.real("epsilon", 1e-12F);
  const Moments rows = moments(widen(sum), {sum.rank() - 1}, centre);
  const Expr mean = centre ? rows.mean : broadcast_to(scalar_like(rows.mean, 0), rows.mean.shape());
  return {norm(sum, call.input(2), shift, epsilon, centre), cast(mean, DataType::float32),
          cast(map(Scalar::rsqrt, rows.variance + epsilon), DataType::float32), sum};
}

Exprs simplified_norm(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", -1, x.rank());
  const double epsilon = call.real("epsilon", 1e-5F);
  call.ignore("stash_type");
  const Expr result =
      lower_as(call, "RMSNormalization", {x, call.input(1)}, take_attributes(call, {"axis", "epsilon"}), 23);
  if (!call.has_output(1)) return {result};
  return {result, map(Scalar::rsqrt, reduce(widen(x) * widen(x), axis_range(axis, x.rank()), "mean") + epsilon)};
}

/// Takes a skip and a bias in inputs 3 and 4 if `has_skip`.
template <bool has_skip>
Exprs group_norm(Call& call) {
  const bool is_last = call.flag("channels_last", true);
  Expr sum = is_last ? channels_first(call.input(0, 4)) : call.input(0, 4);
  if (has_skip) {
    const Expr skip = call.input(3).rank() == 2 ? unsqueeze(unsqueeze(call.input(3), 2), 3)
                      : is_last                 ? channels_first(call.input(3, 4))
                                                : call.input(3, 4);
    sum = plus_optional(plus_optional(sum, skip), call.has_input(4) ? along_axis(call.input(4, 1), 1, 4) : Expr{});
  }
  const Expr y = lower_as(call, "GroupNormalization",
                          {sum, cast(call.input(1), sum.element()), cast(call.input(2), sum.element())},
                          {{"num_groups", positive_integer(call, "groups")}, {"epsilon", call.real("epsilon", 1e-5)}});
  const auto arranged = [&](Expr x) { return is_last ? channels_last(x) : x; };
  return {arranged(call.flag("activation") ? map(Scalar::silu, y) : y), has_skip ? arranged(sum) : Expr{}};
}

/// `real` gives the numbers for which entries of one of the inputs 2 to 6 stand.
template <class Real>
Exprs embed_and_normalise(Call& call, Expr positions, const Real& real) {
  ir::Graph& graph = call.graph();
  const Expr tokens = call.input(0, 2);
  const auto rows = [&](std::size_t table, Expr indices) {
    return real(table, gather(call.input(table, 2), indices, 0));
  };
  Expr sum = plus_optional(rows(2, tokens), rows(3, positions ? positions : iota(graph, tokens.dim(1))));
  if (call.has_input(1)) sum = plus_optional(sum, rows(4, call.input(1, 2)));
  const Expr counted = call.has_input(7) ? cast(map(Scalar::equal, call.input(7, 2), 1), DataType::int32)
                                         : broadcast_to(dim_scalar(graph, 0, DataType::int32), {tokens.dim(0), 1});
  const Expr shift = call.has_input(6) ? real(6, call.input(6)) : Expr{};
  return {norm(sum, real(5, call.input(5)), shift, call.real("epsilon", 1e-12F)), reduce(counted, {1}, "add", false),
          sum};
}

Exprs embed_norm(Call& call) {
  call.ignore("mask_index_type");
  return embed_and_normalise(call, call.has_input(8) ? call.input(8, 2) : Expr{},
                             [](std::size_t, Expr x) { return x; });
}

Exprs quantised_embed_norm(Call& call) {
  // The five tensors are in inputs 2 to 6, their scales in 8 to 12, and their zero points in 13 to 17.
  const Exprs results = embed_and_normalise(call, {}, [&](std::size_t index, Expr codes) {
    return Quantised{codes, call.scalar_input(index + 6), call.scalar_input(index + 11)}.decoded();
  });
  return {results[0], results[1]};
}

Expr bias_add(Call& call) { return plus_optional(plus_optional(call.input(0), call.input(1)), call.input(2)); }

Expr gelu(Call& call) { return map(Scalar::gelu, plus_optional(call.input(0), call.optional_input(1))); }

Expr fast_gelu(Call& call) { return map(Scalar::gelu_tanh, plus_optional(call.input(0), call.optional_input(1))); }

Expr quick_gelu(Call& call) { return call.input(0) * map(Scalar::sigmoid, call.input(0) * call.real("alpha", 1.702F)); }

Expr bias_split_gelu(Call& call) {
  const Expr x = plus_optional(call.input(0), call.input(1));
  const Dim half = divide_evenly(call, x.dim(-1), 2, "the hidden size");
  return slice_axis(x, -1, 0, half) * map(Scalar::gelu, slice_axis(x, -1, half, half));
}

const Family family("ONNX Runtime's fused layers", [](Registry& registry) {
  registry.add("SimplifiedLayerNormalization", 1, with_inputs<2, simplified_norm>);
  registry.add("com.microsoft.BiasAdd", 1, with_inputs<3, bias_add>);
  registry.add("com.microsoft.BiasGelu", 1, with_inputs<2, gelu>);
  registry.add("com.microsoft.BiasSplitGelu", 1, with_inputs<2, bias_split_gelu>);
  registry.add("com.microsoft.EmbedLayerNormalization", 1, with_inputs<9, embed_norm>);
  registry.add("com.microsoft.FastGelu", 1, with_inputs<2, fast_gelu>);
  registry.add("com.microsoft.Gelu", 1, with_inputs<1, gelu>);
  registry.add("com.microsoft.GroupNorm", 1, with_inputs<3, group_norm<false>>);
  registry.add("com.microsoft.QEmbedLayerNormalization", 1, with_inputs<18, quantised_embed_norm>);
  registry.add("com.microsoft.QuickGelu", 1, with_inputs<1, quick_gelu>);
  registry.add("com.microsoft.SkipGroupNorm", 1, with_inputs<5, group_norm<true>>);
  registry.add("com.microsoft.SkipLayerNormalization", 1, with_inputs<5, skip_norm<true>>);
  registry.add("com.microsoft.SkipSimplifiedLayerNormalization", 1, with_inputs<4, skip_norm<false>>);
});

}  // namespace
}  // namespace propfan::onnx
