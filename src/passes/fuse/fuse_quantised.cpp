// Makes one 8-bit node of a product of dequantised values and the arithmetic that follows it.
#include "passes/fuse/fuse_quantised.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "core/types.h"
#include "ir/body.h"
#include "passes/fuse/epilogue_finder.h"
#include "passes/match.h"
#include "passes/precision/precision.h"
#include "passes/quantise/asymmetric_products.h"
#include "passes/quantise/float_integer_products.h"
#include "passes/quantise/quantised.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Its `end` is output(activation(inner(the product of the codes * scale + bias) + residual)), where `inner` quantises
/// and dequantises.
struct Chain {
  Decoded operand;
  Expr weights;
  std::vector<double> scale;
  std::vector<double> bias;
  std::optional<std::pair<Encoding, Encoding>> inner = {};
  std::optional<Encoding> output = {};
  Epilogue epilogue = {};
};

Expr shifted(Expr codes, double amount, DataType type) { return cast(cast(codes, DataType::float32) + amount, type); }

/// For uint8 codes of the new graph: the int8 ones that were shifted to give them the model's type, else null.
Expr before_shift(Expr codes) {
  const Expr wide = codes.is(Scalar::cast) ? operand_beside(codes->input(0), Scalar::add, 128) : Expr{};
  return wide.is(Scalar::cast) && wide->input(0).element() == DataType::int8 ? wide->input(0) : Expr{};
}

Expr to_signed(Expr codes) {
  if (codes.element() != DataType::uint8) return codes;
  if (codes.is(Op::Reshape) || codes.is(Op::Transpose) || codes.is(Op::Slice)) {
    return rebuild(*codes.node, {to_signed(codes->input(0))});
  }
  const Expr stored = before_shift(codes);
  return stored ? stored : shifted(codes, -128, DataType::int8);
}

Expr from_signed(Expr codes, DataType type) { return type == DataType::uint8 ? shifted(codes, 128, type) : codes; }

/// Whether the Maps that lead from `source` to `codes`, each by its first operand, compute in float32.
bool is_all_float32(Expr codes, Expr source) {
  for (Expr x = codes->input(0); x.element() == DataType::float32; x = x->input(0)) {
    if (x == source) return true;
    if (!x.is(Op::Map)) break;
  }
  return false;
}

/// Takes in `next`, which reads `value`, if it scales or shifts each channel by a constant.
bool take_constant(Chain& chain, const Epilogue& epilogue, Expr value, Expr next) {
  if (chain.inner || next->inputs.size() != 2 || (!is_commutative(next->scalar) && next->input(0) != value)) {
    return false;
  }
  const bool multiplies = next.is(Scalar::mul) || next.is(Scalar::div);
  if (multiplies ? static_cast<bool>(epilogue.terms.residual) : !next.is(Scalar::add) && !next.is(Scalar::sub))
    return false;
  const Expr other = other_operand(*next.node, value);
  const Tensor* vector =
      tensor_of(uniform_value(other) ? unbroadcast(other) : repeated_vector(other, std::ssize(chain.scale)));
  if (!vector) return false;
  std::vector<double> numbers = to_doubles(*vector);
  numbers.resize(chain.scale.size(), numbers.at(0));
  for (double& number : numbers) number = next.is(Scalar::div) ? 1 / number : next.is(Scalar::sub) ? -number : number;
  if (!std::ranges::all_of(numbers, [](double number) { return std::isfinite(number); })) return false;
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    chain.scale[i] *= multiplies ? numbers[i] : 1;
    chain.bias[i] = multiplies ? chain.bias[i] * numbers[i] : chain.bias[i] + numbers[i];
  }
  return true;
}

/// The codes behind a residual, if they are of the kind that the product takes.
std::optional<Decoded> residual_codes(const Chain& chain, Expr term) {
  const std::optional<Decoded> decoded = match_decoded(term);
  return decoded && signed_code_type(decoded->encoding.type) == chain.weights.element() ? decoded : std::nullopt;
}

