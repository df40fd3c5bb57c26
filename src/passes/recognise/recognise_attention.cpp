// Finds softmax(Q K) V with any scales and masks between the two products. Casts between float types are looked
// through, since an Attention node computes in float32 or wider.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "core/types.h"
#include "passes/match.h"
#include "passes/recognise/capped_attention.h"
#include "passes/recognise/causal_mask.h"
#include "passes/rewrites.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr std::size_t most_steps = 16;
/// Any score added to a float32 of this size is lost in rounding.
constexpr double absorbing = -1e30;

/// A node between the two products, and which of its operands leads back to the first.
struct Step {
  Expr value;
  int operand = 0;

  [[nodiscard]] Expr beside() const { return value->input(value.is(Scalar::select) ? 3 - operand : 1 - operand); }
};

struct Match {
  Expr scores;              // the first product
  std::vector<Step> steps;  // from the second product back to it
  bool clears_nan = false;
  bool with_caps = false;
  Expr sinks = {};  // the last column of the softmax, which no value is weighted with
};

/// Whether it is a plain MatMul with a right operand for each matrix of the left. A batch of one has lost its axes.
bool pairs_matrices(const Node& node) {
  if (node.op != Op::MatMul || node.inputs.size() != 2) return false;
  const Dims& shape = node.type().shape;
  return node.input(1).rank() == std::ssize(shape) ||
         (product(std::span(shape).first(shape.size() - 2)) == 1 && !node.input(1).is(Op::Constant));
}

bool has_matrices_of(Expr a, Expr b) {
  return std::min(a.rank(), b.rank()) >= 2 && a.dim(-1) == b.dim(-1) && a.dim(-2) == b.dim(-2);
}

bool keeps_matrices(Expr x) { return x.is(Op::Reshape) && has_matrices_of(x, x->input(0)); }

/// For a product with or a quotient by a positive number: the factor, and which operand is scaled.
std::optional<std::pair<double, int>> scaling(Expr x) {
  for (int side = 0; side < (x.is(Scalar::mul) ? 2 : x.is(Scalar::div) ? 1 : 0); ++side) {
    const double number = uniform_value(x->input(1 - side)).value_or(0);
    if (number > 1e-6 && number < 1e6) return std::pair{x.is(Scalar::div) ? 1 / number : number, side};
  }
  return std::nullopt;
}

/// For a product with constants that differ from head to head, or from query to query: which operand is scaled.
std::optional<int> scaled_by_rows(Expr x) {
  for (int side = 0; side < 2 && x.is(Scalar::mul); ++side) {
    const Expr factors = unbroadcast(x->input(1 - side));
    if (!factors.is(Op::Constant) || factors.dim(-1) != 1 || tensor_of(factors)->size() < 2) continue;
    const double largest = largest_finite(*tensor_of(factors));
    // Queries are multiplied by their factor over the largest, which must not take those in float16 to 0.
    const auto is_lost = [&](double factor) { return factor != 0 && std::abs(factor) < largest / 1024; };
    if (largest > 1e-6 && largest < 1e6 && std::ranges::none_of(to_doubles(*tensor_of(factors)), is_lost)) return side;
  }
  return std::nullopt;
}

/// For a maximum with a number that hides a key, which keeps the sum of two masks finite: that number.
std::optional<double> floor_of(Expr x) {
  const std::optional<double> number = x.is(Scalar::max) ? uniform_value(x->input(1)) : std::nullopt;
  return number && is_masking(*number, x.element()) && x.element() != DataType::float64 ? number : std::nullopt;
}

/// The operands of `x` that could be scores.
std::vector<int> ways_back(Expr x, bool with_caps) {
  if (is_float_cast(x) || x.is(Op::Reshape) || (with_caps && x.is(Scalar::tanh))) return {0};
  if (const auto scaled = scaling(x)) return {scaled->second};
  if (const std::optional<int> side = scaled_by_rows(x)) return {*side};
  if (x.is(Scalar::add)) return {0, 1};
  if (x.is(Scalar::sub) || floor_of(x)) return {0};
  for (int side = 1; side <= 2 && x.is(Scalar::select); ++side) {
    if (is_masking(uniform_value(x->input(3 - side)).value_or(0), x.element())) return {side};
  }
  return {};
}

