// Writes a plan into the attributes of a Deferred node, and follows it later.
#include "passes/precision/fragments.h"

#include "core/types.h"
#include "passes/match.h"
#include "passes/precision/observe.h"
#include "passes/precision/overflows.h"

namespace propfan::passes {

using namespace ir;

namespace {

void set_strings(Attributes& attributes, std::string_view name, const std::vector<std::string>& strings) {
  if (strings.empty()) return;
  const Tensor tensor(DataType::string, {std::ssize(strings)});
  std::ranges::copy(strings, tensor.data<std::string>());
  attributes.set_tensor(name, tensor);
}

/// A list whose length is a multiple of `group`, or none.
std::span<const std::string> strings_of(const Node& node, std::string_view name, std::int64_t group) {
  if (!node.attributes.has(name)) return {};
  const Tensor& tensor = node.attributes.tensor(name);
  if (tensor.type() != DataType::string || tensor.size() % group != 0) {
    fail(ErrorCode::invalid_engine, "the attribute '{}' of a deferred node is damaged", name);
  }
  return {tensor.data<std::string>(), static_cast<std::size_t>(tensor.size())};
}

Calibration calibration_of(const Node& node) {
  const std::span<const std::string> names = strings_of(node, "calibrated", 1);
  if (names.empty()) return {};
  const Tensor& ends = node.attributes.tensor("ranges");
  if (ends.type() != DataType::float32 || ends.size() != 2 * std::ssize(names)) {
    fail(ErrorCode::invalid_engine, "the attribute 'ranges' of a deferred node is damaged");
  }
  Calibration calibration;
  for (std::size_t i = 0; i < names.size(); ++i) {
    calibration[names[i]] = {ends.data<float>()[2 * i], ends.data<float>()[2 * i + 1]};
  }
  return calibration;
}

}  // namespace

FragmentPlan FragmentPlan::of(const Node& deferred) {
  FragmentPlan plan;
  const Attributes& attributes = deferred.attributes;
  if (attributes.has("precision")) plan.precision.precision = parse_precision(attributes.text("precision"));
  if (attributes.has("watch")) plan.watch = static_cast<Watch>(attributes.integer("watch"));
  plan.precision.calibration = calibration_of(deferred);
  plan.precision.is_for_fragment = true;
  const std::span<const std::string> pins = strings_of(deferred, "pins", 2);
  for (std::size_t i = 0; i < pins.size(); i += 2)
    plan.precision.node_precisions[pins[i]] = parse_precision(pins[i + 1]);
  const std::span<const std::string> wide = strings_of(deferred, "wide", 2);
  for (std::size_t i = 0; i < wide.size(); i += 2) plan.wide.insert({wide[i], wide[i + 1]});
  return plan;
}

Exprs FragmentPlan::attach(Rewriter& rewriter, const Node& deferred) const {
  Node changed = deferred;
  Attributes& attributes = changed.attributes;
  if (precision.precision != Precision::model) attributes.set_text("precision", to_string(precision.precision));
  if (watch != Watch::nothing) attributes.set_int("watch", static_cast<std::int64_t>(watch));

  std::vector<std::string> pins;
  for (const auto& [pattern, pinned] : precision.node_precisions) pins.insert(pins.end(), {pattern, to_string(pinned)});
  set_strings(attributes, "pins", pins);

  std::vector<std::string> sites;
  for (const Site& site : wide) sites.insert(sites.end(), {site.tensor, site.node});
  set_strings(attributes, "wide", sites);

  std::vector<std::string> names;
  std::vector<double> ends;
  for (const auto& [name, range] : precision.calibration) {
    if (!may_name(deferred, name)) continue;
    names.push_back(name);
    ends.insert(ends.end(), {range.low, range.high});
  }
  set_strings(attributes, "calibrated", names);
  if (!names.empty()) attributes.set_tensor("ranges", make_tensor(DataType::float32, {std::ssize(names), 2}, ends));
  return copy_with_old_types(rewriter, changed);
}

GraphPtr make_portable_fragment(const Graph& graph, const Node& deferred) {
  const FragmentPlan plan = FragmentPlan::of(deferred);
  GraphPtr result = make_portable(graph, plan.precision, {});
  const std::set<std::string> model_halves = find_model_halves(graph);
  if (!plan.wide.empty()) {
    if (GraphPtr widened = widen_overflows(*result, plan.wide, model_halves)) result = std::move(widened);
  }
  if (plan.watch == FragmentPlan::Watch::tensors) return observe_tensors(*result);
  return plan.watch == FragmentPlan::Watch::ranges ? measure_ranges(*result, model_halves) : result;
}

}  // namespace propfan::passes
