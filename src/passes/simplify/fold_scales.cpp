// Folds the constant factors and terms around a product with constant weights into the weights and one bias.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/types.h"
#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Weights that another node reads too would be stored twice.
constexpr std::int64_t largest_shared_weights = 1 << 16;
/// Beyond this a factor could take weights out of half precision's range while the unscaled product is within it.
constexpr double largest_scale = 1 << 12;
constexpr double smallest_scale = 1.0 / 256;

/// `end` is product * scales + shifts, channel by channel.
struct Chain {
  Expr product;
  Expr operand;  // the product's first, without a factor that is now in `scales`
  Expr end;
  std::vector<double> scales;
  std::vector<double> shifts;
  int steps = 0;
  bool is_scaled = false;
};

/// One finite number for each channel, if that is what `x` repeats.
std::optional<std::vector<double>> channel_numbers(Expr x, std::int64_t channels) {
  std::vector<double> numbers;
  if (const std::optional<double> number = uniform_value(x)) {
    numbers.assign(channels, *number);
  } else if (const Tensor* vector = tensor_of(repeated_vector(x, channels))) {
    numbers = to_doubles(*vector);
  }
  const bool usable = !numbers.empty() && std::ranges::all_of(numbers, [](double n) { return std::isfinite(n); });
  return usable ? std::optional(numbers) : std::nullopt;
}

/// Takes in the Map `next`, which reads `value`, if it can.
bool extend(Chain& chain, Expr value, Expr next) {
  const bool multiplies = next.is(Scalar::mul) || (next.is(Scalar::div) && next->input(0) == value);
  if (!multiplies && !next.is(Scalar::add) && !(next.is(Scalar::sub) && next->input(0) == value)) return false;
  const auto numbers = channel_numbers(other_operand(*next.node, value), std::ssize(chain.scales));
  if (!numbers) return false;
  Chain longer = chain;
  for (std::size_t i = 0; i < numbers->size(); ++i) {
    const double number = (*numbers)[i];
    if (multiplies) {
      const double factor = next.is(Scalar::div) ? 1 / number : number;
      longer.scales[i] *= factor;
      longer.shifts[i] *= factor;
    } else {
      longer.shifts[i] += next.is(Scalar::sub) ? -number : number;
    }
    if (!(std::abs(longer.scales[i]) <= largest_scale)) return false;
  }
  longer.end = next;
  longer.is_scaled |= multiplies;
  ++longer.steps;
  chain = std::move(longer);
  return true;
}

template <class T>
void scale_rows(const Tensor& weights, const std::vector<double>& scales, std::int64_t run) {
  T* element = weights.data<T>();
  for (const T* end = element + weights.size(); element != end;) {
    for (const double scale : scales) {
      for (std::int64_t i = 0; i < run; ++i, ++element) *element = static_cast<T>(*element * scale);
    }
  }
}

/// A MatMul has its output channels last, and a convolution first.
Tensor scaled_weights(const Chain& chain) {
  const Tensor& weights = *tensor_of(chain.product->input(1));
  const Tensor wide(compute_type(weights.type()), weights.shape());
  convert(weights.data(), weights.type(), wide.data(), wide.type(), weights.size());
  const std::int64_t run = chain.product.is(Op::MatMul) ? 1 : weights.size() / std::ssize(chain.scales);
  (wide.type() == DataType::float64 ? scale_rows<double> : scale_rows<float>)(wide, chain.scales, run);
  return wide.converted(weights.type());
}

std::optional<Chain> find_chain(const Node& node, const Uses& uses) {
  if (node.op != Op::MatMul && node.op != Op::Conv && node.op != Op::ConvTranspose) return std::nullopt;
  const Tensor* weights = tensor_of(node.input(1));
  if (!weights || weights->size() == 0 || !is_arithmetic_float(weights->type())) return std::nullopt;
  if (weights->size() > largest_shared_weights && !only_reader(uses, node.input(1))) return std::nullopt;
  const std::int64_t channels = node.result().dim(-1).constant();
  Chain chain{node.result(), node.input(0), node.result(), std::vector(channels, 1.0), std::vector(channels, 0.0)};
  for (int side = 0; side < 2 && chain.operand.is(Scalar::mul) && !chain.is_scaled; ++side) {
    // Only a mild factor: the operand may be scaled to bring it into half precision's range.
    const double factor = uniform_value(chain.operand->input(side)).value_or(0);
    if (factor < 0.25 || factor > 4 || std::isnan(factor) || !only_reader(uses, chain.operand)) continue;
    chain.operand = chain.operand->input(1 - side);
    chain.scales.assign(channels, factor);
    chain.is_scaled = true;
  }
  for (Expr value = node.result(), next; (next = only_reader(uses, value)); value = next) {
    if (!next.is(Op::Reshape) && !extend(chain, value, next)) break;
  }
  if (!chain.is_scaled && chain.steps < 2) return std::nullopt;
  const auto magnitude = [](double number) { return std::abs(number); };
  const double scale = magnitude(std::ranges::max(chain.scales, {}, magnitude));
  // In half precision tiny weights have few digits. That shows unless the result is a small term of a sum.
  if (scale < smallest_scale && !only_reader(uses, chain.end).is(Scalar::add)) return std::nullopt;
  if (weights->type() == DataType::float16) {
    const double largest = largest_finite(*weights) * scale;
    const double largest_shift = magnitude(std::ranges::max(chain.shifts, {}, magnitude));
    if (std::max(largest, largest_shift) > 6e4) return std::nullopt;
  }
  return chain;
}

Expr build(const Rewriter& rewriter, const Chain& chain) {
  Graph& graph = rewriter.graph();
  absorb_sources(graph, chain.product);
  Exprs inputs = {rewriter[chain.operand], rewriter[chain.product->input(1)]};
  if (chain.is_scaled) inputs[1] = constant(graph, scaled_weights(chain));
  Expr result = rebuild(*chain.product.node, std::move(inputs));
  if (std::ranges::any_of(chain.shifts, [](double shift) { return shift != 0; })) {
    result = result + constant(graph, make_tensor(result.element(), {std::ssize(chain.shifts)}, chain.shifts));
  }
  return reshape(result, chain.end.shape());
}

}  // namespace

GraphPtr fold_scales(const Graph& graph) {
  std::unordered_map<const Node*, Chain> by_end;
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    if (std::optional<Chain> chain = find_chain(node, rewriter.uses())) by_end[chain->end.node] = *chain;
    const auto found = by_end.find(&node);
    return found == by_end.end() ? Expr{} : build(rewriter, found->second);
  });
}

}  // namespace propfan::passes
