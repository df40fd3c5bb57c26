// Tactics for kernels/sorting.cuh: Sort and Scatter.
#include <bit>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

constexpr int64_t chunk = 2048;
constexpr int64_t entry_bytes = 16;

struct Stages {
  const Function* keys;
  const Function* network;
  const Function* results;
};

int64_t padded_length(int64_t length) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(length)));
}

/// Sorts each line of `padded` among the `count` entries in the workspace.
void append_network(std::vector<KernelCall>& calls, const Function* network, int64_t count, int64_t padded) {
  const auto step = [&](int64_t first_run, int64_t last_run, int64_t distance) {
    calls.push_back({network,
                     blocks(divide_up(count, chunk), chunk / 2),
                     {Parameter::workspace(), count, first_run, last_run, distance}});
  };
  if (padded > 1) step(2, std::min(padded, chunk), 0);
  for (int64_t run = 2 * chunk; run <= padded; run *= 2) {
    for (int64_t distance = run / 2; distance >= chunk; distance /= 2) step(run, run, distance);
    step(run, run, 0);
  }
}

std::unique_ptr<runtime::Launch> plan_sort(const ir::Node& node, const Stages& stages, SymbolValues symbols) {
  const int64_t length = node.inputs[0].dim(-1).evaluate(symbols);
  const int64_t kept = node.type().shape.back().evaluate(symbols);
  const int64_t lines = product(node.type().shape).evaluate(symbols) / kept;
  const int64_t padded = padded_length(length);
  std::vector<KernelCall> calls = {{stages.keys,
                                    threads_for(lines * padded),
                                    {Parameter::input(0), Parameter::workspace(), lines * padded, padded, length,
                                     node.attributes.integer("descending")}}};
  append_network(calls, stages.network, lines * padded, padded);
  calls.push_back({stages.results,
                   threads_for(lines * kept),
                   {Parameter::input(0), Parameter::workspace(), Parameter::output(0), Parameter::output(1),
                    lines * kept, padded, length, kept}});
  return make_launch(std::move(calls), lines * padded * entry_bytes);
}

std::unique_ptr<runtime::Launch> plan_scatter(const ir::Node& node, const Stages& stages, int fault, int guard,
                                              SymbolValues symbols) {
  const Shape shape = evaluate(node.type().shape, symbols);
  const int64_t count = node.inputs[1].dim(0).evaluate(symbols);
  const int64_t padded = padded_length(count);
  std::vector<KernelCall> calls = {
      {stages.keys,
       threads_for(padded),
       {Parameter::input(1), Parameter::workspace(), padded, count, shape[0], Parameter::reports(), fault}}};
  append_network(calls, stages.network, padded, padded);
  calls.push_back({stages.results,
                   threads_for(element_count(shape)),
                   {Parameter::input(0), Parameter::input(2), Parameter::workspace(), Parameter::output(),
                    element_count(shape), shape[1], count, Parameter::reports(), guard}});
  return make_launch(std::move(calls), padded * entry_bytes);
}

}  // namespace

void offer_sorting(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (node.op != ir::Op::Sort && node.op != ir::Op::Scatter) return;
  const auto kernel = [&](const char* name, const std::string& definitions = "") {
    return &site.session.compiler.from_file("sorting.cuh", name, definitions);
  };
  const DataType type = node.type().element;
  const std::string typed = text("using Type = {};\n", type_name(type));
  if (node.op == ir::Op::Sort) {
    const Stages stages{kernel("sort_keys", typed), kernel("sort_entries"), kernel("sort_results", typed)};
    tactics.push_back(make_tactic("bitonic sort", {stages.keys, stages.network, stages.results},
                                  [&node, stages](SymbolValues symbols) { return plan_sort(node, stages, symbols); }));
    return;
  }
  const std::string& op = node.attributes.text("op");
  const bool assigns = op == "assign";
  // The sum of booleans is their "or".
  const std::string combine = combiner(assigns || (type == DataType::boolean && op == "add") ? "max" : op, type);
  const Stages stages{
      kernel("scatter_keys"), kernel("sort_entries"),
      kernel("scatter_rows", text("{}constexpr bool assigns = {};\n#define combine {}", typed, assigns, combine))};
  const int fault = site.session.register_fault(text("{}: an index is out of range", describe(node)));
  const int guard = site.session.register_guard(node);
  tactics.push_back(make_tactic("sorted scatter", {stages.keys, stages.network, stages.results},
                                [&node, stages, fault, guard](SymbolValues symbols) {
                                  return plan_scatter(node, stages, fault, guard, symbols);
                                }));
}

}  // namespace propfan::cuda
