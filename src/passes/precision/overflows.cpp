// Takes float16 values of a portable graph back to float32.
#include "passes/precision/overflows.h"

#include <algorithm>
#include <limits>

#include "core/types.h"
#include "passes/match.h"
#include "passes/precision/fragments.h"
#include "passes/precision/magnitudes.h"
#include "passes/precision/observe.h"
#include "passes/quantise/quantised_weights.h"

namespace propfan::passes {

using namespace ir;

namespace {

bool is_float16(Expr x) { return x && x.type().is_tensor() && x.element() == DataType::float16; }

void add_halves(const Graph& graph, std::set<std::string>& found) {
  for (const Node* node : graph.nodes()) {
    for (const GraphPtr& inner : node->graphs) add_halves(*inner, found);
    if (node->inputs.empty() || !node->graphs.empty()) continue;
    if (std::ranges::any_of(node->inputs, is_float16) || std::ranges::any_of(node->results(), is_float16)) {
      found.insert(node->sources.begin(), node->sources.end());
    }
  }
}

/// Whether large operands say nothing of the result's size.
bool starts_afresh(const Node& node) {
  const Expr x = node.result();
  return is_product(node) || x.is(Op::Norm) || (x.is(Op::Softmax) && !node.attributes.flag("log")) ||
         x.is(Scalar::sigmoid) || x.is(Scalar::tanh) || x.is(Scalar::erf) || x.is(Scalar::relu6);
}

bool are_weights(Expr x) { return tensor_of(x.is(Op::Transpose) ? x->input(0) : x) || match_quantised_weights(x); }

Expr greatest_magnitude(Expr x) {
  const Expr magnitudes = reshape(map(Scalar::abs, x), {product(x.shape())});
  const Expr is_finite = magnitudes < std::numeric_limits<double>::infinity();
  return reduce(select(is_finite, magnitudes, scalar_like(x, 0)), {0}, "max", false);
}

/// By node id: whether it lies between the two products of attention, where a device stores nothing.
std::vector<bool> find_scores(const Graph& graph) {
  const auto passes_on = [](const Node& node) { return node.op == Op::Map || is_movement(node.op); };
  std::vector<bool> before(graph.nodes().size());
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    if (node.op != Op::Softmax && !(before[node.id] && passes_on(node))) continue;
    for (const Expr input : node.inputs) before[input->id] = true;
  }
  std::vector<bool> scores(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    const bool follows = (passes_on(*node) || node->op == Op::Softmax) &&
                         std::ranges::any_of(node->inputs, [&](Expr x) { return scores[x->id]; });
    scores[node->id] = follows || (node->op == Op::MatMul && before[node->id] && node->input(1).rank() > 2);
  }
  return scores;
}

class Widener {
 public:
  /// With null for `sites` it widens all, to measure it.
  Widener(const Sites* sites, const std::set<std::string>& model_halves) : sites_(sites), model_halves_(model_halves) {}

  GraphPtr run(const Graph& graph) {
    const std::vector<bool> scores = sites_ ? std::vector<bool>{} : find_scores(graph);
    const Rule rule = [&](Rewriter& rewriter, const Node& node) {
      Exprs results = convert(rewriter, node);
      if (!sites_ && can_overflow(node) && !scores[node.id]) {
        results[0] = observe(results[0], greatest_magnitude(results[0]), Site::of(node));
      }
      return results;
    };
    return rewrite(
        graph, {.rule = rule, .subgraph = [&](const Graph& inner) { return run(inner); }, .output = restore_output});
  }

  /// Narrows `sites` down to those that are not in the graph, and so must be in a fragment if anywhere.
  void find_strangers(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      for (const GraphPtr& inner : node->graphs) find_strangers(*inner);
      if (is_narrowed(*node)) std::erase_if(strangers, [&](const Site& site) { return site.matches(*node); });
    }
  }

  Sites strangers;
  bool has_changed = false;

