// Tactics for kernels/sorting.cuh and kernels/top_k.cuh: Sort and Scatter.
#include <bit>
#include <cctype>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"
#include "core/types.h"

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

/// For kernels/top_k.cuh. Null at sizes that the network does better.
std::unique_ptr<runtime::Launch> plan_top_k(const ir::Node& node, const Function* short_lines, const Function* select,
                                            const Gpu& gpu, SymbolValues symbols) {
  const int64_t length = node.inputs[0].dim(-1).evaluate(symbols);
  const int64_t kept = node.type().shape.back().evaluate(symbols);
  const int64_t lines = product(node.type().shape).evaluate(symbols) / kept;
  const int64_t descending = node.attributes.integer("descending");
  if (length <= 128) {
    return make_launch(
        {{short_lines,
          threads_for(lines * length),
          {Parameter::input(0), Parameter::output(0), Parameter::output(1), lines, length, kept, descending}}});
  }
  // Placing the candidates takes time that is quadratic in their number.
  if (kept > 1024 || length > (1 << 30) || (4 * kept > length && lines > gpu.multiprocessors)) return nullptr;
  const int64_t room = kept + 64;
  KernelCall call{select,
                  blocks(lines, length < 4096 && kept < 256 ? 256 : 1024),
                  {Parameter::input(0), Parameter::output(0), Parameter::output(1), length, kept, room, descending}};
  call.geometry.shared_bytes = static_cast<unsigned>(8 * room);
  return make_launch({call});
}

std::unique_ptr<Tactic> make_sort(const Site& site, const std::string& typed) {
  const auto kernel = [&](const char* file, const char* name, const std::string& definitions) {
    return &site.session.compiler.from_file(file, name, definitions);
  };
  const Stages stages{kernel("sorting.cuh", "sort_keys", typed), kernel("sorting.cuh", "sort_entries", ""),
                      kernel("sorting.cuh", "sort_results", typed)};
  std::vector<const Function*> all = {stages.keys, stages.network, stages.results};
  const bool is_narrow = bit_width(site.node.type().element) <= 32;
  const Function* short_lines = is_narrow ? all.emplace_back(kernel("top_k.cuh", "sort_short_lines", typed)) : nullptr;
  const Function* select = is_narrow ? all.emplace_back(kernel("top_k.cuh", "select_top", typed)) : nullptr;
  return make_tactic("sort", all, [=, &node = site.node, &gpu = site.session.gpu](SymbolValues symbols) {
    std::unique_ptr<runtime::Launch> launch = is_narrow ? plan_top_k(node, short_lines, select, gpu, symbols) : nullptr;
    return launch ? std::move(launch) : plan_sort(node, stages, symbols);
  });
}

/// Of a Scatter's result, for each thread.
int64_t columns_each(const ir::Node& node) { return node.type().shape[1].upper() < 256 ? 1 : 8; }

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
  const int64_t pieces = divide_up(shape[1], columns_each(node));
  calls.push_back({stages.results,
                   threads_for(shape[0] * pieces),
                   {Parameter::input(0), Parameter::input(2), Parameter::workspace(), Parameter::output(), shape[0],
                    shape[1], pieces, count, Parameter::reports(), guard}});
  return make_launch(std::move(calls), padded * entry_bytes);
}

bool has_atomic(DataType type, const std::string& op) {
  return (type == DataType::int32 || type == DataType::int64) && (op == "add" || op == "min" || op == "max");
}

std::unique_ptr<Tactic> make_atomic_scatter(const Site& site, const std::string& typed, int fault) {
  const ir::Node& node = site.node;
  const DataType type = node.type().element;
  const std::string& op = node.attributes.text("op");
  const char* word = op == "add" && type == DataType::int64 ? "uint64" : wide_name(type);
  const std::string definitions =
      text("{}using Word = {};\nconstexpr bool is_sum = {};\n#define combine {}\n#define atomic atomic{}{}", typed,
           word, op == "add", combiner(op, type), static_cast<char>(std::toupper(op[0])), op.substr(1));
  const Function* copy = &site.session.compiler.from_file("sorting.cuh", "copy_elements", typed);
  const Function* update = &site.session.compiler.from_file("sorting.cuh", "scatter_atomically", definitions);
  return make_tactic("atomic scatter", {copy, update}, [&node, copy, update, fault](SymbolValues symbols) {
    const Shape shape = evaluate(node.type().shape, symbols);
    const int64_t all = element_count(shape);
    const int64_t updates = product(node.inputs[2].shape()).evaluate(symbols);
    std::vector<KernelCall> calls = {{copy, threads_for(all), {Parameter::input(0), Parameter::output(), all}}};
    if (updates > 0) {
      calls.push_back({update,
                       threads_for(updates),
                       {Parameter::input(1), Parameter::input(2), Parameter::output(), updates, shape[0], shape[1],
                        Parameter::reports(), fault}});
    }
    return make_launch(std::move(calls));
  });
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
    tactics.push_back(make_sort(site, typed));
    return;
  }
  const std::string& op = node.attributes.text("op");
  if (op == "assign") return;  // gather_updates leaves none
  const int fault = site.session.register_fault(text("{}: an index is out of range", describe(node)));
  if (has_atomic(type, op)) {
    tactics.push_back(make_atomic_scatter(site, typed, fault));
    return;
  }
  // The sum of booleans is their "or".
  const std::string combine = combiner(type == DataType::boolean && op == "add" ? "max" : op, type);
  const Stages stages{kernel("scatter_keys"), kernel("sort_entries"),
                      kernel("scatter_rows", text("{}constexpr int columns_each = {};\n#define combine {}", typed,
                                                  columns_each(node), combine))};
  const int guard = site.session.register_guard(node);
  tactics.push_back(make_tactic("sorted scatter", {stages.keys, stages.network, stages.results},
                                [&node, stages, fault, guard](SymbolValues symbols) {
                                  return plan_scatter(node, stages, fault, guard, symbols);
                                }));
}

}  // namespace propfan::cuda
