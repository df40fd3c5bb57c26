// Follows the constant part of each value forwards, as its level, and then the gain on its absolute error backwards.
// Rounding costs level * gain / 2^11. Both end at a product with ordinary weights, so such a product never gets wide.
#include "passes/precision/levels.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/types.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Rounding a value of this size puts an error of about 1% into its exponential.
constexpr double high_level = 32;
/// Stands for the length of a sum that is dynamic.
constexpr double usual_depth = 64;

struct Level {
  double mean = 0;
  double size = 0;  // the root mean square

  [[nodiscard]] Level times(double factor) const { return {.mean = mean * factor, .size = size * std::abs(factor)}; }
  /// What varies between the elements of two constants is taken to be independent.
  [[nodiscard]] Level plus(const Level& other) const {
    const double squares = (size * size) + (other.size * other.size) + (2 * mean * other.mean);
    return {.mean = mean + other.mean, .size = std::sqrt(std::max(squares, 0.0))};
  }
};

double depth_of(const Node& product) {
  const Dim& depth = product.input(0).dim(-1);
  return depth.is_constant() ? static_cast<double>(depth.constant()) : usual_depth;
}

/// Whether a large element of an operand is one of the result too.
bool keeps_level(const Node& node) {
  using enum Scalar;
  constexpr std::array maps = {cast, select, min, max, relu, softplus, gelu, gelu_tanh, silu};
  if (node.op == Op::Map) return std::ranges::count(maps, node.scalar) != 0;
  if (node.op != Op::Reduce && node.op != Op::Window) return is_movement(node.op) || node.op == Op::Gather;
  return node.attributes.text("op") != "add" && node.attributes.text("op") != "mul";
}

