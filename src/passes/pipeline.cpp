// The order of the rewrites.
#include "ir/rewrite.h"
#include "passes/pass_list.h"
#include "passes/precision/precision.h"
#include "passes/quantise/integer_products.h"
#include "passes/rewrites.h"
#include "passes/simplify/merge_branches.h"

namespace propfan::passes {

using namespace ir;

namespace {

GraphPtr before_precision(const Graph& graph) {
  // clang-format off
  return run_passes(graph, {
      {"subgraphs",             [&](const Graph& old) { return rewrite(old, {.subgraph = before_precision}); }},
      {"fold_for_storage",      fold_for_storage},
      {"simplify",              simplify},
      {"recognise_activations", recognise_activations},
      {"recognise_norms",       recognise_norms},
      {"recognise_products",    recognise_products},
      {"sink_transposes",       sink_transposes},
      {"simplify",              simplify},
      {"fold_for_storage",      fold_for_storage},
      {"recognise_norms",       recognise_norms},  // those over channels are now over the last axis
      {"fold_scales",           fold_scales},
      {"fold_padding",          fold_padding},
  });
  // clang-format on
}

/// `owned` is null, or is `graph` and is let go of as soon as can be.
GraphPtr after_precision(const Graph& graph, const PrecisionPlan& plan, GraphPtr owned = nullptr) {
  const Rewrite enter_subgraphs{.subgraph = [&](const Graph& inner) { return after_precision(inner, plan); }};
  // clang-format off
  return run_passes(graph, {
      {"subgraphs",             [&](const Graph& old) { return rewrite(old, enter_subgraphs); }},
      {"simplify",              simplify},
      {"fold_for_storage",      fold_for_storage},
      {"merge_products",        merge_products},  // here, so that loading an engine copies no weights
      {"integer_products",      [&](const Graph& old) { return dequantise_integer_products(old, plan); }},
      {"quantise",              [&](const Graph& old) { return quantise(old, plan); }},
      {"arrange_codes",         with(arrange_codes, false)},  // here too, so that loading need not
  }, std::move(owned));
  // clang-format on
}

}  // namespace

GraphPtr make_portable(const Graph& graph, const PrecisionPlan& plan, const std::map<std::string, DataType>& io_types) {
  check_plan(graph, plan);
  // Precision is chosen for all graphs at once, since a reader can be in another than what it reads.
  GraphPtr typed = after("convert_ports", convert_ports(*before_precision(graph), io_types));
  typed = after("assign_precision", assign_precision(*typed, plan));
  const Graph& first = *typed;
  return after_precision(first, plan, std::move(typed));
}

GraphPtr make_portable(const Graph& graph, Precision precision, const std::map<std::string, DataType>& io_types) {
  return make_portable(graph, PrecisionPlan{precision}, io_types);
}

GraphPtr optimise(const Graph& graph) {
  // clang-format off
  return run_passes(graph, {
      {"simplify",              simplify},
      {"wrap_integer_products", wrap_integer_products},
      {"arrange_codes",         with(arrange_codes, true)},
      {"fold_constants",        fold_all_but_codes},
      {"merge_products",        merge_products},  // those whose weights were quantised
      {"merge_branches",        merge_branches},  // here, since their sum would quantise badly
      {"integer_products",      float_integer_products},
      {"recognise_attention",   recognise_attention},
      {"sink_transposes",       sink_transposes},
      {"simplify",              simplify},
      {"hoist_slices",          hoist_slices},
      {"fold_constants",        fold_all_but_codes},
      {"drop_empty_masks",      drop_empty_masks},
  });
  // clang-format on
}

}  // namespace propfan::passes