bool find_scores(const Uses& uses, Expr x, Match& match) {
  if (!only_reader(uses, x) || match.steps.size() > most_steps) return false;
  if (x.is(Op::MatMul)) {
    match.scores = x;
    return pairs_matrices(*x.node);
  }
  for (const int operand : ways_back(x, match.with_caps)) {
    match.steps.push_back({x, operand});
    if (find_scores(uses, x->input(operand), match)) return true;
    match.steps.pop_back();
  }
  return false;
}

/// For the weights `x` of all but the last column of a Softmax of a Concat: that Softmax.
Expr softmax_with_sinks(const Uses& uses, Expr x) {
  if (!x.is(Op::Slice) || x->attributes.dims("starts") != Dims(x.rank()) ||
      x->attributes.ints("steps") != Ints(x.rank(), 1))
    return {};
  const Expr softmax = x->input(0);
  if (!softmax.is(Op::Softmax) || !only_reader(uses, softmax)) return {};
  const Expr joined = softmax->input(0);
  const bool has_sinks = joined.is(Op::Concat) && joined->inputs.size() == 2 && joined->input(0).shape() == x.shape() &&
                         joined.dim(-1) == x.dim(-1) + 1;
  return has_sinks && only_reader(uses, joined) ? softmax : Expr{};
}

std::optional<Match> find_attention(const Uses& uses, const Node& node, bool with_caps, bool with_sinks) {
  if (!pairs_matrices(node) || !is_arithmetic_float(node.type().element)) return std::nullopt;
  Match match{.with_caps = with_caps};
  Expr x = node.input(0);
  for (std::size_t readers = 1; match.steps.size() < most_steps; x = x->input(match.steps.back().operand)) {
    // Weights that something else reads would have to be computed anyway.
    if (uses.is_output(*x.node) || uses.readers(*x.node).size() != readers) return std::nullopt;
    const bool clears_nan = x.is(Scalar::select) && x->input(0).is(Scalar::is_nan) && is_number(x->input(1), 0) &&
                            x->input(0)->input(0) == x->input(2);
    if (!clears_nan && !is_float_cast(x) && !keeps_matrices(x)) break;
    match.steps.push_back({x, clears_nan ? 2 : 0});
    match.clears_nan |= clears_nan;
    readers = clears_nan ? 2 : 1;
  }
  const Expr weights = x;
  if (const Expr softmax = with_sinks && !match.clears_nan ? softmax_with_sinks(uses, x) : Expr{}) {
    x = softmax;
    match.sinks = x->input(0)->input(1);
  }
  if (!x.is(Op::Softmax) || x->attributes.flag("log") || x->attributes.integer("axis") != x.rank() - 1)
    return std::nullopt;
  match.steps.push_back({x, 0});
  const Expr scores = match.sinks ? x->input(0)->input(0) : x->input(0);
  if (!find_scores(uses, scores, match) || !has_matrices_of(weights, match.scores)) return std::nullopt;
  // No kernel takes so long a head, and its decomposition would be in float32.
  if (is_half(match.scores.element()) && match.scores->input(0).dim(-1).lower() > 512) return std::nullopt;
  // Where only one of the products needs float32, the other joins it.
  const DataType first = match.scores.element();
  const DataType second = node.type().element;
  const bool is_mixed =
      (first == DataType::float32 && is_half(second)) || (second == DataType::float32 && is_half(first));
  if (first != second && !is_mixed) return std::nullopt;
  return match;
}

/// [B, H]: from the first value of rank 4 on the way, since scores are also written as [B * H, Sq, Sk].
Dims batch_and_heads(const Match& match) {
  Exprs values = {match.scores};
  for (const Step& step : match.steps) {
    if (has_matrices_of(step.value, match.scores)) values.push_back(step.value);
  }
  for (const Expr x : {match.scores->input(0), match.scores->input(1)}) {
    if (keeps_matrices(x)) values.push_back(x->input(0));
  }
  const auto found = std::ranges::find(values, 4, &Expr::rank);
  if (found != values.end()) return {found->dim(0), found->dim(1)};
  const Dims& shape = match.scores.shape();
  if (shape.size() < 4) return {product(std::span(shape).first(shape.size() - 2)), 1};
  return {product(std::span(shape).first(shape.size() - 3)), shape[shape.size() - 3]};
}

