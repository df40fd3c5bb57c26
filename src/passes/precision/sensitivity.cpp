// Follows the needs of readers backwards, to where rounding is harmless.
//
// Two things make 16 bits too few. A logarithm, a divisor or a pole needs small values as exactly as large ones, so
// their operands must neither underflow nor come from a difference of rounded numbers. A sine or an index needs an
// absolute accuracy, so it amplifies its operand's relative error by that operand's magnitude. levels.cpp does the same
// for a softmax, from the constants alone.
#include "passes/precision/sensitivity.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>

#include "core/types.h"
#include "passes/match.h"
#include "passes/precision/differences.h"
#include "passes/precision/levels.h"
#include "passes/precision/magnitudes.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr double unbounded = std::numeric_limits<double>::infinity();
/// Rounding to float16 then costs up to 1%.
constexpr double tolerable = 16;
/// Enough to keep a value wide, and no more.
constexpr double intolerable = 2 * tolerable;
/// Below a floor as high as this, no detail matters.
constexpr double high_floor = 1 / tolerable;
/// A product with fewer weights costs little in float32.
constexpr std::int64_t many_weights = 1 << 18;
/// A running sum of more steps turns any bias in them into a phase that is simply wrong.
constexpr std::int64_t many_steps = 256;
/// Behind this many sums of layers' results, as on a residual stream, one more rounding changes nothing.
constexpr int most_sums = 2;
/// A convolution with fewer output channels in a group is a filter, and not a network's stem.
constexpr std::int64_t fewest_stem_channels = 8;
/// Products of two inputs that are no deeper transform coordinates.
constexpr std::int64_t most_coordinates = 4;
/// A norm with a smaller epsilon magnifies what float16 flushes to zero.
constexpr double faint_epsilon = 1e-13;
/// Beside a larger term, nothing is small enough to underflow.
constexpr double faint_term = 1e-4;
/// Reaches through a sigmoid and two cheap products.
constexpr double of_close_operands = 8 * intolerable;
/// Bounds the time that nested Loops take.
constexpr int most_visits = 4;

/// How small values matter, in ascending order.
enum class Small : std::uint8_t {
  not_at_all,
  all_together,  // nothing may underflow, but a zero crossing is harmless, as under a long sum
  each,
  each_in_decibels,  // and a floor does not help, since 8 bits would still not resolve a spectrum
};

struct Need {
  double near = 0;  // by how much the value's relative error is amplified, with no product on the way
  double far = 0;   // the same where that is worth only a cheap product
  Small small = Small::not_at_all;
  bool is_phase = false;         // of a sine
  bool offsets = false;          // it is set against a number of its own size, if it comes straight from raw data
  bool is_complemented = false;  // it is taken from a constant, as a cosine is from 1
  bool is_rescaled = false;      // its scale is divided out, however small that is
  int sums = 0;                  // those passed since `small` was asked for

  [[nodiscard]] Need scaled(double factor) const {
    Need result = *this;
    result.near *= factor;
    result.far *= factor;
    return result;
  }
  [[nodiscard]] Need with(Small other) const {
    Need result = *this;
    result.small = other;
    if (other > small) result.sums = 0;
    return result;
  }
  /// Behind a product, a norm or a long sum, the errors of all earlier layers are as large as that of rounding.
  [[nodiscard]] Need distant() const { return {.far = std::max(near, far) / 2}; }

  Need& operator|=(const Need& other) {
    return *this = {.near = std::max(near, other.near),
                    .far = std::max(far, other.far),
                    .small = std::max(small, other.small),
                    .is_phase = is_phase || other.is_phase,
                    .offsets = offsets || other.offsets,
                    .is_complemented = is_complemented || other.is_complemented,
                    .is_rescaled = is_rescaled || other.is_rescaled,
                    .sums = std::min(sums_if_each(), other.sums_if_each())};
  }
  [[nodiscard]] int sums_if_each() const { return small >= Small::each ? sums : most_sums; }
  friend bool operator==(const Need&, const Need&) = default;
};

/// An output's type has the range for small probabilities.
constexpr Need of_callers = {.small = Small::all_together};
constexpr Need of_unseen_readers = {.far = intolerable, .small = Small::all_together};

/// The other of two operands, which may be the same value.
Expr beside(const Node& node, Expr x) { return node.input(node.input(0) == x ? 1 : 0); }

/// An element-wise node that is linear in each operand.
bool is_linear(const Node& node) {
  return node.op == Op::Map && (node.scalar == Scalar::add || node.scalar == Scalar::sub ||
                                node.scalar == Scalar::mul || node.scalar == Scalar::neg);
}

