// The order of the rewrites.
#include "core/log.h"
#include "ir/rewrite.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

struct Step {
  const char* name;
  std::function<GraphPtr(const Graph&)> run;
};

/// Holds one graph at a time, so that weights which a step has replaced are freed.
GraphPtr run_steps(const Graph& first, std::initializer_list<Step> steps) {
  GraphPtr graph;
  for (const Step& step : steps) {
    try {
      graph = after(step.name, step.run(graph ? *graph : first));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::internal) throw;
      rethrow_within(error, step.name);
    }
  }
  return graph;
}

}  // namespace

GraphPtr after(std::string_view pass, GraphPtr graph) {
  log_at(Severity::debug, "{}: {} nodes", pass, graph->nodes().size());
  if (dump_enabled()) dump(text("{}.txt", pass), to_string(*graph));
  return graph;
}

GraphPtr make_portable(const Graph& graph, Precision precision, const std::map<std::string, DataType>& io_types) {
  const Rewrite enter_subgraphs{.subgraph = [&](const Graph& inner) { return make_portable(inner, precision, {}); }};
  // clang-format off
  return run_steps(graph, {
      {"subgraphs",             [&](const Graph& old) { return rewrite(old, enter_subgraphs); }},
      {"fold_for_storage",      fold_for_storage},
      {"simplify",              simplify},
      {"recognise_activations", recognise_activations},
      {"recognise_norms",       recognise_norms},
      {"sink_transposes",       sink_transposes},
      {"simplify",              simplify},
      {"fold_for_storage",      fold_for_storage},
      {"recognise_norms",       recognise_norms},  // those over channels are now over the last axis
      {"fold_scales",           fold_scales},
      {"fold_padding",          fold_padding},
      {"convert_ports",         [&](const Graph& old) { return convert_ports(old, io_types); }},
      {"assign_precision",      [&](const Graph& old) { return assign_precision(old, precision); }},
      {"simplify",              simplify},
      {"fold_for_storage",      fold_for_storage},
      {"merge_products",        merge_products},  // here, so that loading an engine copies no weights
  });
  // clang-format on
}

GraphPtr optimise(const Graph& graph) {
  // clang-format off
  return run_steps(graph, {
      {"simplify",              simplify},
      {"fold_constants",        fold_constants},
      {"merge_products",        merge_products},  // those whose weights were quantised
      {"integer_products",      float_integer_products},
      {"recognise_attention",   recognise_attention},
      {"sink_transposes",       sink_transposes},
      {"simplify",              simplify},
      {"hoist_slices",          hoist_slices},
      {"fold_constants",        fold_constants},
  });
  // clang-format on
}

}  // namespace propfan::passes
