// Chooses between float32 and a 16-bit type for each value, and writes the choice into the graph as casts.
//
// Half precision starts at the operands of matrix products and at embedding tables, and spreads forwards through the
// operations that cannot leave its range. Anything else is float32 until the next matrix operand. So is
// a node that is pinned, that its readers are sensitive to, or whose calibrated range is beyond float16.
#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>

#include "core/log.h"
#include "core/types.h"
#include "passes/match.h"
#include "passes/precision/centre_signals.h"
#include "passes/precision/fragments.h"
#include "passes/precision/magnitudes.h"
#include "passes/precision/precision.h"
#include "passes/precision/sensitivity.h"
#include "passes/precision/undo_promotion.h"
#include "passes/quantise/quantised_weights.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr double unbounded = std::numeric_limits<double>::infinity();
constexpr double largest_float16 = 65504;
constexpr double smallest_normal_float16 = 6.103515625e-5;
/// Larger terms are masks or offsets, and float16 has no fractions beside them.
constexpr double largest_term = 1024;
/// A factor up to this leaves a product in range; the square root of a model's width is one.
constexpr double largest_factor = 64;
/// Training has given up on a channel whose weights are smaller.
constexpr double smallest_live_weight = 1e-12;
constexpr std::int64_t smallest_table = 1024;

/// The ONNX nodes of the products that have a type of that kind, in subgraphs too.
void find_products(const Graph& graph, const std::function<bool(DataType)>& is_of_kind, std::set<std::string>& found) {
  for (const Node* node : products_of(graph)) {
    if (is_of_kind(node->type().element)) found.insert(node->sources.begin(), node->sources.end());
  }
}

/// Computes in float32 whatever the graph has in a 16-bit type other than `spared`, and leaves the plan to fragments.
GraphPtr widen(const Graph& graph, DataType spared, const PrecisionPlan& plan) {
  const auto is_narrow = [&](DataType type) { return is_half(type) && type != spared; };
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    if (node.op == Op::Deferred) return FragmentPlan{plan}.attach(rewriter, node);
    if (node.op == Op::Input || node.op == Op::Constant) return Exprs{};
    if (is_dynamic(node.op) || (node.op == Op::Map && node.scalar == Scalar::bitcast))
      return copy_with_old_types(rewriter, node);
    Exprs inputs = rewriter.inputs(node);
    for (Expr& input : inputs) {
      if (input && is_narrow(input.element())) input = cast(input, DataType::float32);
    }
    if (!node.attributes.has("type") || !is_narrow(node.attributes.type("type"))) return rewriter.copy(node, inputs);
    return Exprs{
        emit(rewriter.graph(), node.op, inputs, Attributes(node.attributes).set_type("type", DataType::float32))};
  };
  const auto enter = [&](const Graph& inner) { return widen(inner, spared, plan); };
  return fold_for_storage(*rewrite(graph, {.rule = rule, .subgraph = enter, .output = restore_output}));
}

/// What holds for a graph and all its subgraphs.
struct Choices {
  DataType half;
  const PrecisionPlan& plan;
  std::unordered_set<const Node*> sensitive;
  std::set<std::string> kept_by_author;       // ONNX nodes
  std::vector<std::string> overflowing = {};  // for the notice
};

/// Float16 has few digits left for such a weight.
bool is_tiny(double weight) { return weight > smallest_live_weight && weight < smallest_normal_float16 / 8; }

/// Whether it is a table of large terms, such as positions or ALiBi's, that would lose their fractions in `half`.
bool is_coarse_table(Expr term, DataType half) {
  constexpr double largest_error = 0.01;
  const Tensor* table = tensor_of(unbroadcast(term));
  if (!table || std::ranges::count_if(table->shape(), [](std::int64_t size) { return size > 1; }) < 2) return false;
  if (largest_finite(*table) <= 32) return false;
  return !std::ranges::equal(to_doubles(*table), to_doubles(table->converted(half)),
                             [](double a, double b) { return a == b || std::abs(a - b) <= largest_error; });
}