Expr as_residual(const Chain& chain, Expr term) {
  if (residual_codes(chain, term)) return term;
  if (term.element() != DataType::float16 && is_float_cast(term)) term = term->input(0);
  return term.element() == DataType::float16 && !term.is(Op::Broadcast) ? term : Expr{};
}

/// Takes in the quantisation of `value`, if nothing else reads it, and returns its codes.
Expr take_output(Chain& chain, Epilogue& epilogue, Expr value, const Uses& uses) {
  Expr codes = only_reader(uses, value);
  while (codes.is(Op::Map) && !is_code_type(codes.element())) codes = only_reader(uses, codes);
  const std::optional<Encoded> encoded = match_encoded(codes);
  if (!encoded || encoded->source != without_float_casts(value)) return {};
  if (signed_code_type(codes.element()) != chain.weights.element()) return {};
  // Saturation at the lowest code is itself a ReLU.
  std::optional<Scalar>& activation = epilogue.terms.activation;
  if (encoded->encoding.signed_zero() == -128 && activation == Scalar::relu) activation.reset();
  chain.output = encoded->encoding;
  return codes;
}

/// Constant factors and terms go into the scale and the bias. With `bias_only` nothing else is taken.
Chain extend(const EpilogueFinder& finder, Chain chain, bool bias_only) {
  EpilogueRules rules{.take_by_column = std::bind_front(take_constant, std::ref(chain)),
                      .takes_activation = !bias_only,
                      .passes_casts = true};
  if (!bias_only) {
    rules.as_residual = [&](const Epilogue& /*epilogue*/, Expr term) { return as_residual(chain, term); };
    rules.take_encoding = std::bind_front(take_output, std::ref(chain));
  }
  chain.epilogue = finder.extend(chain.epilogue, rules);
  return chain;
}

/// Quantisers round the result of every node. This goes on past such a rounding, if a residual or an activation
/// follows.
std::optional<Chain> extend_past_codes(const EpilogueFinder& finder, Chain chain) {
  const ProductTerms& terms = chain.epilogue.terms;
  if (!chain.output || !is_integer(chain.output->type) || terms.residual || terms.activation) return std::nullopt;
  for (Expr next; (next = only_reader(finder.uses(), chain.epilogue.end)).is(Op::Map); chain.epilogue.end = next) {
    const std::optional<Decoded> decoded = match_decoded(next);
    if (!decoded) break;
    chain.inner = {*chain.output, decoded->encoding};
  }
  if (!chain.inner) return std::nullopt;
  chain.output.reset();
  const Expr real = chain.epilogue.end;
  Chain longer = extend(finder, std::move(chain), false);
  return longer.epilogue.end != real ? std::optional(std::move(longer)) : std::nullopt;
}

/// Ties round to even, so only such a zero point may be added before the rounding.
bool is_even(double zero) { return std::fmod(zero, 2) == 0; }

/// factors * x + terms, for each channel.
struct Affine {
  std::vector<double> factors;
  std::vector<double> terms;

  void add(double number) {
    for (double& term : terms) term += number;
  }
  void divide(double number) {
    for (double& factor : factors) factor /= number;
    for (double& term : terms) term /= number;
  }
};

/// The sum of each output channel's codes.
std::vector<double> channel_sums(const Node& product, const Tensor& weights, std::int64_t channels) {
  std::vector<double> sums(channels);
  const std::int64_t run = product.op == Op::MatMul ? 1 : weights.size() / channels;
  const std::int8_t* const end = weights.data<std::int8_t>() + weights.size();
  for (const std::int8_t* code = weights.data<std::int8_t>(); code != end;) {
    for (double& sum : sums) {
      sum += static_cast<double>(std::accumulate(code, code + run, std::int64_t{0}));
      code += run;
    }
  }
  return sums;
}

