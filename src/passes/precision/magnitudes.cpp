// Follows magnitudes forwards. A trained network keeps the operands of its products near 1, so no error in a guess
// outlives the next product.
#include "passes/precision/magnitudes.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "passes/match.h"
#include "passes/quantise/quantised_weights.h"

namespace propfan::passes {

using namespace ir;

namespace {

using Form = Magnitude::Form;

constexpr double long_reduction = 16;
/// An input with more channels holds another network's features, and not positions or measurements.
constexpr double most_raw_terms = 256;
constexpr double typical_exponential = 64;
constexpr double typical_logarithm = 16;
/// Keeps quotients of two magnitudes finite.
constexpr double extreme = 1e30;

double length_of(const Dim& size) {
  return size.is_constant() ? static_cast<double>(size.constant()) : Magnitude::unknown;
}

double reduced_length(const Node& node) {
  double length = 1;
  for (const std::int64_t axis : node.attributes.ints("axes")) length *= length_of(node.input(0).dim(axis));
  return length;
}

/// The finite elements of a small tensor, or some of a large one.
std::vector<double> sample_of(const Tensor& tensor) {
  constexpr std::int64_t most = 4093;  // a prime, so that the step seldom divides a row
  std::vector<double> numbers;
  if (tensor.type() == DataType::string) return numbers;
  const std::int64_t count = std::min(tensor.size(), most);
  for (std::int64_t i = 0; i < count; ++i) {
    double number = 0;
    const std::int64_t place = i * (tensor.size() / count) + i * (tensor.size() % count) / count;
    convert(tensor.data<std::byte>() + place * size_of(tensor.type()), tensor.type(), &number, DataType::float64, 1);
    if (std::isfinite(number)) numbers.push_back(number);
  }
  return numbers;
}

Magnitude of_constant(const Tensor& tensor) {
  Magnitude result{.typical = 0, .least = extreme, .is_raw = false, .is_positive = true};
  const std::vector<double> sample = sample_of(tensor);
  for (const double number : sample) {
    result.typical = std::hypot(result.typical, number / std::sqrt(static_cast<double>(sample.size())));
    result.least = std::min(result.least, std::abs(number));
    result.mean += number / static_cast<double>(sample.size());
    result.is_positive = result.is_positive && number >= 0;
  }
  if (!sample.empty()) result.highest = std::ranges::max(sample);
  return result;
}

Form summed(Form form) { return form == Form::other ? form : Form::moment; }

class Guesser {
 public:
  explicit Guesser(const Graph& graph) : all(graph.nodes().size()) {
    for (const Node* node : graph.nodes()) {
      Magnitude& magnitude = all[node->id] = guess(*node);
      magnitude.typical = std::clamp(magnitude.typical, 1 / extreme, extreme);
    }
  }

  std::vector<Magnitude> all;

 private:
  [[nodiscard]] const Magnitude& of(Expr x) const { return all[x->id]; }
  static Magnitude bounded(double size = 1) { return {.typical = size, .is_raw = false}; }
  static Magnitude exponential(double size) {
    return {.typical = size, .is_raw = false, .is_positive = true, .spans_decades = true};
  }

  [[nodiscard]] Magnitude guess(const Node& node) const {
    if (is_product(node)) return of_product(node);
    switch (node.op) {
      case Op::Constant:
        return of_constant(*tensor_of(node.result()));
      case Op::Dequantise:
        return of_constant(sample_of_weights(node));
      case Op::Iota:
        return {.typical = length_of(node.result().dim(0)), .is_positive = true};
      case Op::Random:
      case Op::Norm:
        return bounded();
      case Op::Softmax:
        return node.attributes.flag("log") ? bounded(typical_logarithm) : exponential(1);
      case Op::Map:
        return of_map(node);
      case Op::Concat:
        return any_of(node.inputs);
      case Op::Scatter:
        return any_of({node.input(0), node.input(2)});
      case Op::Reduce:
        return of_reduce(node);
      case Op::PrefixScan: {
        Magnitude result = of(node.input(0));
        if (node.attributes.text("op") == "add")
          result.typical *= length_of(node.result().dim(node.attributes.integer("axis")));
        return result;
      }
      case Op::Window:
        return of_combination(node);
      case Op::Gather:
      case Op::Sort:
        return of(node.input(0));
      default:
        return is_movement(node.op) ? of(node.input(0)) : Magnitude{};
    }
  }

