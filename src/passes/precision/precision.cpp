// Looks up what a plan says about a node or a value, and checks a plan against a model.
#include "passes/precision/precision.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/log.h"
#include "passes/match.h"
#include "passes/precision/magnitudes.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

int bits_of(Precision precision) {
  if (precision == Precision::int8 || precision == Precision::fp8) return 8;
  return precision == Precision::fp16 || precision == Precision::bf16 ? 16 : 32;
}

/// Whether it rounds a value to 8-bit codes by a scale, or multiplies by weights that are made from such codes.
bool is_quantised(const Graph& graph) {
  enum class Origin : std::uint8_t { constants, codes, data };
  std::vector<Origin> origins(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    Origin& origin = origins[node->id];
    if (node->op == Op::Input || is_dynamic(node->op)) origin = Origin::data;
    for (const Expr input : node->inputs) {
      if (input && is_product(*node) && origins[input->id] == Origin::codes) return true;
      if (input) origin = std::max(origin, origins[input->id]);
    }
    if (is_dynamic(node->op) || !is_code_type(node->type().element)) continue;
    if (match_encoded(node->result())) return true;
    origin = std::max(origin, Origin::codes);
  }
  return false;
}

struct Names {
  std::set<std::string> nodes;
  std::set<std::string> tensors;
  std::vector<const Node*> fragments;
  bool has_codes = false;

  void add(const Graph& graph) {
    has_codes = has_codes || is_quantised(graph);
    for (const Node* node : graph.nodes()) {
      nodes.insert(node->sources.begin(), node->sources.end());
      if (node->op == Op::Deferred) fragments.push_back(node);
      for (const Expr result : node->results()) {
        if (!node->names[result.index].empty()) tensors.insert(node->names[result.index]);
      }
      for (const GraphPtr& inner : node->graphs) add(*inner);
    }
  }
};

std::string some_of(const std::set<std::string>& names) {
  std::vector<std::string> quoted;
  for (auto name = names.begin(); name != names.end() && quoted.size() < 3; ++name) quoted.push_back("'" + *name + "'");
  return quoted.empty() ? "none" : join(quoted);
}

void check_pins(const PrecisionPlan& plan, const Names& names) {
  for (const auto& [pattern, precision] : plan.node_precisions) {
    if (bits_of(plan.precision) == 32) {
      fail(ErrorCode::invalid_argument,
           "'{}' is pinned, but the precision is {}; pinning keeps nodes wider than fp16, bf16, int8 or fp8", pattern,
           to_string(plan.precision));
    }
    const bool is_8_bit = bits_of(plan.precision) == 8;
    if (precision != Precision::fp32 && precision != plan.precision && !(is_8_bit && precision == Precision::fp16)) {
      fail(ErrorCode::invalid_argument, "'{}' is pinned to {}; expected fp32{} or the engine's own {}", pattern,
           to_string(precision), is_8_bit ? ", fp16" : "", to_string(plan.precision));
    }
    if (std::ranges::none_of(names.nodes, [&](const std::string& name) { return matches_pattern(pattern, name); })) {
      fail(ErrorCode::invalid_argument, "no node's name fits the pattern '{}'; the model has names such as {}", pattern,
           some_of(names.nodes));
    }
  }
}

void check_calibration(const PrecisionPlan& plan, const Names& names) {
  std::set<std::string> unknown;
  for (const auto& [name, range] : plan.calibration) {
    const auto is_magnitude = [](float number) { return number >= 0 && std::isfinite(number); };
    if (!(range.low <= range.high) || !std::isfinite(range.low) || !std::isfinite(range.high) ||
        !std::ranges::all_of(range.channels, is_magnitude)) {
      fail(ErrorCode::invalid_argument, "the range of '{}' is {} to {}; expected finite numbers in ascending order",
           name, range.low, range.high);
    }
    const auto has_it = [&](const Node* deferred) { return may_name(*deferred, name); };
    if (!names.tensors.contains(name) && std::ranges::none_of(names.fragments, has_it)) unknown.insert(name);
  }
  if (!unknown.empty() && unknown.size() == plan.calibration.size()) {
    fail(ErrorCode::invalid_argument,
         "the calibration names no tensor of this model: it has names such as {}, and the model such as {}; calibrate "
         "this model",
         some_of(unknown), some_of(names.tensors));
  }
  if (!unknown.empty()) {
    log_at(Severity::info, "{} of the {} calibrated tensors are not in the model, such as {}", unknown.size(),
           plan.calibration.size(), some_of(unknown));
  }
  if (bits_of(plan.precision) == 8 && plan.calibration.empty() && !names.has_codes) {
    fail(ErrorCode::invalid_argument,
         "{} needs scales, and the model has no QuantizeLinear nodes; give samples or a calibration cache",
         to_string(plan.precision));
  }
}

}  // namespace

bool may_name(const Node& deferred, const std::string& tensor) {
  // Protobuf holds names as they are.
  return deferred.attributes.text("model").find(tensor) != std::string::npos;
}

bool matches_pattern(std::string_view pattern, std::string_view name) {
  std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  name.remove_prefix(star);
  for (;;) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == std::string_view::npos) return name.ends_with(pattern);
    const std::size_t place = name.find(pattern.substr(0, star));
    if (place == std::string_view::npos) return false;
    name.remove_prefix(place + star);
  }
}

Precision PrecisionPlan::of(const Node& node) const {
  Precision widest = precision;
  for (const std::string& source : node.sources) {
    const std::pair<const std::string, Precision>* best = nullptr;
    for (const auto& pin : node_precisions) {
      if (matches_pattern(pin.first, source) && (!best || pin.first.size() > best->first.size())) best = &pin;
    }
    if (best && bits_of(best->second) > bits_of(widest)) widest = best->second;
  }
  return widest;
}

const TensorRange* PrecisionPlan::range_of(Expr x) const {
  for (;; x = x->input(0)) {
    if (const auto found = calibration.find(x->names[x.index]); found != calibration.end()) return &found->second;
    if (!commutes_with_encoding(x) && !is_float_cast(x)) return nullptr;
  }
}

void check_plan(const Graph& graph, const PrecisionPlan& plan) {
  if (plan.is_for_fragment) return;
  if (plan.node_precisions.empty() && plan.calibration.empty() && bits_of(plan.precision) != 8) return;
  Names names;
  names.add(graph);
  check_pins(plan, names);
  check_calibration(plan, names);
}

}  // namespace propfan::passes