class Fuser {
 public:
  Fuser(const Graph& graph, const NodePredicate& accepts) : accepts_(accepts) {
    EpilogueFinder finder(graph);
    for (const Node* node : std::views::reverse(graph.nodes())) {
      std::optional<QuantisedProduct> found = match_quantised_product(*node);
      if (!found) continue;
      for (double& scale : found->scales) scale *= found->operand.encoding.scale;
      const Chain bare{.operand = found->operand,
                       .weights = found->weights->input(0),
                       .scale = found->scales,
                       .bias = std::vector<double>(found->scales.size()),
                       .epilogue = {.product = node, .end = node->result()}};
      std::vector chains = {extend(finder, bare, true), extend(finder, bare, false)};
      if (std::optional<Chain> longest = extend_past_codes(finder, chains.back()))
        chains.push_back(*std::move(longest));
      finder.claim(chains.back().epilogue);
      for (const Chain& chain : chains) by_end_[chain.epilogue.end.node] = chain;
    }
  }

  [[nodiscard]] bool has_work() const { return !by_end_.empty(); }

  Expr convert(Rewriter& rewriter, const Node& node) const {
    if (const auto found = by_end_.find(&node); found != by_end_.end()) return build(rewriter, found->second);
    if (node.result().is(Scalar::cast) && node.type().element == DataType::float32 &&
        node.input(0).element() == DataType::uint8) {
      const Expr stored = before_shift(rewriter[node.input(0)]);
      return stored ? cast(stored, DataType::float32) + 128 : Expr{};
    }
    // Quantising what was just dequantised gives the codes back.
    const std::optional<Encoded> encoded = node.op == Op::Map ? match_encoded(node.result()) : std::nullopt;
    const std::optional<Decoded> decoded = encoded ? match_decoded(encoded->source) : std::nullopt;
    if (decoded && decoded->encoding == encoded->encoding) {
      return from_signed(signed_codes(rewriter, *decoded), encoded->encoding.type);
    }
    // Products read signed codes, so those are what is stored.
    if (!encoded || encoded->encoding.type != DataType::uint8 || !is_all_float32(node.result(), encoded->source))
      return {};
    const Expr source = rewriter[encoded->source];
    const Encoding& encoding = encoded->encoding;
    return from_signed(encode(source, scalar_like(source, encoding.scale), DataType::int8, encoding.signed_zero()),
                       encoding.type);
  }

 private:
  [[nodiscard]] Expr signed_codes(const Rewriter& rewriter, const Decoded& decoded) const {
    Expr codes = to_signed(rewriter[decoded.codes]);
    for (auto move = decoded.moves.rbegin(); move != decoded.moves.rend(); ++move) {
      const Expr moved = rebuild(*move->node, {codes});
      const bool needs_floats = move->is(Op::Window) && !accepts_(*moved.node);
      codes = needs_floats ? cast(rebuild(*move->node, {cast(codes, DataType::float32)}), codes.element()) : moved;
    }
    return codes;
  }

  /// Padding stands for a real 0, which is the zero point's code.
  static Expr pad_with_zero_point(Expr codes, double zero, Attributes& attributes) {
    std::array<Dims, 2> amounts = {attributes.dims("before"), attributes.dims("after")};
    attributes.set_dims("before", Dims(amounts[0].size())).set_dims("after", Dims(amounts[1].size()));
    for (Dims& sizes : amounts) {
      sizes.insert(sizes.begin(), 0);
      sizes.emplace_back(0);
    }
    return pad(codes, amounts[0], amounts[1], scalar_like(codes, zero));
  }