class Levels {
 public:
  Levels(const Graph& graph, std::span<const Magnitude> magnitudes)
      : magnitudes_(magnitudes), levels_(graph.nodes().size()), gains_(graph.nodes().size()) {
    for (const Node* node : graph.nodes()) {
      if (is_arithmetic(*node)) levels_[node->id] = level_of(*node);
    }
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
      if (is_arithmetic(**node)) pass_gain_on(**node);
    }
  }

  [[nodiscard]] bool is_high(const Node& node) const {
    if (node.op == Op::Attention) return of_pairs(node).size * std::abs(node.attributes.real("scale")) > high_level;
    return levels_[node.id].size * gains_[node.id] > high_level;
  }

 private:
  static bool is_arithmetic(const Node& node) { return !is_dynamic(node.op) && is_float(node.type().element); }
  [[nodiscard]] const Level& of(Expr x) const { return levels_[x->id]; }

  /// By how much a Map multiplies its operand `side`. Data counts as no more than 1, as a gate or a rotation is.
  [[nodiscard]] double factor_on(const Node& node, std::size_t side) const {
    const Expr other = node.input(1 - side);
    const double size = magnitudes_[other->id].typical;
    if (node.scalar == Scalar::div) return side == 0 && is_weight(other) ? 1 / size : 0;
    return is_weight(other) ? size : std::min(size, 1.0);
  }

  /// By how much a MatMul of two data, or an Attention's first, multiplies its operand `side`.
  [[nodiscard]] double gain_on(const Node& node, std::size_t side) const {
    return std::max(of(node.input(1 - side)).size, 1.0) * std::sqrt(depth_of(node));
  }

  [[nodiscard]] Level of_pairs(const Node& node) const {
    return {.size = std::max(of(node.input(0)).size * gain_on(node, 0), of(node.input(1)).size * gain_on(node, 1))};
  }

  [[nodiscard]] Level of_matmul(const Node& node) const {
    const Expr a = node.input(0);
    const Expr b = node.input(1);
    if (is_weight(a)) return {};
    if (!is_weight(b)) return magnitudes_[a->id].spans_decades ? Level{} : of_pairs(node);
    if (!magnitudes_[b->id].is_positive) return {};
    // Weights of one sign make plain sums, such as running ones.
    const double mean = of(a).mean * of(b).mean * depth_of(node);
    return {.mean = mean, .size = std::abs(mean)};
  }

  [[nodiscard]] Level of_factors(const Node& node) const {
    const auto rank = [&](Expr x) { return is_weight(x) ? -1 : of(x).size; };
    const std::size_t side = node.scalar == Scalar::mul && rank(node.input(1)) > rank(node.input(0)) ? 1 : 0;
    const Level scaled = of(node.input(side)).times(factor_on(node, side));
    const Expr other = node.input(1 - side);
    const double alignment = is_weight(other) ? of(other).mean / magnitudes_[other->id].typical : 0;
    return {.mean = scaled.mean * alignment, .size = scaled.size};
  }

  [[nodiscard]] Level level_of(const Node& node) const {
    const Expr result = node.result();
    if (node.op == Op::Constant) {
      // A mask is huge only where it hides, and a softmax looks at the highest scores.
      const Magnitude& magnitude = magnitudes_[node.id];
      const Level whole = {.mean = magnitude.mean, .size = magnitude.typical};
      return whole.times(std::min(1.0, std::abs(magnitude.highest) / magnitude.typical));
    }
    if (node.op == Op::MatMul) return of_matmul(node);
    if (node.op == Op::Norm) return node.input(2) ? of(node.input(2)) : Level{};
    if (result.is(Scalar::add)) return of(node.input(0)).plus(of(node.input(1)));
    if (result.is(Scalar::sub)) return of(node.input(0)).plus(of(node.input(1)).times(-1));
    if (result.is(Scalar::neg)) return of(node.input(0)).times(-1);
    if (result.is(Scalar::mul) || result.is(Scalar::div)) return of_factors(node);
    Level highest;
    if (!keeps_level(node)) return highest;
    for (const Expr input : node.inputs) {
      const bool is_bound = node.op == Op::Map && is_weight(input);  // of a clip, or a mask's number
      if (!is_bound && of(input).size > highest.size) highest = of(input);
    }
    return highest;
  }

  void ask(Expr x, double gain) { gains_[x->id] = std::max(gains_[x->id], gain); }

  void pass_gain_on(const Node& node) {
    const Expr result = node.result();
    double gain = gains_[node.id];
    if (node.op == Op::Softmax || result.is(Scalar::exp)) return ask(node.input(0), 1);
    if (node.op == Op::Norm) {
      const Level& level = of(node.input(0));
      const bool takes_it_away = node.attributes.flag("centre") && std::abs(level.mean) > 0.9 * level.size;
      return ask(node.input(0), takes_it_away ? 1 : 0);
    }
    if (node.op == Op::Attention) gain = std::abs(node.attributes.real("scale"));
    const bool is_sum = result.is(Scalar::add) || result.is(Scalar::sub);
    // Two large terms are there to cancel, as a BatchNorm's shift does with the bias before it.
    if (is_sum && std::min(of(node.input(0)).size, of(node.input(1)).size) > high_level) gain = std::max(gain, 1.0);
    if (is_sum || result.is(Scalar::neg) || keeps_level(node)) {
      for (const Expr input : node.inputs) ask(input, gain);
    } else if (result.is(Scalar::mul) || result.is(Scalar::div)) {
      for (const std::size_t side : {0, 1}) ask(node.input(side), gain * factor_on(node, side));
    } else if (node.op == Op::Attention || (node.op == Op::MatMul && levels_[node.id].size > 0)) {
      for (const std::size_t side : {0, 1}) ask(node.input(side), gain * gain_on(node, side));
    }
  }

  std::span<const Magnitude> magnitudes_;
  std::vector<Level> levels_;
  std::vector<double> gains_;
};

}  // namespace

std::vector<bool> find_high_levels(const Graph& graph, std::span<const Magnitude> magnitudes) {
  const Levels levels(graph, magnitudes);
  std::vector<bool> is_high;
  for (const Node* node : graph.nodes()) is_high.push_back(levels.is_high(*node));
  return is_high;
}

}  // namespace propfan::passes