class Builder {
 public:
  Builder(const Rewriter& rewriter, const Match& match)
      : rewriter_(rewriter), leading_(batch_and_heads(match)), scores_(match.scores) {}

  /// The new value of a matrix operand, as [B, H, rows, columns].
  [[nodiscard]] Expr by_head(Expr x) const {
    return simplified(reshape(x, {leading_[0], leading_[1], x.dim(-2), x.dim(-1)}));
  }

  /// Repeats the scores' steps on the mask alone. False if that would not give the same weights.
  bool collect_mask(const Match& match) {
    const auto softmax = std::ranges::find_if(match.steps, [](const Step& step) { return step.value.is(Op::Softmax); });
    const auto is_mask = [](const Step& step) {
      return step.value.is(Scalar::add) || step.value.is(Scalar::sub) || step.value.is(Scalar::select);
    };
    for (auto step = match.steps.end() - 1; step != softmax; --step) {
      if (const auto scaled = scaling(step->value)) {
        scale *= scaled->first;
        if (cap) *cap *= scaled->first;
        if (mask) mask = widened(mask) * scaled->first;
        if (replacing) *replacing *= scaled->first;
      } else if (scaled_by_rows(step->value)) {
        if (mask || cap || row_factors || !has_matrices_of(step->value, scores_)) return false;
        take_row_factors(*step);
      } else if (step->value.is(Scalar::tanh)) {
        if (mask || cap) return false;
        cap = 1;
      } else if (step->value.is(Scalar::select)) {
        // A replaced score is gone, but one with a number added is only lost if the number is huge. A single such
        // number can be exchanged for a huge one: the weights only depend on which scores are replaced.
        double fill = *uniform_value(step->beside());
        if (fill > absorbing && std::count_if(softmax, match.steps.end(), is_mask) > 1) return false;
        if (step->value.element() == DataType::float64 && std::isfinite(fill)) return false;
        const Expr condition = as_scores(step->value->input(0));
        const Expr kept = mask ? widened(mask) : ir::scalar(condition.graph(), DataType::float32, 0);
        const Expr hidden = scalar_like(kept, std::min(fill, absorbing));
        replacing = std::max(replacing.value_or(-HUGE_VAL), absorbing / 2);
        mask = step->operand == 1 ? select(condition, kept, hidden) : select(condition, hidden, kept);
      } else if (const std::optional<double> floor = floor_of(step->value)) {
        // A smaller number is exchanged for a huge one, as above.
        if (!mask || (*floor > absorbing && std::any_of(softmax, step, is_mask))) return false;
        raise_mask_to(*floor);
      } else if (is_mask(*step)) {
        Expr term = as_scores(step->beside());
        if (step->value.is(Scalar::sub)) term = -term;
        mask = mask ? widened(mask) + cast(term, widened(mask).element()) : term;
      }
    }
    return true;
  }

  /// The mask with a last column for the sinks.
  [[nodiscard]] Expr join_sinks(Expr scores_mask, Expr old) const {
    const Expr sinks = by_head(broadcast_to(widened(rewriter_[unbroadcast(old)]), old.shape()));
    const Expr terms = scores_mask ? cast(unbroadcast(scores_mask), sinks.element()) : scalar_like(sinks, 0);
    return concat({broadcast_to(terms, {leading_[0], leading_[1], scores_.dim(-2), scores_.dim(-1)}), sinks}, 3);
  }

  /// The new value of `old` without the scales that it has before or between Reshapes, Transposes and Broadcasts.
  Expr unscaled(Expr old, int depth = 6) {
    if (depth == 0 || !only_reader(rewriter_.uses(), old)) return rewriter_[old];
    if (const auto scaled = scaling(old)) {
      scale *= scaled->first;
      return unscaled(old->input(scaled->second), depth - 1);
    }
    // A half-precision value that was widened only to be scaled.
    if (const auto scaled = is_float_cast(old) ? scaling(old->input(0)) : std::nullopt) {
      const Expr widened = old->input(0)->input(scaled->second);
      if (is_float_cast(widened) && widened->input(0).element() == old.element()) {
        scale *= scaled->first;
        return unscaled(widened->input(0), depth - 1);
      }
    }
    if (!old.is(Op::Reshape) && !old.is(Op::Transpose) && !old.is(Op::Broadcast)) return rewriter_[old];
    return simplified(rebuild(*old.node, {unscaled(old->input(0), depth - 1)}));
  }