 private:
  [[nodiscard]] bool is_the_models(const Node& node) const {
    return is_dynamic(node.op) || node.result().is(Scalar::bitcast) || stands_only_for(node, model_halves_);
  }

  [[nodiscard]] bool is_narrowed(const Node& node) const {
    return !node.inputs.empty() && !is_the_models(node) && is_float16(node.result());
  }

  /// Other nodes give nothing larger than they get.
  [[nodiscard]] bool can_overflow(const Node& node) const {
    if (!is_narrowed(node)) return false;
    const Expr x = node.result();
    return is_product(node) || x.is(Op::Norm) || x.is(Scalar::add) || x.is(Scalar::sub) || x.is(Scalar::mul) ||
           (x.is(Scalar::cast) && size_of(node.input(0).element()) > 1);
  }

  [[nodiscard]] bool is_chosen(const Node& node) const {
    if (!sites_) return can_overflow(node);
    return is_narrowed(node) && std::ranges::any_of(*sites_, [&](const Site& site) { return site.matches(node); });
  }

  Exprs convert(Rewriter& rewriter, const Node& node) {
    if (node.inputs.empty() && node.op != Op::Deferred) return {};
    if (node.op == Op::Deferred) return convert_fragment(rewriter, node);
    const auto is_widened = [&](Expr old) { return is_float16(old) && !is_float16(rewriter[old]); };
    const bool chosen = is_chosen(node);
    if (is_the_models(node) || (!chosen && std::ranges::none_of(node.inputs, is_widened))) {
      return copy_with_old_types(rewriter, node);
    }
    has_changed = true;
    Exprs inputs = rewriter.inputs(node);
    if (!sites_ && inputs.size() == 2 && is_product(node) && are_weights(inputs[1])) {
      // This needs no wide copy of the weights, and its digits are enough for a range.
      const Expr x = cast(inputs[0], DataType::float32);
      const Expr scale = map(Scalar::max, greatest_magnitude(x), std::numeric_limits<float>::min());
      return {cast(rewriter.copy(node, {cast(x / scale, DataType::float16), inputs[1]})[0], DataType::float32) * scale};
    }
    for (Expr& input : inputs) {
      if (!is_float16(input)) continue;
      // What is multiplied by a huge number is often tiny, and has underflowed on its way here.
      const bool was_narrowed = input.is(Scalar::cast) && !stands_only_for(*input.node, model_halves_);
      input = cast(was_narrowed ? input->input(0) : input, DataType::float32);
    }
    if (node.result().is(Scalar::cast) && is_float16(node.result())) return {cast(inputs[0], DataType::float32)};
    Exprs results = rewriter.copy(node, std::move(inputs));
    if (sites_ && !chosen && starts_afresh(node)) results[0] = cast(results[0], node.type().element);
    return results;
  }

  Exprs convert_fragment(Rewriter& rewriter, const Node& node) {
    FragmentPlan plan = FragmentPlan::of(node);
    if (!has_float16(plan.precision.precision)) return copy_with_old_types(rewriter, node);
    const std::size_t before = plan.wide.size();
    plan.wide.insert(strangers.begin(), strangers.end());
    has_changed = has_changed || plan.wide.size() != before;
    if (!sites_) plan.watch = FragmentPlan::Watch::ranges;
    return plan.attach(rewriter, node);
  }

  const Sites* sites_;
  const std::set<std::string>& model_halves_;
};

}  // namespace

std::set<std::string> find_model_halves(const Graph& imported) {
  std::set<std::string> found;
  add_halves(imported, found);
  return found;
}

GraphPtr widen_overflows(const Graph& graph, const Sites& sites, const std::set<std::string>& model_halves) {
  Widener widener(&sites, model_halves);
  widener.strangers = sites;
  widener.find_strangers(graph);
  GraphPtr result = widener.run(graph);
  return widener.has_changed ? result : nullptr;
}

GraphPtr measure_ranges(const Graph& graph, const std::set<std::string>& model_halves) {
  return Widener(nullptr, model_halves).run(graph);
}

}  // namespace propfan::passes
