// The nodes that observe, and the choice of tensors for calibration.
#include "passes/precision/observe.h"

#include <algorithm>

#include "core/types.h"
#include "passes/match.h"
#include "passes/precision/fragments.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// A MatMul reads it as its left operand, so that its channels can be smoothed.
bool has_channels(Expr x, const Uses& uses) {
  return std::ranges::any_of(uses.readers(*x.node), [&](const Node* reader) {
    return reader->op == Op::MatMul && is_plain_product(*reader) && reader->input(0) == x && x.dim(-1).is_constant();
  });
}

/// One value for each name; values that share one have the same elements in another order.
std::map<std::string, Expr> values_by_name(const Graph& graph) {
  const Uses uses(graph);
  std::map<std::string, Expr> values;
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::Constant || node->op == Op::Broadcast) continue;
    for (const Expr x : node->results()) {
      const std::string& name = node->names[x.index];
      if (name.empty() || !x.type().is_tensor() || !is_float(x.element())) continue;
      if (!values.contains(name) || has_channels(x, uses)) values[name] = x;
    }
  }
  return values;
}

}  // namespace

Expr observe(Expr x, Expr shown, const Site& site, std::int64_t channels) {
  Attributes attributes;
  attributes.set_text("name", "observe").set_text("tensor", site.tensor).set_text("node", site.node);
  return x.graph().add_typed(Op::Host, {x, shown}, attributes.set_int("channels", channels), {x.type()}).result();
}

bool is_observation(const Node& node) { return node.op == Op::Host && node.attributes.text("name") == "observe"; }

Site observed_site(const Node& node) { return {node.attributes.text("tensor"), node.attributes.text("node")}; }

std::size_t observed_channels(const Node& node) {
  return static_cast<std::size_t>(node.attributes.integer("channels"));
}

GraphPtr observe_tensors(const Graph& graph) {
  const std::map<std::string, Expr> chosen = values_by_name(graph);
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    Exprs results;
    if (node.op == Op::Deferred) {
      FragmentPlan plan = FragmentPlan::of(node);
      plan.watch = FragmentPlan::Watch::tensors;
      results = plan.attach(rewriter, node);
    } else {
      results = rewriter.copy(node, rewriter.inputs(node));
    }
    for (const Expr old : node.results()) {
      const auto found = chosen.find(node.names[old.index]);
      if (found == chosen.end() || found->second != old) continue;
      Expr& x = results[old.index];
      x = observe(x, x, {found->first, {}}, has_channels(old, rewriter.uses()) ? old.dim(-1).constant() : 0);
    }
    return results;
  };
  return rewrite(graph, {.rule = rule, .subgraph = observe_tensors});
}

}  // namespace propfan::passes
