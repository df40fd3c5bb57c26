// ONNX Runtime's mixtures of experts. Each expert is an If around plain products with constant weights, which takes
// only the tokens that chose it. So the work follows the tokens, and a device packs the weights as any others.
#include <array>
#include <limits>

#include "eval/evaluate.h"
#include "onnx/ops/codes.h"
#include "onnx/ops/microsoft.h"
#include "onnx/ops/pack_rows.h"
#include "onnx/subgraphs.h"

namespace propfan::onnx {
namespace {

/// One of the two or three products. Each tensor has the experts on its first axis, and is null if it is left out.
struct Projection {
  std::int64_t depth = 0;
  std::int64_t width = 0;
  std::int64_t bits = 0;  // 0 for floats
  Expr weights;           // [expert, width, depth], or bytes of codes on the last axis
  Expr bias;
  Expr scales;  // these two are [expert, width, block]
  Expr zero_points;
};

/// Where the node has the parts of a Projection.
struct Places {
  std::size_t weights = 0;
  std::size_t bias = 0;
  std::size_t scales = 0;
  std::size_t zero_points = 0;
};

struct Activation {
  std::string name;
  bool is_interleaved = false;  // gates and values alternate, if one product makes both
  double alpha = 1;
  double beta = 0;
  double limit = 0;
  bool limits_result = false;

