// Lists a node's ranks, and writes the If that takes each of them on its own.
#include "onnx/rank_cases.h"

#include <algorithm>

#include "onnx/custom.h"

namespace propfan::onnx {
namespace {

/// Each doubles the cases of a Squeeze.
constexpr std::size_t most_open_axes = 3;

std::vector<RankCase> cases_of_if(const Scope& scope, const NodeDef& node, const ir::Node& lowered,
                                  const std::string& setting) {
  const Expr condition = scope.find(node.inputs.at(0));
  const std::optional<Dims> known = condition.type().is_tensor() ? known_values(condition) : std::nullopt;
  if (!known || known->size() != 1 || known->front().is_constant()) return {};
  for (const ir::GraphPtr& branch : lowered.graphs) {
    const auto has_rank = [](const ir::Port& port) { return port.value.type().is_tensor(); };
    if (!std::ranges::all_of(branch->outputs(), has_rank)) return {};
  }
  NodeDef settled = node;
  settled.inputs[0] = setting;
  const Dim is_false = equal(known->front(), 0);
  return {{1 - is_false, settled, {setting, make_integers(DataType::boolean, {}, {1})}},
          {is_false, settled, {setting, make_integers(DataType::boolean, {}, {0})}}};
}

std::vector<RankCase> cases_of_squeeze(const Scope& scope, const NodeDef& node, const std::string& setting) {
  const Expr x = scope.find(node.inputs.at(0));
  const bool has_axes = node.find("axes") != nullptr || (node.inputs.size() > 1 && !node.inputs[1].empty());
  if (has_axes || !x.type().is_tensor()) return {};
  std::vector<std::pair<Dim, Ints>> choices = {{1, {}}};
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim is_one = equal(x.dim(axis), 1);
    std::vector<std::pair<Dim, Ints>> next;
    for (auto& [condition, axes] : choices) {
      if (is_one != 1) next.emplace_back(condition * (1 - is_one), axes);
      axes.push_back(axis);
      if (is_one != 0) next.emplace_back(condition * is_one, axes);
    }
    choices = std::move(next);
    if (choices.size() > 1U << most_open_axes) return {};
  }
  std::vector<RankCase> cases;
  for (const auto& [condition, axes] : choices) {
    NodeDef settled = node;
    settled.inputs.resize(1);
    if (axes.empty()) {
      settled.op_type = "Identity";
    } else if (scope.opsets().at("") < 13) {
      settled.attributes.push_back({"axes", axes});
    } else {
      settled.inputs.push_back(setting);
    }
    cases.push_back({condition, settled, {setting, make_integers(DataType::int64, {std::ssize(axes)}, axes)}});
  }
  return cases;
}

GraphDefPtr linked(GraphDef graph, const std::vector<std::string>& outputs) {
  for (const std::string& name : outputs) graph.outputs.push_back({name});
  graph.link();
  return std::make_shared<const GraphDef>(std::move(graph));
}

GraphDefPtr branch_for(const RankCase& one, const std::vector<const NodeDef*>& followers,
                       const std::vector<std::string>& outputs) {
  GraphDef graph;
  graph.initializers = {one.setting};
  graph.nodes = {one.node};
  for (const NodeDef* node : followers) graph.nodes.push_back(*node);
  return linked(std::move(graph), outputs);
}

}  // namespace

std::vector<RankCase> rank_cases(const Scope& scope, const NodeDef& node, const std::string& setting) {
  const bool is_standard =
      scope.import().find_function(node) == nullptr && !eval::find_custom(node.domain, node.op_type);
  if (!node.domain.empty() || !is_standard) return {};
  for (const Expr result : scope.find(node.outputs)) {
    if (!result || result.type().kind != ir::Type::Kind::unranked) continue;
    if (node.op_type == "If" && result.is(ir::Op::If)) return cases_of_if(scope, node, *result.node, setting);
    if (node.op_type == "Squeeze" && result.is(ir::Op::Deferred)) return cases_of_squeeze(scope, node, setting);
  }
  return {};
}

NodeDef branch_on(std::span<const RankCase> cases, std::span<const std::string> conditions,
                  const std::vector<const NodeDef*>& followers, const std::vector<std::string>& outputs) {
  NodeDef node;
  node.name = cases[0].node.name;
  node.index = cases[0].node.index;
  node.op_type = "If";
  node.inputs = {conditions[0]};
  node.outputs = outputs;
  GraphDefPtr otherwise;
  if (cases.size() == 2) {
    otherwise = branch_for(cases[1], followers, outputs);
  } else {
    GraphDef rest;
    rest.nodes = {branch_on(cases.subspan(1), conditions.subspan(1), followers, outputs)};
    otherwise = linked(std::move(rest), outputs);
  }
  node.attributes = {{"then_branch", branch_for(cases[0], followers, outputs)}, {"else_branch", otherwise}};
  return node;
}

}  // namespace propfan::onnx
