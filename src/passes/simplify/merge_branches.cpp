// A value that is added unscaled stays a residual: as a weight of 1, it would cost half precision's digits.
#include "passes/simplify/merge_branches.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "passes/match.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Bounds the work on a long chain of sums, such as a residual stream.
constexpr std::size_t most_terms = 64;

bool is_inner_sum(Expr x, const Uses& uses) { return x.is(Scalar::add) && only_reader(uses, x).is(Scalar::add); }

/// Empty if there are too many.
Exprs terms_of(const Node& sum, const Uses& uses) {
  Exprs terms;
  for (Exprs pending = {sum.input(1), sum.input(0)}; !pending.empty();) {
    const Expr x = pending.back();
    pending.pop_back();
    if (terms.size() + pending.size() >= most_terms) return {};
    if (is_inner_sum(x, uses)) {
      pending.insert(pending.end(), {x->input(1), x->input(0)});
    } else {
      terms.push_back(x);
    }
  }
  return terms;
}

/// One of dequantised codes is left as it is, for the integer kernels.
bool is_branch(Expr x, const Uses& uses) {
  return x.is(Op::Conv) && is_plain_product(*x.node) && tensor_of(x->input(1)) && only_reader(uses, x) &&
         is_static(x->attributes.dims("before")) && !match_decoded(x->input(0));
}

/// The weights and the bias of a Conv, to which the other terms of a sum are added.
class Merger {
 public:
  explicit Merger(Expr host)
      : host_(host),
        sliding_(Sliding::of(*host.node)),
        shape_(tensor_of(host->input(1))->shape()),
        weights_(to_doubles(*tensor_of(host->input(1)))),
        bias_(shape_[0]) {}

  bool take_conv(Expr conv) {
    const Sliding other = Sliding::of(*conv.node);
    const Tensor& weights = *tensor_of(conv->input(1));
    if (conv->input(0) != host_->input(0) || weights.shape().back() != shape_.back()) return false;
    const Shape window(weights.shape().begin() + 1, weights.shape().end() - 1);
    const std::optional<Shape> places = find_taps(window, other);
    if (!places) return false;
    const std::vector<double> numbers = to_doubles(weights);
    auto number = numbers.begin();
    for (std::int64_t filter = 0; filter < shape_[0]; ++filter) {
      for (const std::int64_t place : *places) {
        for (std::int64_t channel = 0; channel < shape_.back(); ++channel) at(filter, place, channel) += *number++;
      }
    }
    return true;
  }

  /// A scale by channel is a Conv with one tap.
  bool take_scaled(Expr term) {
    const Expr x = host_->input(0);
    if (!term.is(Scalar::mul) || std::ranges::count(term->inputs, x) != 1) return false;
    const std::size_t axes = sliding_.strides.size();
    const std::vector<double> scales = by_channel(other_operand(*term.node, x));
    const std::optional<Shape> places = find_taps(
        Shape(axes, 1), {.strides = Ints(axes, 1), .dilations = Ints(axes, 1), .before = Dims(axes), .after = {}});
    if (scales.empty() || !places) return false;
    for (std::int64_t filter = 0; filter < shape_[0]; ++filter) {
      at(filter, places->front(), filter % shape_.back()) += scales[filter];
    }
    return true;
  }

  bool take_bias(Expr term) {
    const std::vector<double> numbers = by_channel(term);
    std::ranges::transform(numbers, bias_, bias_.begin(), std::plus<>());
    return !numbers.empty();
  }

  /// Null if a sum is not finite in the Conv's type.
  [[nodiscard]] Expr build(const Rewriter& rewriter) const {
    const Tensor weights = make_tensor(host_.element(), shape_, weights_);
    const Tensor bias = make_tensor(host_.element(), {shape_[0]}, bias_);
    const auto is_finite = [](const Tensor& tensor) {
      return std::ranges::all_of(to_doubles(tensor), [](double number) { return std::isfinite(number); });
    };
    if (!is_finite(weights) || !is_finite(bias)) return {};
    Graph& graph = rewriter.graph();
    return rebuild(*host_.node, {rewriter[host_->input(0)], constant(graph, weights)}) + constant(graph, bias);
  }

 private:
  double& at(std::int64_t filter, std::int64_t tap, std::int64_t channel) {
    return weights_[(filter * (std::ssize(weights_) / shape_[0])) + (tap * shape_.back()) + channel];
  }

  /// Empty unless it is a constant for each channel.
  [[nodiscard]] std::vector<double> by_channel(Expr x) const {
    if (const std::optional<double> number = uniform_value(x)) return std::vector(shape_[0], *number);
    const Tensor* vector = tensor_of(repeated_vector(x, shape_[0]));
    return vector != nullptr ? to_doubles(*vector) : std::vector<double>();
  }

  /// For each tap of another window, the one of the host's that reads the same pixels; nothing if one has none.
  [[nodiscard]] std::optional<Shape> find_taps(const Shape& window, const Sliding& other) const {
    if (other.strides != sliding_.strides) return std::nullopt;
    Shape places = {0};
    for (std::size_t axis = 0; axis < window.size(); ++axis) {
      const std::int64_t step = sliding_.dilations[axis];
      const std::int64_t start = sliding_.before[axis].constant() - other.before[axis].constant();
      Shape longer;
      for (const std::int64_t outer : places) {
        for (std::int64_t tap = 0; tap < window[axis]; ++tap) {
          const std::int64_t offset = start + (tap * other.dilations[axis]);
          if (offset < 0 || offset % step != 0 || offset / step >= shape_[axis + 1]) return std::nullopt;
          longer.push_back((outer * shape_[axis + 1]) + (offset / step));
        }
      }
      places = std::move(longer);
    }
    return places;
  }

  Expr host_;
  Sliding sliding_;
  Shape shape_;
  std::vector<double> weights_;
  std::vector<double> bias_;
};

Expr merge(Rewriter& rewriter, const Node& node) {
  const Uses& uses = rewriter.uses();
  if (node.op != Op::Map || node.scalar != Scalar::add || is_inner_sum(node.result(), uses)) return {};
  Exprs terms = terms_of(node, uses);
  const auto size_of_branch = [&](Expr x) { return is_branch(x, uses) ? tensor_of(x->input(1))->size() : 0; };
  const auto largest = std::ranges::max_element(terms, {}, size_of_branch);
  if (largest == terms.end() || size_of_branch(*largest) == 0) return {};
  const Expr host = *largest;
  terms.erase(largest);
  const auto is_sibling = [&](Expr x) { return std::ranges::count(x->inputs, host->input(0)) > 0; };
  if (std::ranges::none_of(terms, is_sibling)) return {};

  Merger merger(host);
  Exprs merged = {host};
  Exprs others;
  for (const Expr term : terms) {
    if (is_branch(term, uses) ? merger.take_conv(term) : only_reader(uses, term) && merger.take_scaled(term)) {
      merged.push_back(term);
    } else if (!merger.take_bias(term)) {
      others.push_back(rewriter[term]);
    }
  }
  if (merged.size() == 1) return {};
  for (const Expr term : merged) absorb_sources(rewriter.graph(), term);
  Expr sum = merger.build(rewriter);
  for (const Expr term : others) sum = sum ? sum + term : sum;
  return sum;
}

}  // namespace

GraphPtr merge_branches(const Graph& graph) { return rewrite_values(graph, merge); }

}  // namespace propfan::passes