  /// Of a value that is one of `parts`, or their sum. A positive constant among them changes nothing of their kind.
  [[nodiscard]] Magnitude any_of(const Exprs& parts) const {
    Magnitude result{.typical = 0, .is_raw = false, .is_positive = true};
    const auto are_all = [&](bool Magnitude::* trait) {
      const auto has = [&](Expr x) { return of(x).*trait; };
      const auto suits = [&](Expr x) { return has(x) || (is_weight(x) && of(x).is_positive); };
      return std::ranges::any_of(parts, has) && std::ranges::all_of(parts, suits);
    };
    for (const Expr part : parts) {
      result.typical = std::max(result.typical, of(part).typical);
      result.is_raw = result.is_raw || of(part).is_raw;
      result.is_positive = result.is_positive && of(part).is_positive;
    }
    result.spans_decades = are_all(&Magnitude::spans_decades);
    for (const Expr part : parts) {
      if (is_weight(part)) continue;
      result.form = of(part).form == Form::other ? Form::other : std::max(result.form, of(part).form);
      if (result.form == Form::other) break;
    }
    return result;
  }

  /// A layer's result that is added to raw data is of that data's size, so the sum counts as a layer's too.
  [[nodiscard]] Magnitude of_sum(const Node& node) const {
    Magnitude result = any_of(node.inputs);
    result.is_raw =
        result.is_raw && std::ranges::all_of(node.inputs, [&](Expr x) { return of(x).is_raw || is_weight(x); });
    if (node.scalar == Scalar::sub) result.is_positive = result.spans_decades = false;
    return result;
  }

  [[nodiscard]] Magnitude of_product(const Node& node) const {
    if (node.op == Op::Attention) return bounded();
    Magnitude result = bounded();
    const double depth = node.op == Op::MatMul
                             ? length_of(node.input(0).dim(-1))
                             : length_of(product(Dims(node.input(1).shape().begin() + 1, node.input(1).shape().end())));
    bool has_raw_operand = false;
    const Magnitude operands = any_of({node.input(0), node.input(1)});
    for (const Expr x : {node.input(0), node.input(1)}) {
      if (is_weight(x)) {
        result.typical *= of(unbroadcast(x)).typical * std::sqrt(depth);
      } else if (of(x).is_raw && depth <= most_raw_terms) {
        result.typical *= of(x).typical;
        has_raw_operand = true;
      }
    }
    if (!has_raw_operand) result.typical = std::max(result.typical, 1.0);
    result.is_positive = operands.is_positive;
    result.spans_decades = operands.spans_decades;
    const Expr a = node.input(0), b = node.input(1);
    if (is_weight(a) || is_weight(b)) {
      if (of(is_weight(a) ? a : b).is_positive) result.form = summed(operands.form);
    } else if (!of(a).spans_decades && !of(b).spans_decades) {
      result.form = Form::moment;  // not if one holds weights, such as probabilities
      result.is_positive = result.is_positive || is_squared_norm(node);
    }
    return result;
  }

  /// Of a Reduce or a Window.
  [[nodiscard]] Magnitude of_combination(const Node& node) const {
    Magnitude result = of(node.input(0));
    const std::string& op = node.attributes.text("op");
    result.form = op == "add" || op == "mean" ? summed(result.form) : Form::other;
    return result;
  }

  [[nodiscard]] Magnitude of_reduce(const Node& node) const {
    Magnitude result = of_combination(node);
    if (node.attributes.text("op") == "add") result.typical *= std::sqrt(reduced_length(node));
    return result;
  }