/// What `x` is made from by movement and by constant factors and terms.
Expr source_of(Expr x) {
  for (;;) {
    const bool is_affine = is_linear(*x.node) && x->inputs.size() == 2 && std::ranges::any_of(x->inputs, is_weight);
    if (!is_affine && (!is_movement(x->op) || x.is(Op::Concat))) return x;
    x = x->input(is_affine && is_weight(x->input(0)) ? 1 : 0);
  }
}

/// Whether it is an exponential whose greatest element has not been brought to 1.
bool is_free_exponential(Expr x) {
  x = source_of(x);
  if (!x.is(Scalar::exp)) return false;
  const Expr shift = x->input(0).is(Scalar::sub) ? source_of(x->input(0)->input(1)) : Expr{};
  return !shift.is(Op::Reduce) || shift->attributes.text("op") != "max";
}

/// Whether an epsilon keeps a divisor above what float16 flushes to zero.
bool has_floor(Expr divisor) {
  while (divisor.is(Op::Broadcast) || divisor.is(Op::Reshape) || divisor.is(Op::Transpose)) divisor = divisor->input(0);
  const bool is_squared = divisor.is(Scalar::sqrt);
  if (is_squared) divisor = divisor->input(0);
  const double least = is_squared ? faint_epsilon : std::sqrt(faint_epsilon);
  return (divisor.is(Scalar::add) || divisor.is(Scalar::max)) &&
         std::ranges::any_of(divisor->inputs, [&](Expr x) { return uniform_value(x) >= least; });
}

bool is_cheap(const Node& node) {
  const Dim weights = product(node.input(1).shape());
  return node.op != Op::Attention && weights.is_constant() && weights.constant() < many_weights;
}

/// Whether the taps of each output channel add up to 0, so that it leaves only what is small beside the data's level.
bool is_difference_filter(const Node& node) {
  const Tensor* weights = node.op == Op::Conv ? tensor_of(node.input(1)) : nullptr;
  if (!weights || weights->size() == 0 || !is_cheap(node)) return false;
  const std::int64_t channels = weights->shape()[0];
  if (channels / node.attributes.integer("groups") >= fewest_stem_channels) return false;
  const std::vector<double> taps = to_doubles(*weights);
  std::vector<double> sums(channels), sizes(channels);
  for (std::int64_t i = 0; i < std::ssize(taps); ++i) {
    sums[i * channels / std::ssize(taps)] += taps[i];
    sizes[i * channels / std::ssize(taps)] += std::abs(taps[i]);
  }
  return std::ranges::equal(sums, sizes, [](double sum, double size) { return std::abs(sum) <= size * 1e-4; });
}

/// Whether a Loop's next `state` comes from the last through a product, with nothing on the way that limits it.
bool is_linear_recurrence(Expr next, Expr state) {
  enum class Path : std::uint8_t { none, plain, through_product };
  std::vector<Path> paths(next.graph().nodes().size(), Path::none);
  paths[state->id] = Path::plain;
  for (const Node* node : next.graph().nodes()) {
    if (!is_linear(*node) && !is_movement(node->op) && node->op != Op::MatMul) continue;
    for (const Expr input : node->inputs) {
      if (!input || paths[input->id] == Path::none) continue;
      paths[node->id] = std::max(paths[node->id], node->op == Op::MatMul ? Path::through_product : paths[input->id]);
    }
  }
  return paths[next->id] == Path::through_product;
}

class Analysis {
 public:
  explicit Analysis(const Graph& graph)
      : graph_(graph), magnitudes_(guess_magnitudes(graph)), is_marked_(find_high_levels(graph, magnitudes_)) {
    for (const Node* node : graph.nodes()) {
      needs_.emplace_back(node->types.size());
      if (node->op == Op::Map && node->scalar == Scalar::sub) examine_difference(node->input(0), node->input(1));
    }
  }