  [[nodiscard]] bool is_gated() const { return name.ends_with("glu"); }
};

struct Experts {
  Projection first;
  Projection last;
  Projection beside;  // makes the values that the first one gates; may have no weights
  Activation activation;
};

Expr constant_input(const Call& call, std::size_t index) {
  return call.has_input(index) ? constant(call.graph(), call.static_tensor(index)) : Expr{};
}

void read_scales(Call& call, const Places& places, const Dim& count, Projection& projection) {
  if (!call.has_input(places.scales)) invalid("quantised weights need scales");
  const Expr scales = constant_input(call, places.scales);
  const std::int64_t block = call.integer("block_size", 0);
  const Dim blocks = scales.rank() == 3 ? scales.dim(2) : 1;
  if (blocks.constant() < 1 || projection.depth % blocks.constant() != 0 ||
      (blocks != 1 && block > 0 && blocks * block != projection.depth)) {
    invalid("{} scales do not fit a row of {} weights", blocks.constant(), projection.depth);
  }
  const Dims shape{count, projection.width, blocks};
  projection.scales = with_shape(call, scales.rank() == 2 ? unsqueeze(scales, 2) : scales, shape, "the scales");
  if (const Expr packed = constant_input(call, places.zero_points)) {
    const Expr codes = unpack(packed, projection.bits);
    const Expr used =
        codes.rank() == 2 ? unsqueeze(slice_axis(codes, 1, 0, projection.width), 2) : slice_axis(codes, -1, 0, blocks);
    projection.zero_points = cast(with_shape(call, used, shape, "the zero points"), scales.element());
  }
}

/// Older files give the same elements another shape, so only their number is read.
Projection read_projection(Call& call, const Places& places, const Dim& count, std::int64_t depth, std::int64_t bits) {
  if (!call.has_input(places.weights)) return {};
  const Expr given = constant_input(call, places.weights);
  const Dim row = bits == 0 ? depth : divide_evenly(call, Dim(depth) * bits, 8, "the bits of a row");
  const Dim width = divide_evenly(call, product(given.shape()), count * row, "the number of weights");
  Projection projection{
      .depth = depth, .width = width.constant(), .bits = bits, .weights = reshape(given, {count, width, row})};
  if (projection.width == 0) invalid("an expert has no weights");
  if (const Expr bias = constant_input(call, places.bias)) {
    projection.bias = with_shape(call, bias, {count, width}, "a bias");
  }
  if (bits != 0) read_scales(call, places, count, projection);
  return projection;
}

Expr project(Expr x, const Projection& projection, std::int64_t expert) {
  const auto own = [&](Expr all) {
    if (!all) return all;
    const std::optional<Tensor> part = eval::constant_value(take(all, 0, expert));
    if (!part) unsupported("an expert's weights are too large");
    return constant(x.graph(), *part);
  };
  Expr weights = own(projection.weights);
  if (projection.bits != 0) {
    const auto rows = pack_rows({.rows = {projection.width},
                                 .columns = projection.depth,
                                 .bits = projection.bits,
                                 .block = projection.depth / projection.scales.dim(2).constant(),
                                 .is_packed = true,
                                 .codes = weights,
                                 .scales = own(projection.scales),
                                 .zero_points = own(projection.zero_points)});
    if (!rows) invalid("expected weights of uint8, and scales of float32, float16 or bfloat16");
    weights = rows->dequantised(rows->bytes, x.element());
  }
  return plus_optional(matmul(x, transpose(weights, {1, 0})), own(projection.bias));
}

Activation read_activation(Call& call) {
  return {.name = call.choice("activation_type", {"relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu"}),
          .is_interleaved = call.integer("swiglu_fusion", 0) != 2,
          .alpha = call.real("activation_alpha", 1),
          .beta = call.real("activation_beta", 0),
          .limit = call.real("swiglu_limit", std::numeric_limits<double>::infinity()),
          .limits_result = call.flag("swiglu_limit_after_activation")};
}

Expr swiglu(const Activation& how, Expr gates, Expr values) {
  const bool has_limit = how.limit < std::numeric_limits<float>::max();
  const auto limited = [&](Expr x, bool now) { return has_limit && now ? map(Scalar::min, x, how.limit) : x; };
  const Expr x = limited(gates, !how.limits_result);
  const Expr opened = how.alpha == 1 ? map(Scalar::silu, x) : x * map(Scalar::sigmoid, x * how.alpha);
  return limited(opened, how.limits_result) * ((has_limit ? clamp(values, -how.limit, how.limit) : values) + how.beta);
}

/// `values` may be null.
Expr activate(const Activation& how, Expr x, Expr values) {
  if (how.is_gated() && !values) {
    const Dim half = floor_div(x.dim(1), 2);
    const std::int64_t step = how.is_interleaved ? 2 : 1;
    values = slice_axis(x, 1, how.is_interleaved ? Dim(1) : half, half, step);
    x = slice_axis(x, 1, 0, half, step);
  }
  if (how.name == "swiglu") return swiglu(how, x, values);
  if (how.name.starts_with("relu")) x = map(Scalar::relu, x);
  if (how.name == "relu2") x = x * x;
  if (how.name.starts_with("ge")) x = map(Scalar::gelu_tanh, x);
  if (how.name == "silu") x = map(Scalar::silu, x);
  return values ? x * values : x;
}

/// The places and bits are those of the inputs fc1, fc2 and fc3.
Experts read_experts(Call& call, const std::array<Places, 3>& places, const std::array<std::int64_t, 3>& bits) {
  if (call.flag("use_sparse_mixer")) unsupported("use_sparse_mixer is not supported");
  const std::int64_t count = call.static_size(places[0].weights, 0), hidden = call.static_size(0, -1);
  if (count == 0 || hidden == 0) invalid("there are {} experts and {} features", count, hidden);
  Experts experts{.first = read_projection(call, places[0], count, hidden, bits[0]),
                  .beside = read_projection(call, places[2], count, hidden, bits[2]),
                  .activation = read_activation(call)};
  const bool makes_both = experts.activation.is_gated() && !experts.beside.weights;
  const Dim inner = divide_evenly(call, experts.first.width, makes_both ? 2 : 1, "the width of fc1");
  experts.last = read_projection(call, places[1], count, inner.constant(), bits[1]);
  if (experts.last.width != hidden) invalid("fc2 gives {} features; expected {}", experts.last.width, hidden);
  if (experts.beside.weights && experts.beside.width != experts.first.width) invalid("fc1 and fc3 differ in width");
  return experts;
}

/// `weights` [token, expert] may be null, and are then the softmax of the router's scores.
Expr mix(Call& call, const Experts& experts, Expr weights, bool normalise) {
  const Expr given = call.input(0);
  const Expr tokens = flatten_at(given, given.rank() - 1);
  const Dim count = experts.first.weights.dim(0);
  const Expr scores = widen(with_shape(call, call.input(1), {tokens.dim(0), count}, "router_probs"));
  const std::int64_t wanted = positive_integer(call, "k", 1);
  if (wanted > count.constant()) invalid("k is {}, but there are {} experts", wanted, count.constant());
  const Expr chosen = sort(scores, wanted, true).second;
  const Expr all = weights ? widen(with_shape(call, weights, scores.shape(), "router_weights")) : softmax(scores, 1);
  Expr shares = gather(reshape(all, {product(all.shape())}), element_positions(all.shape(), chosen, 1), 0);
  if (normalise) {
    const Expr total = reduce(shares, {1}, "add");
    shares = select(total > 0, shares / total, scalar_like(shares, 0));
  }

  const Dim choices = tokens.dim(0) * wanted;
  Expr sums = broadcast_to(scalar_like(shares, 0), tokens.shape());
  for (std::int64_t expert = 0; expert < count.constant(); ++expert) {
    const auto add_expert = [&](ir::Graph& graph, const Exprs& captures) -> Exprs {
      const Expr places = true_positions(captures[1]);
      const Expr rows = places / dim_scalar(graph, wanted);
      const Expr x = gather(captures[2], rows, 0);
      const Expr values = experts.beside.weights ? project(x, experts.beside, expert) : Expr{};
      const Expr y =
          project(activate(experts.activation, project(x, experts.first, expert), values), experts.last, expert);
      return {scatter(captures[0], rows, widen(y) * gather(captures[3], places, 0), "add")};
    };
    const Expr mask = map(Scalar::equal, reshape(chosen, {choices}), dim_scalar(call.graph(), expert));
    const Expr is_used = reduce(cast(mask, DataType::int32), {0}, "add", false) > 0;
    sums = build_if(is_used, {sums, mask, tokens, reshape(shares, {choices, 1})}, add_expert,
                    [](ir::Graph&, const Exprs& captures) { return Exprs{captures[0]}; })[0];
    sums = with_shape(call, sums, tokens.shape(), "the sum of the experts");
  }
  return reshape(cast(sums, given.element()), given.shape());
}

Expr moe(Call& call) {
  const std::array<Places, 3> places{{{.weights = 2, .bias = 3}, {.weights = 4, .bias = 5}, {.weights = 6, .bias = 7}}};
  return mix(call, read_experts(call, places, {}), {}, call.flag("normalize_routing_weights"));
}

Expr quantised_moe(Call& call) {
  if (const std::string type = call.text("quant_type", "int"); type != "int") {
    unsupported("the quant_type '{}' is not supported", type);
  }
  // By default the layout is that of the device for which the file was written, and only the CPU's is plain.
  const std::int64_t prepacked = call.integer("weights_prepacked", -1);
  if (prepacked > 0 || (prepacked < 0 && is_half(call.input(0).element()))) {
    unsupported("weights that may be packed for a GPU are not supported; if they are not, set weights_prepacked to 0");
  }
  call.ignore("accuracy_level");
  std::array<Places, 3> places;
  std::array<std::int64_t, 3> bits{};
  for (std::size_t i = 0; i < 3; ++i) {
    places[i] = {.weights = 2 + (3 * i), .bias = 4 + (3 * i), .scales = 3 + (3 * i), .zero_points = 11 + i};
    bits[i] = call.integer(text("fc{}_expert_weight_bits", i + 1), call.integer("expert_weight_bits", 4));
    if (bits[i] != 2 && bits[i] != 4 && bits[i] != 8)
      unsupported("the weights have {} bits; Propfan takes 2, 4 or 8", bits[i]);
  }
  return mix(call, read_experts(call, places, bits), call.optional_input(14), call.flag("normalize_routing_weights"));
}

const Family family("ONNX Runtime's mixtures of experts", [](Registry& registry) {
  registry.add("com.microsoft.MoE", 1, with_inputs<8, moe>).note = "no sparse mixer";
  registry.add("com.microsoft.QMoE", 1, with_inputs<15, quantised_moe>).note =
      "integers of 2, 4 or 8 bits, not packed for a GPU; no sparse mixer";
});

}  // namespace
}  // namespace propfan::onnx