  [[nodiscard]] Magnitude of_factors(const Node& node) const {
    const Magnitude& a = of(node.input(0));
    const Magnitude& b = of(node.input(1));
    Magnitude result = any_of(node.inputs);
    result.typical =
        node.scalar == Scalar::mul ? a.typical * b.typical : a.typical / (b.least > 0 ? b.least : b.typical);
    result.spans_decades = a.spans_decades || b.spans_decades;
    if (std::ranges::none_of(node.inputs, is_weight)) {
      result.form = node.scalar == Scalar::mul ? Form::quadratic : Form::other;
    }
    if (node.input(0) == node.input(1)) result.is_positive = result.spans_decades = true;
    return result;
  }

  [[nodiscard]] Magnitude of_map(const Node& node) const {
    Magnitude result = of(node.input(0));
    result.least = 0;
    switch (node.scalar) {
      case Scalar::cast:
        if (node.input(0).element() != DataType::boolean) return result;
        return {.typical = 1, .is_raw = false, .is_positive = true};
      case Scalar::add:
      case Scalar::sub:
        return of_sum(node);
      case Scalar::select:
        return any_of({node.input(1), node.input(2)});
      case Scalar::max:
        result = any_of(node.inputs);
        result.is_positive = of(node.input(0)).is_positive || of(node.input(1)).is_positive;
        return result;
      case Scalar::min:
        result = any_of(node.inputs);
        for (const Expr x : node.inputs) {
          if (of(x).least > 0) result.typical = of(x).typical;  // a clip
        }
        return result;
      case Scalar::mul:
      case Scalar::div:
        return of_factors(node);
      case Scalar::mod:
      case Scalar::fmod:
        return bounded(of(node.input(1)).typical);
      case Scalar::pow:
        return {.typical = std::pow(result.typical, uniform_value(node.input(1)).value_or(1)),
                .is_raw = result.is_raw,
                .is_positive = true,
                .spans_decades = true,
                .form = uniform_value(node.input(1)) == 2 ? Form::quadratic : Form::other};
      case Scalar::sqrt:
      case Scalar::rsqrt:
        return {.typical = std::pow(result.typical, node.scalar == Scalar::sqrt ? 0.5 : -0.5),
                .is_raw = result.is_raw,
                .is_positive = true,
                .spans_decades = result.spans_decades,
                .form = node.scalar == Scalar::sqrt ? result.form : Form::other};
      case Scalar::abs:
      case Scalar::softplus:
        result.is_positive = result.spans_decades = true;
        return result;
      case Scalar::relu:
      case Scalar::relu6:
        result.is_positive = true;
        return result;
      case Scalar::exp:
        return exponential(typical_exponential);
      case Scalar::sigmoid:
        return exponential(1);
      case Scalar::log:
        return bounded(typical_logarithm);
      case Scalar::sign:
      case Scalar::sin:
      case Scalar::cos:
      case Scalar::tanh:
      case Scalar::erf:
      case Scalar::asin:
      case Scalar::acos:
      case Scalar::atan:
        return bounded();
      default:
        return {.typical = result.typical, .is_raw = result.is_raw};
    }
  }
};

}  // namespace

std::vector<Magnitude> guess_magnitudes(const Graph& graph) { return Guesser(graph).all; }

bool is_weight(Expr x) { return unbroadcast(x).is(Op::Constant) || match_quantised_weights(x); }

bool is_product(const Node& node) {
  return node.op == Op::MatMul || node.op == Op::Conv || node.op == Op::ConvTranspose || node.op == Op::Attention;
}

std::vector<const Node*> products_of(const Graph& graph) {
  std::vector<const Node*> all;
  for (const Node* node : graph.nodes()) {
    for (const GraphPtr& inner : node->graphs) std::ranges::copy(products_of(*inner), std::back_inserter(all));
    if (is_product(*node)) all.push_back(node);
  }
  return all;
}

bool is_squared_norm(const Node& node) {
  const auto unmoved = [](Expr x) {
    while (x.is(Op::Reshape) || x.is(Op::Transpose)) x = x->input(0);
    return x;
  };
  return node.op == Op::MatMul && node.result().dim(-1) == 1 && unmoved(node.input(0)) == unmoved(node.input(1));
}

bool is_long_reduction(const Node& node) { return node.op == Op::Reduce && reduced_length(node) >= long_reduction; }

}  // namespace propfan::passes
