// Lowers a graph's nodes in order, and keeps what is deferred as small as the unknown is.
#include "onnx/worklist.h"

#include <algorithm>

#include "onnx/deferred.h"

namespace propfan::onnx {
namespace {

/// Each case of an If compiles its own copy of the nodes, and may pack its own copy of their weights. Beyond these, for
/// all further copies together, the nodes are deferred, so that only the case which runs is paid for.
constexpr std::size_t most_copied_nodes = 1024;
constexpr std::size_t most_copied_bytes = std::size_t{64} << 20U;

bool reads_any(const NodeDef& node, const std::unordered_set<std::string>& names) {
  return !names.empty() && std::ranges::any_of(node.reads(), [&](const auto& name) { return names.contains(name); });
}

bool hides_rank(const Scope& scope, const NodeDef& node) {
  return std::ranges::any_of(scope.find(node.outputs),
                             [](Expr result) { return result && result.type().kind == ir::Type::Kind::unranked; });
}

/// A vector of integers may be a shape, whose length is a rank.
bool have_same_rank(const ir::Type& a, const ir::Type& b) {
  if (a.element == DataType::int64 && a.shape.size() == 1 && is_static(a.shape)) return a.shape == b.shape;
  return a.shape.size() == b.shape.size();
}

}  // namespace

Worklist::Rehearsal::Rehearsal(const Scope& outer) : outer_(outer), scope_(outer.nested(graph_)) {
  scope_.group_levels_ = 0;
  scope_.output_types_ = outer.output_types_;
}

void Worklist::Rehearsal::bind(const Initializer& constant) {
  scope_.bind(constant.name, ir::constant(graph_, constant.tensor));
}

void Worklist::Rehearsal::lower(const NodeDef& node) {
  for (const std::string& name : node.reads()) {
    const auto outer = outer_.values_.find(name);
    if (outer == outer_.values_.end() || scope_.values_.contains(name)) continue;
    scope_.bind(name, stand_in_for(outer->second, graph_));
  }
  scope_.lower_node(node);
}

Worklist::Worklist(Scope& scope, const GraphDef& definition) : scope_(scope), definition_(definition) {
  for (const NodeDef& node : definition.nodes) pending_.push_back(&node);
}

void Worklist::lower_all() {
  while (!pending_.empty()) {
    const NodeDef& node = *pending_.front();
    pending_.pop_front();
    if (!lower_or_hold(node) || scope_.group_levels() == 0 || !hides_rank(scope_, node)) continue;
    const std::vector<RankCase> cases = rank_cases(scope_, node, unused_name("case"));
    if (!cases.empty()) follow(node, cases);
  }
  if (!held_.empty()) defer_held();
}

bool Worklist::lower_or_hold(const NodeDef& node) {
  try {
    if (!reads_any(node, held_results_)) {
      scope_.lower_node(node);
      return true;
    }
  } catch (const Defer&) {  // NOLINT(bugprone-empty-catch): it lacks a type, so it is held
  }
  held_.push_back(&node);
  held_results_.insert(node.outputs.begin(), node.outputs.end());
  return false;
}

void Worklist::defer_held() {
  Rehearsal rehearsal(scope_);
  for (const NodeDef* node : held_) rehearsal.lower(*node);
  std::vector<std::string> outputs;
  std::vector<ir::Type> types;
  for (const ValueDef& output : definition_.outputs) {
    if (output.name.empty() || held_results_.erase(output.name) == 0) continue;
    outputs.push_back(output.name);
    types.push_back(make_type(scope_.graph(), declare_type(rehearsal.type(output.name))));
  }
  scope_.bind_results(outputs, defer_together(scope_, held_, outputs, std::move(types)));
}

void Worklist::follow(const NodeDef& node, const std::vector<RankCase>& cases) {
  Fork fork{node};
  for (const RankCase& one : cases) fork.trials.emplace_back(one, scope_).rehearsal.bind(one.setting);
  bool is_followed = try_in_each_case(fork, nullptr);
  while (is_followed && fork.trials.size() > 1 && !pending_.empty() && place_of(*pending_.front()) <= fork.horizon) {
    const NodeDef& next = *pending_.front();
    pending_.pop_front();
    if (!reads_any(next, fork.results)) {
      lower_or_hold(next);
      continue;
    }
    fork.followers.push_back(&next);
    is_followed = !reads_any(next, held_results_) && try_in_each_case(fork, &next);
  }
  if (is_followed) return lower_followed(fork);
  // A Deferred Squeeze would be compiled again for each shape.
  if (node.op_type != "If") lower_as_if(cases, {}, node.outputs);
  put_back(fork.followers);
}

bool Worklist::try_in_each_case(Fork& fork, const NodeDef* follower) {
  for (auto trial = fork.trials.begin(); trial != fork.trials.end();) {
    try {
      trial->rehearsal.lower(follower != nullptr ? *follower : trial->rank_case.node);
      ++trial;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::unsupported) return false;
      if (error.code() != ErrorCode::invalid_model) throw;
      std::string message = text("its result has a rank that does not fit what follows: {}", error.what());
      std::erase(message, '{');
      fork.misfits.push_back({1 - trial->rank_case.condition, message, {}, scope_.source_of(fork.node)});
      trial = fork.trials.erase(trial);
    }
  }
  if (fork.trials.empty()) return false;
  for (const std::string& name : (follower != nullptr ? *follower : fork.node).outputs) {
    if (name.empty()) continue;
    fork.results.insert(name);
    const ir::Type& first = fork.trials.front().rehearsal.type(name);
    for (const Trial& trial : fork.trials) {
      const ir::Type& type = trial.rehearsal.type(name);
      if (!type.is_tensor() && fork.trials.size() > 1) return false;
      if (!have_same_rank(first, type) || !have_same_rank(type, first)) {
        fork.horizon = std::max(fork.horizon, last_uses().at(name));
      }
    }
  }
  return true;
}