/// Whether the weights of one input channel all are tiny, or one is huge, as they are for a quantity in odd units.
bool has_extreme_channel(const Node& node) {
  const Tensor* weights = node.op == Op::Attention ? nullptr : tensor_of(node.input(1));
  if (!weights || weights->type() != DataType::float32 || weights->size() == 0) return false;
  const Shape& shape = weights->shape();
  const std::int64_t run = node.op == Op::MatMul ? shape.back() : 1;
  std::vector<float> largest(node.op == Op::MatMul ? shape[shape.size() - 2] : shape.back());
  for (std::int64_t i = 0; i < weights->size(); i += run) {
    float& of_channel = largest[i / run % largest.size()];
    for (const float weight : std::span(weights->data<float>() + i, run))
      of_channel = std::max(of_channel, std::abs(weight));
  }
  return std::ranges::any_of(largest, [](float weight) { return weight > largest_term || is_tiny(weight); });
}

class Narrower {
 public:
  Narrower(const Graph& graph, Choices& choices)
      : graph_(graph), choices_(choices), half_(choices.half), plan_(choices.plan), facts_(graph.nodes().size()) {
    for (const Node* node : graph.nodes()) learn(*node);
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
      spread_overflow(**node);
      spread_joining(**node);
      if (is_product(**node) ? is_chosen_wide(**node) : !facts_[(*node)->id].feeds_matrix) continue;
      for (const Expr input : (*node)->inputs) {
        if (input && is_float(input.element())) facts_[input->id].feeds_matrix = true;
      }
    }
  }

  GraphPtr run() {
    const Rule rule = [&](Rewriter& rewriter, const Node& node) { return convert(rewriter, node); };
    const auto enter = [&](const Graph& inner) { return Narrower(inner, choices_).run(); };
    return rewrite(graph_, {.rule = rule, .subgraph = enter, .output = restore_output});
  }

 private:
  struct Facts {
    double bound = unbounded;  // of the magnitude of finite elements
    bool is_weight = false;    // elements of constants, perhaps moved or picked
    bool is_scalar = false;    // a weight that is one number
    bool has_data = false;     // depends on the elements of an input
    bool feeds_matrix = false;
    bool joins_data = false;  // it is added to other data, with nothing but weights and movement on the way
    bool is_measured = false;
    bool overflows = false;    // by its calibrated range
    bool is_unscaled = false;  // data that no product or norm has been applied to
  };

  /// A value with no range of its own, such as a product before its bias, is about as large as what it is added to.
  void spread_overflow(const Node& node) {
    if (!facts_[node.id].overflows || !(is_movement(node.op) || node.result().is(Scalar::add))) return;
    for (const Expr input : node.inputs) {
      Facts& facts = facts_[input->id];
      if (!facts.is_measured && facts.has_data) facts.overflows = true;
    }
  }

  void spread_joining(const Node& node) {
    const auto has_data = [&](Expr x) { return x && facts_[x->id].has_data; };
    const bool is_sum = node.result().is(Scalar::add) || node.result().is(Scalar::sub);
    const bool passes_on = is_sum || node.result().is(Scalar::mul) || is_movement(node.op);
    if (!(is_sum && std::ranges::all_of(node.inputs, has_data)) && !(passes_on && facts_[node.id].joins_data)) return;
    for (const Expr input : node.inputs) {
      if (input) facts_[input->id].joins_data = true;
    }
  }

  [[nodiscard]] bool is_chosen_wide(const Node& node) const {
    return plan_.of(node) == Precision::fp32 || choices_.sensitive.contains(&node) ||
           (is_product(node) && stands_only_for(node, choices_.kept_by_author));
  }

  /// For a node that could be half: whether it must not be.
  bool must_stay_wide(const Node& node) {
    const auto overflows = [&](Expr x) { return x && facts_[x->id].overflows; };
    if (overflows(node.result())) {
      const std::string name = node.names[0].empty() ? "the result of " + describe(node) : text("'{}'", node.names[0]);
      if (std::ranges::count(choices_.overflowing, name) == 0) choices_.overflowing.push_back(name);
      return true;
    }
    const auto operands = std::span(node.inputs).first(node.op == Op::Attention ? 3 : node.inputs.size());
    return is_chosen_wide(node) || underflows(node) || (is_product(node) && std::ranges::any_of(operands, overflows));
  }

  /// Whether tiny weights make the result tiny. That is harmless on a residual branch, as LayerScale starts out.
  [[nodiscard]] bool underflows(const Node& node) const {
    if (half_ != DataType::float16 || facts_[node.id].joins_data) return false;
    if (!node.result().is(Scalar::mul) && (!is_product(node) || node.op == Op::Attention)) return false;
    return std::ranges::any_of(node.inputs,
                               [&](Expr x) { return x && facts_[x->id].is_weight && is_tiny(facts_[x->id].bound); });
  }

  void learn(const Node& node) {
    Facts& facts = facts_[node.id];
    facts.has_data = node.op == Op::Input || node.op == Op::Random ||
                     std::ranges::any_of(node.inputs, [&](Expr x) { return x && facts_[x->id].has_data; });
    facts.is_unscaled = node.op == Op::Input ||
                        (!is_product(node) && node.op != Op::Norm &&
                         std::ranges::any_of(node.inputs, [&](Expr x) { return x && facts_[x->id].is_unscaled; }));
    const auto range = node.names.empty() ? plan_.calibration.end() : plan_.calibration.find(node.names[0]);
    facts.is_measured = range != plan_.calibration.end();
    facts.overflows = facts.is_measured && half_ == DataType::float16 &&
                      std::max(-range->second.low, range->second.high) > largest_measured;
    if (node.op == Op::Constant && node.type().element == DataType::float32) {
      facts.bound = largest_finite(*tensor_of(node.result()));
      facts.is_weight = true;
      facts.is_scalar = tensor_of(node.result())->size() == 1;
    } else if (node.op == Op::Dequantise && node.type().element == DataType::float32) {
      facts.bound = bound_of_weights(node);
      facts.is_weight = true;
    } else if (is_movement(node.op) || node.op == Op::Gather) {
      const auto parts = std::span(node.inputs).first(node.op == Op::Gather ? 1 : node.inputs.size());
      facts.bound = 0;
      for (const Expr part : parts) facts.bound = std::max(facts.bound, facts_[part->id].bound);
      facts.is_weight = std::ranges::all_of(parts, [&](Expr x) { return facts_[x->id].is_weight; });
      facts.is_scalar = parts.size() == 1 && facts_[parts[0]->id].is_scalar;
    } else if (node.op == Op::Softmax && !node.attributes.flag("log")) {
      facts.bound = 1;
    } else if (node.op == Op::Map) {
      facts.bound = bound_of_map(node);
    }
  }

  [[nodiscard]] double bound_of_map(const Node& node) const {
    const auto bound = [&](int index) { return facts_[node.input(index)->id].bound; };
    switch (node.scalar) {
      case Scalar::sigmoid:
      case Scalar::tanh:
      case Scalar::erf:
      case Scalar::sin:
      case Scalar::cos:
      case Scalar::sign:
        return 1;
      case Scalar::relu6:
        return 6;
      case Scalar::cast:
        return node.input(0).element() == DataType::boolean ? 1 : bound(0);
      case Scalar::relu: {
        // The weight of a linear interpolation is 1 less a distance.
        const Expr x = node.input(0);
        return x.is(Scalar::sub) && x->input(1).is(Scalar::abs) ? facts_[x->input(0)->id].bound : bound(0);
      }
      case Scalar::neg:
      case Scalar::abs:
        return bound(0);
      case Scalar::add:
      case Scalar::sub:
        return bound(0) + bound(1);
      case Scalar::mul:
        return bound(0) == 0 || bound(1) == 0 ? 0 : bound(0) * bound(1);
      case Scalar::min:  // a clip from 0
        if (node.input(0).is(Scalar::relu)) return bound(1);
        return node.input(1).is(Scalar::relu) ? bound(0) : std::max(bound(0), bound(1));
      default:
        return unbounded;
    }
  }

  /// Whether the result stays in range when the operands are in it.
  [[nodiscard]] bool is_tame(const Node& node) const {
    switch (node.op) {
      case Op::Reduce:
      case Op::Window:
        return node.attributes.text("op") != "add" && node.attributes.text("op") != "mul";
      case Op::Scatter:
        return node.attributes.text("op") == "assign";
      case Op::Gather:
      case Op::Sort:
      case Op::ArgReduce:
      case Op::Softmax:
        return true;
      case Op::Map:
        return is_tame_map(node);
      default:
        return is_movement(node.op);
    }
  }

  [[nodiscard]] bool is_tame_map(const Node& node) const {
    switch (node.scalar) {
      case Scalar::mul:
        return std::min(facts_[node.input(0)->id].bound, facts_[node.input(1)->id].bound) <= largest_factor;
      case Scalar::div:
        return std::abs(uniform_value(node.input(1)).value_or(0)) >= 1;
      case Scalar::add:
      case Scalar::sub:
      case Scalar::neg:
      case Scalar::abs:
      case Scalar::min:
      case Scalar::max:
      case Scalar::select:
      case Scalar::is_nan:
      case Scalar::relu:
      case Scalar::relu6:
      case Scalar::sigmoid:
      case Scalar::tanh:
      case Scalar::erf:
      case Scalar::softplus:
      case Scalar::gelu:
      case Scalar::gelu_tanh:
      case Scalar::silu:
      case Scalar::hard_swish:
        return true;
      default:
        return false;
    }
  }

  /// Whether a float32 operand can become half beside one that is. A small scalar, such as an epsilon, would vanish.
  [[nodiscard]] bool can_follow(Expr old) const {
    const Facts& facts = facts_[old->id];
    if (facts.is_scalar && facts.bound > 0 && facts.bound < smallest_normal_float16) return false;
    return facts.is_weight ? facts.bound <= largest_term : facts.bound <= 1 && old.is(Op::Broadcast);
  }

  /// A short product that no input feeds works on positions or sizes, which need all their digits. A long one projects
  /// their embeddings.
  [[nodiscard]] bool is_half_matrix(const Node& node) const {
    if (!facts_[node.id].has_data && (node.op != Op::MatMul || node.input(0).dim(-1).lower() < 128)) return false;
    if (half_ == DataType::float16 && facts_[node.input(0)->id].is_unscaled && has_extreme_channel(node)) return false;
    return std::ranges::none_of(std::span(node.inputs).first(node.op == Op::Attention ? 3 : 2), [&](Expr x) {
      return half_ == DataType::float16 && facts_[x->id].is_weight && facts_[x->id].bound > largest_float16;
    });
  }

  [[nodiscard]] bool is_half_table(const Node& node) const {
    const Tensor* table = node.op == Op::Gather ? tensor_of(node.input(0)) : nullptr;
    return table && table->size() >= smallest_table && facts_[node.id].feeds_matrix && can_follow(node.input(0));
  }

  /// Rounding a factor would put the same error into every element, and keeping one number in float32 costs nothing.
  [[nodiscard]] bool has_inexact_factor(const Node& node) const {
    if (!node.result().is(Scalar::mul) && !node.result().is(Scalar::div)) return false;
    return std::ranges::any_of(node.inputs, [&](Expr x) {
      const std::optional<double> number = uniform_value(x);
      return number && to_doubles(make_tensor(half_, {}, {*number}))[0] != *number;
    });
  }

  /// Converts a weight at its source, so that it is stored in the new type.
  Expr to_half(Rewriter& rewriter, Expr old) {
    const Expr value = rewriter[old];
    if (value.element() == half_ || !facts_[old->id].is_weight || old.is(Op::Constant)) return cast(value, half_);
    if (const auto found = halves_.find(old.node); found != halves_.end()) return found->second;
    Exprs inputs = rewriter.inputs(*old.node);
    if (old.is(Op::Dequantise)) {
      return emit(rewriter.graph(), old->op, inputs, Attributes(old->attributes).set_type("type", half_));
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (is_float(inputs[i].element())) inputs[i] = to_half(rewriter, old->inputs[i]);
    }
    return halves_[old.node] = rewriter.copy(*old.node, std::move(inputs))[0];
  }

  Exprs convert(Rewriter& rewriter, const Node& node) {
    if (node.inputs.empty()) return {};
    if (is_dynamic(node.op)) return copy_with_old_types(rewriter, node);
    Exprs inputs = rewriter.inputs(node);
    if (node.result().is(Scalar::cast)) {
      // An input that is given in half need not be widened first.
      const bool is_port = node.input(0).is(Op::Input) && inputs[0].element() == half_;
      return is_port && node.type().element == DataType::float32 ? inputs : Exprs{};
    }
    if (node.op == Op::Norm) {
      // A norm's result is small whatever went in, so half precision can start again here.
      const Expr result = rewriter.copy(node, inputs)[0];
      const bool fits =
          std::ranges::all_of(std::span(node.inputs).subspan(1), [&](Expr x) { return !x || can_follow(x); });
      if (node.type().element != DataType::float32) return {result};
      if (!fits || must_stay_wide(node)) return copy_with_old_types(rewriter, node);
      return {facts_[node.id].feeds_matrix && facts_[node.id].has_data ? cast(result, half_) : result};
    }

    std::vector<std::size_t> open;  // the operands whose type is to be chosen
    for (std::size_t i = 0; i < (node.op == Op::Attention ? 3 : inputs.size()); ++i) {
      if (inputs[i] && node.inputs[i].element() == DataType::float32) open.push_back(i);
    }
    const auto is_narrow = [&](std::size_t i) { return inputs[i].element() == half_; };
    const bool is_sum = node.result().is(Scalar::add) || node.result().is(Scalar::sub);
    const auto can_be_narrow = [&](std::size_t i) {
      return is_narrow(i) || (can_follow(node.inputs[i]) && !(is_sum && is_coarse_table(node.inputs[i], half_)));
    };
    const bool stays_half =
        is_tame(node) && std::ranges::any_of(open, is_narrow) && std::ranges::all_of(open, can_be_narrow);
    if (!(is_product(node) ? is_half_matrix(node) : stays_half || is_half_table(node)) || must_stay_wide(node))
      return copy_with_old_types(rewriter, node);
    if (has_inexact_factor(node)) return {cast(copy_with_old_types(rewriter, node)[0], half_)};
    for (const std::size_t i : open) inputs[i] = to_half(rewriter, node.inputs[i]);
    return rewriter.copy(node, std::move(inputs));
  }

  const Graph& graph_;
  Choices& choices_;
  DataType half_;
  const PrecisionPlan& plan_;
  std::vector<Facts> facts_;
  std::unordered_map<const Node*, Expr> halves_;
};

}  // namespace