  Expr mask;
  Expr row_factors;  // for the queries: [B, H, Sq, 1], and none above 1
  double scale = 1;
  std::optional<double> cap;        // scores are cap * tanh(product * scale / cap)
  std::optional<double> replacing;  // the mask is no higher where it replaces a score

 private:
  /// The new value of an operand that has an element for each score, in whatever shape.
  [[nodiscard]] Expr as_scores(Expr old) const {
    return simplified(reshape(rewriter_[old], {leading_[0], leading_[1], scores_.dim(-2), scores_.dim(-1)}));
  }

  void take_row_factors(const Step& step) {
    const Expr factors = unbroadcast(step.beside());
    const double largest = largest_finite(*tensor_of(factors));
    Dims rows = step.value.shape();
    rows.back() = 1;
    row_factors = by_head(broadcast_to(widened(rewriter_[factors]) / largest, rows));
    scale *= largest;
  }

  void raise_mask_to(double floor) {
    mask = widened(mask);
    mask = select(mask <= floor, scalar_like(mask, std::min(floor, absorbing)), mask);
    replacing = std::max(replacing.value_or(-HUGE_VAL), absorbing / 2);
  }

  static Expr widened(Expr x) { return x.element() == DataType::float64 ? x : cast(x, DataType::float32); }

  const Rewriter& rewriter_;
  Dims leading_;
  Expr scores_;
};

/// For keys or values [B, H, S, D] whose heads are copies in groups: one head of each group. Else `x`.
Expr distinct_heads(Expr x) {
  if (is_float_cast(x)) return cast(distinct_heads(x->input(0)), x.element());
  const Expr copies = x.is(Op::Reshape) ? x->input(0) : x;
  if (!copies.is(Op::Broadcast) || copies.rank() != (copies == x ? 4 : 5)) return x;
  Dims shape = copies.shape();
  shape[shape.size() - 3] = 1;
  if (copies->input(0).shape() != shape || shape[0] != x.dim(0) || copies.dim(-1) != x.dim(3) ||
      copies.dim(-2) != x.dim(2)) {
    return x;
  }
  return simplified(reshape(copies->input(0), {x.dim(0), copies == x ? 1 : shape[1], x.dim(2), x.dim(3)}));
}

/// If `x` is a value of the type `half` that has only been widened and moved: the same without the widening. Else null.
Expr unwidened(Expr x, DataType half) {
  if (widens_half(x)) return x->input(0).element() == half ? x->input(0) : Expr{};
  const bool moves = x.is(Op::Reshape) || x.is(Op::Transpose) || x.is(Op::Broadcast);
  const Expr source = moves ? unwidened(x->input(0), half) : Expr{};
  return source ? simplified(rebuild(*x.node, {source})) : Expr{};
}

Expr swap_heads(Expr x) { return transpose(x, {0, 2, 1, 3}); }

/// Exporters repeat each group's keys and values for the Attention operator too.
GraphPtr share_groups(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (node.op != Op::Attention) return Expr{};
    Exprs inputs = rewriter.inputs(node);
    const Expr k = distinct_heads(swap_heads(inputs[1]));
    const Expr v = distinct_heads(swap_heads(inputs[2]));
    if (k.dim(1) != v.dim(1) || k.dim(1) == inputs[1].dim(2)) return Expr{};
    inputs[1] = swap_heads(k);
    inputs[2] = swap_heads(v);
    return rebuild(node, inputs);
  });
}

/// Models with channels first write V Pᵀ for (P Vᵀ)ᵀ.
GraphPtr put_weights_first(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (!pairs_matrices(node) || node.input(1).rank() != node.input(0).rank()) return Expr{};
    Ints swap(node.type().shape.size());
    std::iota(swap.begin(), swap.end(), 0);
    std::swap(swap.back(), swap[swap.size() - 2]);
    const Expr turned = is_float_cast(node.input(1)) ? node.input(1)->input(0) : node.input(1);
    if (!turned.is(Op::Transpose) || turned->attributes.ints("permutation") != swap) return Expr{};
    const Expr weights = turned->input(0);
    if (!(is_float_cast(weights) ? weights->input(0) : weights).is(Op::Softmax)) return Expr{};
    const Expr values = transpose(rewriter[node.input(0)], swap);
    return transpose(rebuild(node, {cast(rewriter[weights], values.element()), values}), swap);
  });
}