void Worklist::lower_followed(const Fork& fork) {
  for (const ir::Requirement& misfit : fork.misfits) scope_.graph().require(misfit);
  std::vector<RankCase> cases;
  for (const Trial& trial : fork.trials) cases.push_back(trial.rank_case);
  if (cases.size() == 1) {
    scope_.bind(cases[0].setting.name, ir::constant(scope_.graph(), cases[0].setting.tensor));
    scope_.lower_node(cases[0].node);
    scope_.values_.erase(cases[0].setting.name);
    return put_back(fork.followers);
  }

  const std::size_t end = place_of(fork.followers.empty() ? fork.node : *fork.followers.back());
  const auto add_needed_later = [&](const NodeDef& node, std::vector<std::string>& names) {
    std::ranges::copy_if(node.outputs, std::back_inserter(names), [&](const std::string& name) {
      return !name.empty() && (last_uses().at(name) > end || scope_.output_types_.contains(name));
    });
  };
  std::vector<std::string> outputs;
  std::size_t bytes = 0;
  for (const NodeDef* node : fork.followers) {
    add_needed_later(*node, outputs);
    for (const std::string& name : node->reads()) {
      const Expr value = fork.results.contains(name) ? Expr{} : scope_.find(name);
      if (value.is(ir::Op::Constant)) bytes += value->attributes.tensor("value").bytes();
    }
  }
  const std::size_t copies = cases.size() - 1;
  if (copies * fork.followers.size() <= most_copied_nodes && copies * bytes <= most_copied_bytes) {
    add_needed_later(fork.node, outputs);
    return lower_as_if(cases, fork.followers, outputs);
  }

  lower_as_if(cases, {}, fork.node.outputs);
  std::vector<ir::Type> types;
  for (const std::string& name : outputs) {
    TypeDef common = declare_type(fork.trials.front().rehearsal.type(name));
    for (const Trial& trial : fork.trials) {
      const Shape shape = declare_type(trial.rehearsal.type(name)).shape;
      if (shape.size() != common.shape.size()) common.kind = ir::Type::Kind::unranked;
      for (std::size_t axis = 0; axis < std::min(shape.size(), common.shape.size()); ++axis) {
        if (shape[axis] != common.shape[axis]) common.shape[axis] = -1;
      }
    }
    types.push_back(make_type(scope_.graph(), common));
  }
  scope_.bind_results(outputs, defer_together(scope_, fork.followers, outputs, std::move(types)));
}

void Worklist::lower_as_if(std::span<const RankCase> cases, const Nodes& followers,
                           const std::vector<std::string>& outputs) {
  if (outputs.empty()) return;
  std::vector<std::string> conditions;
  for (const RankCase& one : cases.first(cases.size() - 1)) {
    const std::string& name = conditions.emplace_back(unused_name("is_case"));
    scope_.bind(name, ir::dim_scalar(scope_.graph(), one.condition, DataType::boolean));
  }
  scope_.lower_node(branch_on(cases, conditions, followers, outputs));
  for (const std::string& name : conditions) scope_.values_.erase(name);
}

void Worklist::put_back(const Nodes& nodes) { pending_.insert(pending_.begin(), nodes.begin(), nodes.end()); }

std::size_t Worklist::place_of(const NodeDef& node) const {
  return static_cast<std::size_t>(&node - definition_.nodes.data());
}

const std::unordered_map<std::string, std::size_t>& Worklist::last_uses() {
  if (!last_uses_.empty()) return last_uses_;
  for (const NodeDef& node : definition_.nodes) {
    for (const std::string& name : node.reads()) last_uses_[name] = place_of(node);
    for (const std::string& name : node.outputs) last_uses_[name] = place_of(node);
  }
  return last_uses_;
}

std::string Worklist::unused_name(std::string name) {
  while (scope_.values_.contains(name) || last_uses().contains(name)) name += '_';
  return name;
}

}  // namespace propfan::onnx