GraphPtr assign_precision(const Graph& graph, const PrecisionPlan& plan) {
  const Precision precision = plan.precision;
  if (precision == Precision::model) return rewrite(graph, {});
  if (precision == Precision::fp32 || precision == Precision::tf32) return widen(graph, DataType::undefined, plan);
  const DataType half = precision == Precision::bf16 ? DataType::bfloat16 : DataType::float16;

  // An author who has put some products into 16 bits has kept the others out for a reason.
  std::set<std::string> in_half;
  std::set<std::string> in_other_half;
  std::set<std::string> kept;
  find_products(graph, [&](DataType type) { return type == half; }, in_half);
  find_products(graph, [&](DataType type) { return is_half(type) && type != half; }, in_other_half);
  if (!in_other_half.empty()) find_products(graph, [](DataType type) { return type == DataType::float32; }, kept);
  if (!in_half.empty() && in_other_half.empty()) return undo_promotion(*widen(graph, half, {}), half, plan);

  const GraphPtr wide =
      centre_signals(*widen(graph, half, plan), precision == Precision::int8 || precision == Precision::fp8);
  Choices choices{half, plan, find_sensitive_nodes(*wide, plan.is_for_fragment), std::move(kept)};
  GraphPtr result = Narrower(*wide, choices).run();
  if (!choices.overflowing.empty()) {
    log_at(Severity::notice, "these tensors would overflow float16, and stay float32: {}", join(choices.overflowing));
  }
  return result;
}

}  // namespace propfan::passes
