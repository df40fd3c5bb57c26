// Wraps each region that passes/fuse/regions.h finds into a Fused node.
#include <algorithm>
#include <unordered_map>

#include "passes/fuse/regions.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Copies a region depth first from its root, so that equal regions give equal bodies wherever they are.
class RegionBuilder {
 public:
  RegionBuilder(const Rewriter& rewriter, const std::vector<Placement>& placements)
      : rewriter_(rewriter), placements_(placements), body_(std::make_shared<Graph>()) {
    body_->reserve_symbols(rewriter.graph().symbol_count());
  }

  Exprs build(const Node& root) {
    body_->add_output("", copy(root));
    Attributes attributes;
    attributes.set_text("form", form_);
    return rewriter_.graph().add_typed(Op::Fused, inputs_, attributes, root.types, {body_}).results();
  }

 private:
  Expr copy(const Node& node) {
    Exprs operands;
    operands.reserve(node.inputs.size());
    for (const Expr input : node.inputs) operands.push_back(operand(input));
    if (node.op == Op::Reduce) form_ = reduces_rows(node) ? "row" : "reduce";
    if (node.op == Op::Norm) form_ = "norm";
    body_->current_sources = node.sources;
    return body_->add(node.op, std::move(operands), node.attributes).result();
  }

  Expr operand(Expr x) {
    const std::int64_t key = (std::int64_t{x->id} << 32) + x.index;
    if (const auto found = values_.find(key); found != values_.end()) return found->second;
    Expr value;
    if (placements_[x->id].inlined || is_literal(x)) {
      value = copy(*x.node);
    } else {
      inputs_.push_back(rewriter_[x]);
      value = body_->add_input("", x.type());
    }
    return values_[key] = value;
  }

  const Rewriter& rewriter_;
  const std::vector<Placement>& placements_;
  GraphPtr body_;
  Exprs inputs_;
  std::unordered_map<std::int64_t, Expr> values_;
  const char* form_ = "element";
};

bool is_wide_concat(const Node* node) { return node->op == Op::Concat && node->inputs.size() > most_region_inputs; }

/// Makes a tree of each Concat that has more parts than a region has inputs.
GraphPtr split_wide_concats(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (!is_wide_concat(&node)) return Expr{};
    Exprs parts = rewriter.inputs(node);
    while (parts.size() > 1) {
      Exprs groups;
      for (std::size_t first = 0; first < parts.size(); first += most_region_inputs) {
        const auto group = std::span(parts).subspan(first, std::min(most_region_inputs, parts.size() - first));
        groups.push_back(rewriter.graph().add(Op::Concat, {group.begin(), group.end()}, node.attributes).result());
      }
      parts = std::move(groups);
    }
    return parts[0];
  });
}

}  // namespace

GraphPtr fuse_regions(const Graph& graph, const FusionRules& rules) {
  if (std::ranges::any_of(graph.nodes(), is_wide_concat)) return fuse_regions(*split_wide_concats(graph), rules);
  const std::vector<Placement> placements = place_nodes(graph, rules);
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    const Placement& placement = placements[node.id];
    if (placement.root) return RegionBuilder(rewriter, placements).build(node);
    return placement.inlined ? Exprs{Expr{}} : Exprs{};
  };
  return rewrite(graph, {.rule = rule});
}

}  // namespace propfan::passes