  /// Adds the needs of the outputs.
  void visit(std::span<const Need> outputs) {
    bool is_new = visits_ == 0;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      Need& need = need_of(graph_.outputs().at(i).value);
      const Need before = need;
      is_new = (need |= outputs[i]) != before || is_new;
    }
    if (!is_new || ++visits_ > most_visits) return;
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) pass_on(**node);
  }

  void collect(std::unordered_set<const Node*>& found) const {
    for (const Node* node : graph_.nodes()) {
      if (is_sensitive(*node)) found.insert(node);
    }
    for (const auto& [graph, analysis] : inner_) analysis->collect(found);
  }

 private:
  [[nodiscard]] const Magnitude& magnitude(Expr x) const { return magnitudes_[x->id]; }
  Need& need_of(Expr x) { return needs_[x->id][x.index]; }

  [[nodiscard]] Need need_of(const Node& node) const {
    Need need;
    for (const Need& of_result : needs_[node.id]) need |= of_result;
    return need;
  }

  void ask(Expr x, const Need& need) {
    if (x && !is_integer(x.element()) && x.element() != DataType::boolean) need_of(x) |= need;
  }

  void examine_difference(Expr a, Expr b) {
    if (!is_float(a.element()) || is_weight(a) || is_weight(b)) return;
    for (const Node* node : find_finite_difference(a, b)) is_marked_[node->id] = true;
    if (!share_a_term(a, b) && !are_neighbours(a, b)) return;
    for (const Expr x : {a, b}) ask(x, {.far = are_neighbours(a, b) ? intolerable : of_close_operands});
  }

  /// Whether it is raw data, or such data after a few linear layers.
  [[nodiscard]] bool has_raw_level(Expr x) const {
    for (int layers = 0; layers < 3 && !magnitude(x).is_raw; ++layers) {
      x = source_of(x);
      if (!is_product(*x.node) || !is_cheap(*x.node) || !is_weight(x->input(1))) break;
      x = x->input(0);
    }
    return magnitude(x).is_raw;
  }

  /// Whether it has been divided by its own length.
  [[nodiscard]] bool is_unit_vector(Expr x) const {
    x = source_of(x);
    if (x.is(Scalar::div)) return magnitude(x->input(1)).is_energy();
    const auto is_inverse_root = [](Expr factor) { return unbroadcast(factor).is(Scalar::rsqrt); };
    return x.is(Op::Norm) || (x.is(Scalar::mul) && std::ranges::any_of(x->inputs, is_inverse_root));
  }

  [[nodiscard]] bool is_sensitive(const Node& node) const {
    const Need need = need_of(node);
    if (is_marked_[node.id] || need.small >= Small::each || need.near > tolerable) return true;
    if (is_product(node)) return is_sensitive_product(node, need);
    return need.far > tolerable || (need.small == Small::all_together && magnitudes_[node.id].spans_decades);
  }

  [[nodiscard]] bool is_sensitive_product(const Node& node, const Need& need) const {
    if (need.far == unbounded || (need.far > tolerable && is_cheap(node))) return true;
    if (node.op == Op::Attention) return false;
    const auto operands = std::span(node.inputs).first(2);
    const auto is_unit = [&](Expr x) { return is_unit_vector(x); };
    if (need.is_complemented && std::ranges::all_of(operands, [&](Expr x) { return is_unit(x) || is_weight(x); }))
      return true;
    if (need.is_rescaled && std::ranges::any_of(operands, is_free_exponential)) return true;
    if (!tensor_of(node.input(1))) {
      const bool is_raw = std::ranges::all_of(operands, [&](Expr x) { return magnitude(x).is_raw; });
      return is_squared_norm(node) ||
             (is_raw && node.op == Op::MatMul && node.input(0).dim(-1).upper() <= most_coordinates);
    }
    // A bank of filters over a power spectrum underflows, whatever reads it.
    if (magnitudes_[node.id].is_energy()) return true;
    if (magnitude(node.input(0)).is_raw && (need.offsets || is_difference_filter(node))) return true;
    return (need.offsets || need.is_rescaled) && is_cheap(node) && has_raw_level(node.input(0));
  }

  void pass_on(const Node& node) {
    Need need = need_of(node);
    if (is_dynamic(node.op)) return pass_through_dynamic(node, need);
    if (need.small == Small::all_together && !magnitudes_[node.id].spans_decades) need.small = Small::not_at_all;
    if (is_product(node)) return pass_through_product(node, need);
    switch (node.op) {
      case Op::Map:
        return pass_through_map(node, need);
      case Op::Norm:
        ask(node.input(0), {.is_rescaled = node.attributes.real("epsilon") < faint_epsilon});
        [[fallthrough]];
      case Op::Softmax:
        return ask(node.input(0), need.distant());
      case Op::Reduce:
        if (node.attributes.text("op") == "mul") need |= {.far = intolerable};
        if (node.attributes.text("op") == "max") ask(node.input(0), {.is_complemented = need.is_complemented});
        if (is_long_reduction(node)) need = need.distant().with(std::min(need.small, Small::all_together));
        break;
      case Op::PrefixScan: {
        const Dim& steps = node.result().dim(node.attributes.integer("axis"));
        need |= {.far = need.is_phase && steps.upper() >= many_steps ? unbounded : intolerable};
        break;
      }
      case Op::ArgReduce:
      case Op::Sort:
        need |= {.small = Small::all_together};  // probabilities would tie at 0 and at 1
        break;
      default:
        break;
    }
    for (const Expr input : node.inputs) ask(input, need);
  }

  void pass_through_product(const Node& node, const Need& need) {
    if (!is_sensitive(node)) return;
    for (const Expr input : node.inputs) {
      if (!input) continue;
      ask(input, {.offsets = need.offsets && !magnitude(input).is_raw, .is_rescaled = need.is_rescaled});
      if (is_cheap(node) || need.far == unbounded) ask(input, need.distant());
      if (!magnitude(input).spans_decades) continue;
      // A bank of filters has few terms in each sum.
      const bool has_filters = std::ranges::any_of(node.inputs, [](Expr x) { return tensor_of(x); });
      ask(input, {.small = has_filters ? need.small : std::min(need.small, Small::all_together)});
    }
  }

  /// A distance as |a|² + |b|² - 2ab, or a covariance as the mean product less the product of the means.
  [[nodiscard]] bool cancels(const Node& sum, Expr term, Expr other) const {
    using Form = Magnitude::Form;
    if (magnitude(other).is_energy()) return !magnitudes_[sum.id].is_positive;
    const auto [low, high] = std::minmax(magnitude(term).form, magnitude(other).form);
    return sum.scalar == Scalar::sub && low != Form::other && high == Form::moment;
  }

  /// For one operand of a sum, a clip or a choice.
  [[nodiscard]] Need of_term(const Node& node, Expr term, Need need) const {
    const Expr other = node.inputs.size() == 2 ? beside(node, term) : Expr{};
    const bool is_sum = node.scalar == Scalar::add || node.scalar == Scalar::sub;
    if (other && magnitude(other).is_positive && magnitude(other).least >= high_floor &&
        (node.scalar == Scalar::max || (node.scalar == Scalar::add && magnitude(term).is_positive)) &&
        !(need.small == Small::each_in_decibels && magnitude(term).spans_decades)) {
      need.small = Small::not_at_all;
    }
    if (is_sum && cancels(node, term, other)) {
      need |= {.small = Small::each};
    } else if (is_sum && need.small >= Small::each && !magnitudes_[node.id].is_positive && !is_weight(other) &&
               ++need.sums > most_sums) {
      need.small = Small::not_at_all;
    }
    // 1 - p, or a difference of probabilities, is small where they are near 1.
    if (node.scalar == Scalar::sub && (is_weight(other) || magnitude(other).spans_decades)) {
      need |= {.small = Small::all_together};
    }
    // A layer's result is near 1, so a large bias makes up for an offset in the data.
    if (is_sum && is_weight(other)) need.offsets |= magnitude(other).typical > tolerable;
    if (node.scalar == Scalar::sub) need.offsets |= magnitude(other).is_raw;
    if (is_sum && is_weight(other)) {
      need.is_complemented |= node.scalar == Scalar::sub && other == node.input(0) && uniform_value(other) > 0;
      need.is_rescaled = need.is_rescaled && magnitude(other).typical < faint_term;
    }
    return is_sum ? need.scaled(magnitude(term).typical / magnitudes_[node.id].typical) : need;
  }

  [[nodiscard]] Need of_base(Expr base, double exponent, Need need) const {
    // A root is steep at 0, and that is where a difference loses its digits.
    if (exponent < 0 || (exponent < (magnitude(base).spans_decades ? 0.5 : 1))) need |= {.small = Small::each};
    return need;
  }

  void pass_through_map(const Node& node, Need need) {
    if (!is_linear(node) && node.scalar != Scalar::div && node.scalar != Scalar::cast) {
      need.offsets = need.is_rescaled = false;
      need.is_complemented = need.is_complemented && (node.scalar == Scalar::min || node.scalar == Scalar::max);
    }
    const Expr x = node.input(0);
    const Need digits = {need.near, need.far};
    const Need index = {std::max(magnitude(x).typical, intolerable), need.far == unbounded ? unbounded : 0};
    switch (node.scalar) {
      case Scalar::add:
      case Scalar::sub:
      case Scalar::min:
      case Scalar::max:
      case Scalar::select:
        for (const Expr term : node.inputs) ask(term, of_term(node, term, need));
        return;
      case Scalar::div:
        ask(x, need);
        ask(x, {.is_rescaled = magnitude(node.input(1)).spans_decades && !has_floor(node.input(1))});
        return ask(node.input(1), need.with(std::max(need.small, Small::each)));
      case Scalar::pow:
        ask(node.input(1), digits);
        return ask(x, of_base(x, uniform_value(node.input(1)).value_or(1), need));
      case Scalar::sqrt:
      case Scalar::rsqrt:
        return ask(x, of_base(x, node.scalar == Scalar::sqrt ? 0.5 : -0.5, need));
      case Scalar::log:
        return ask(x, digits.with(Small::each_in_decibels));
      case Scalar::atan:  // of a quotient, it is a phase
        if (x.is(Scalar::div)) ask(x->input(0), {.small = Small::each});
        return ask(x, need);
      case Scalar::asin:
      case Scalar::acos:
      case Scalar::atanh:
      case Scalar::acosh:
      case Scalar::tan:
        return ask(x, digits.with(Small::each));
      case Scalar::sin:
      case Scalar::cos:
        return ask(x, {.near = std::max(need.near, 1.0) * magnitude(x).typical, .far = need.far, .is_phase = true});
      case Scalar::mod:
      case Scalar::fmod: {
        const double turns = magnitude(x).typical / magnitude(node.input(1)).typical;
        return ask(x, Need{std::max(need.near, 1.0), need.far, {}, need.is_phase}.scaled(std::max(turns, 1.0)));
      }
      case Scalar::floor:
      case Scalar::ceil:
        return ask(x, index);
      case Scalar::cast:
        // Narrower integers are codes, pixels or samples of sound, and one step more or less does them no harm.
        return ask(x, is_integer(node.type().element) && bit_width(node.type().element) >= 32 ? index : need);
      case Scalar::equal:
      case Scalar::less:
      case Scalar::less_equal:
        for (const Expr side : node.inputs) {
          const Expr other = beside(node, side);
          ask(side,
              {.small = Small::all_together, .offsets = is_weight(other) && magnitude(other).typical > tolerable});
        }
        return;
      case Scalar::sigmoid:
      case Scalar::tanh:
      case Scalar::erf:
        return ask(x, digits.scaled(0.25));
      case Scalar::exp:
      case Scalar::softplus:
        return ask(x, digits);
      default:
        for (const Expr input : node.inputs) ask(input, need);
    }
  }

  void pass_through_dynamic(const Node& node, Need need) {
    if (node.graphs.empty()) {
      if (node.op == Op::Deferred) need |= of_unseen_readers;
      for (const Expr input : node.inputs) ask(input, need);
      return;
    }
    const std::size_t conditions = node.op == Op::Loop ? 1 : 0;
    const auto carried = static_cast<std::size_t>(node.op == Op::Loop ? node.attributes.integer("carried") : 0);
    for (const GraphPtr& graph : node.graphs) {
      std::unique_ptr<Analysis>& inner = inner_[graph.get()];
      if (!inner) inner = std::make_unique<Analysis>(*graph);
      const auto of_input = [&](std::size_t i) { return inner->need_of(graph->inputs()[i].value); };
      std::vector<Need> outputs(conditions);
      outputs.insert(outputs.end(), needs_[node.id].begin(), needs_[node.id].end());
      inner->visit(outputs);
      for (std::size_t i = 1; i <= carried; ++i) {
        outputs[i] |= of_input(i);
        if (is_linear_recurrence(graph->outputs()[i].value, graph->inputs()[i].value))
          outputs[i] |= {.far = intolerable};
        // What is carried into a sine is a running sum.
        if (outputs[i].is_phase && graph->outputs()[i].value.is(Scalar::add)) outputs[i].far = unbounded;
      }
      inner->visit(outputs);
      for (std::size_t i = conditions; i < graph->inputs().size(); ++i) ask(node.input(i + 1), of_input(i));
    }
  }

  const Graph& graph_;
  std::vector<Magnitude> magnitudes_;
  std::vector<bool> is_marked_;           // sensitive whatever its needs are
  std::vector<std::vector<Need>> needs_;  // by node and result
  std::unordered_map<const Graph*, std::unique_ptr<Analysis>> inner_;
  int visits_ = 0;
};

}  // namespace

std::unordered_set<const Node*> find_sensitive_nodes(const Graph& graph, bool is_fragment) {
  Analysis analysis(graph);
  analysis.visit(std::vector(graph.outputs().size(), is_fragment ? of_unseen_readers : of_callers));
  std::unordered_set<const Node*> found;
  analysis.collect(found);
  return found;
}

}  // namespace propfan::passes