  Expr build(Rewriter& rewriter, const Chain& chain) const {
    Graph& graph = rewriter.graph();
    const auto& [product, found, end] = chain.epilogue;
    const Node& node = *product;
    const std::int64_t channels = std::ssize(chain.scale);
    Attributes attributes = node.attributes;
    Affine sums{chain.scale, chain.bias};

    Expr operand = signed_codes(rewriter, chain.operand);
    if (const double zero = chain.operand.encoding.signed_zero(); zero != 0) {
      const std::vector<double> totals = channel_sums(node, *tensor_of(chain.weights), channels);
      for (std::int64_t i = 0; i < channels; ++i) sums.terms[i] -= zero * totals[i] * chain.scale[i];
      // A hint for speed: most codes of such an operand are low.
      if (zero == -128) attributes.set_int("starts_at_zero", 1);
      if (node.op == Op::Conv) operand = pad_with_zero_point(operand, zero, attributes);
    }
    Affine code{{0}, {0}};
    if (chain.inner) {
      const auto& [encoding, decoding] = *chain.inner;
      // With an odd zero point the kernel finds -1 - code, which has the same range and an even one.
      const double flipped = is_even(encoding.signed_zero()) ? 0 : 1;
      const double sign = 1 - 2 * flipped;
      sums.divide(sign * encoding.scale);
      sums.add(sign * encoding.signed_zero() - flipped);
      code = {{sign * decoding.scale}, {-(decoding.signed_zero() + flipped) * decoding.scale}};
    }
    Affine& last = chain.inner ? code : sums;
    Expr residual = rewriter[found.residual];
    double residual_scale = 1;
    if (const std::optional<Decoded> decoded = residual ? residual_codes(chain, found.residual) : std::nullopt) {
      residual = signed_codes(rewriter, *decoded);
      residual_scale = decoded->encoding.scale;
      last.add(-decoded->encoding.signed_zero() * residual_scale);
    }
    if (residual) residual = reshape(residual, node.type().shape);

    // Where the activation lets a factor through, the kernel is spared the division by the result's scale.
    double output_scale = chain.output ? chain.output->scale : 1;
    double output_zero = chain.output ? chain.output->signed_zero() : 0;
    if (!found.activation || found.activation == Scalar::relu) {
      last.divide(output_scale);
      residual_scale /= std::exchange(output_scale, 1);
    }
    if (!found.activation && is_even(output_zero)) last.add(std::exchange(output_zero, 0));
    const auto vector = [&](const std::vector<double>& numbers) {
      return constant(graph, make_tensor(DataType::float32, {channels}, numbers));
    };
    const ProductTerms terms{.scale = vector(sums.factors),
                             .bias = vector(sums.terms),
                             .code_scale = static_cast<float>(code.factors[0]),
                             .code_shift = static_cast<float>(code.terms[0]),
                             .residual = residual,
                             .residual_scale = static_cast<float>(residual_scale),
                             .activation = found.activation,
                             .result_factor = static_cast<float>(1 / output_scale),
                             .result_zero = static_cast<float>(output_zero),
                             .type = signed_code_type(end.element())};
    const std::vector<std::string> own_sources = graph.current_sources;
    absorb_sources(rewriter, chain.epilogue);
    const Expr fused = make_product(node.op, operand, rewriter[chain.weights], attributes, terms);
    graph.current_sources = own_sources;
    return accepts_(*fused.node) ? from_signed(reshape(fused, end.shape()), end.element()) : Expr{};
  }

  const NodePredicate& accepts_;
  std::unordered_map<const Node*, Chain> by_end_;
};

GraphPtr fuse_chains(const Graph& graph, const NodePredicate& accepts) {
  const Fuser fuser(graph, accepts);
  if (!fuser.has_work()) return rewrite(graph, {});
  const GraphPtr fused =
      rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) { return fuser.convert(rewriter, node); });
  return fold_constants(*fused);
}

}  // namespace

GraphPtr fuse_quantised(const Graph& graph, const NodePredicate& accepts, bool has_integer_products) {
  const auto is_refused = [&](const Node* node) { return !has_integer_products && is_integer_product(*node); };
  GraphPtr plain = lower_asymmetric_products(graph, has_integer_products);
  if (std::ranges::none_of(plain->nodes(), is_refused)) return fuse_chains(*plain, accepts);
  plain = rewrite_values(*plain, [&](Rewriter& rewriter, const Node& node) {
    return is_refused(&node) ? copy_body(*node.graphs[0], rewriter.inputs(node)) : Expr{};
  });
  plain = float_integer_products(*float_integer_convolutions(*fold_all_but_codes(*plain)));
  plain = merge_products(*fold_all_but_codes(*simplify(*sink_transposes(*plain))));
  return fuse_chains(*plain, accepts);
}

}  // namespace propfan::passes