GraphPtr recognise(const Graph& graph, bool with_caps, bool with_sinks = false) {
  std::unordered_map<const Node*, std::optional<Expr>> causal_masks;  // all layers share one
  const auto beside_causal_part = [&](Expr mask) -> std::optional<Expr> {
    if (!mask) return std::nullopt;
    if (!causal_masks.contains(mask.node)) causal_masks[mask.node] = without_causal_part(mask);
    return causal_masks.at(mask.node);
  };
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    // Whether an operator's mask is causal can show only now, when its queries are known to be as many as its keys.
    if (!with_caps && node.op == Op::Attention && !node.attributes.flag("causal")) {
      const Exprs inputs = rewriter.inputs(node);
      const Expr mask = rewriter[node.input(3)];
      if (!mask || mask.dim(2) != inputs[0].dim(1) || mask.dim(3) != inputs[1].dim(1)) return Expr{};
      const std::optional<Expr> rest = beside_causal_part(mask);
      if (!rest) return Expr{};
      return attention(inputs[0], inputs[1], inputs[2], *rest, node.attributes.real("scale"), true,
                       node.attributes.flag("zero_empty_rows"));
    }
    const std::optional<Match> match = find_attention(rewriter.uses(), node, with_caps, with_sinks);
    if (!match) return Expr{};
    Builder builder(rewriter, *match);
    if (!builder.collect_mask(*match)) return Expr{};
    // Where all scores are replaced, their weights depend on the number beside a sink.
    if (match->sinks && builder.replacing) return Expr{};
    Expr mask = builder.mask;
    const std::optional<Expr> beside_causal = match->sinks ? std::nullopt : beside_causal_part(mask);
    mask = beside_causal.value_or(mask);
    if (mask && is_number(mask, 0)) mask = {};

    Expr q = builder.by_head(builder.unscaled(match->scores->input(0)));
    if (const Expr factors = builder.row_factors) q = cast(cast(q, factors.element()) * factors, q.element());
    Expr k = simplified(transpose(builder.by_head(builder.unscaled(match->scores->input(1))), {0, 1, 3, 2}));
    Expr v = builder.by_head(rewriter[node.input(1)]);
    // Any Attention has its scores in float32, so queries and keys need not be widened for that.
    if (unwidened(q, v.element()) && unwidened(k, v.element())) {
      q = unwidened(q, v.element());
      k = unwidened(k, v.element());
    }
    if (distinct_heads(k).dim(1) == distinct_heads(v).dim(1)) {
      k = distinct_heads(k);
      v = distinct_heads(v);
    }
    for (const Step& step : match->steps) absorb_sources(rewriter.graph(), step.value);
    absorb_sources(rewriter.graph(), match->scores);
    const auto operand = [&](Expr x) { return swap_heads(cast(x, is_half(q.element()) ? v.element() : q.element())); };
    const auto with_sink = [&](Expr x) { return match->sinks ? pad(x, {0, 0, 0, 0}, {0, 1, 0, 0}) : x; };
    if (match->sinks) mask = builder.join_sinks(mask, match->sinks);
    const Expr plain = attention(operand(q), with_sink(operand(k)), with_sink(operand(v)), mask, builder.scale,
                                 beside_causal.has_value(), match->clears_nan);
    Attributes attributes = plain->attributes;
    if (match->clears_nan) attributes.set_int("zero_nan_rows", 1);
    if (builder.cap) attributes.set_real("cap", *builder.cap);
    if (mask && builder.replacing) attributes.set_real("replacing", *builder.replacing);
    const Expr result = plain.is(Op::Attention) ? emit(plain.graph(), Op::Attention, plain->inputs, attributes) : plain;
    return reshape(swap_heads(cast(result, node.type().element)), node.type().shape);
  });
}

}  // namespace

GraphPtr recognise_attention(const Graph& graph) { return recognise(*put_weights_first(*share_groups(graph)), false); }

GraphPtr recognise_capped_attention(const Graph& graph) { return recognise(graph, true); }

GraphPtr recognise_attention_with_sinks(const Graph& graph) { return recognise(graph, true, true); }

}  // namespace propfan::passes
