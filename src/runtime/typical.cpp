// A greedy search for sizes that meet a graph's requirements.
#include "runtime/typical.h"

#include <algorithm>
#include <utility>

#include "core/dim_walk.h"

namespace propfan::runtime {
namespace {

std::ptrdiff_t count_unmet(const Requirements& requirements, SymbolValues symbols) {
  return std::ranges::count_if(
      requirements, [&](const ir::Requirement* requirement) { return requirement->condition.evaluate(symbols) == 0; });
}

/// Makes one change that leaves fewer requirements unmet.
bool improve(const ir::Requirement& unmet, const Requirements& requirements, std::span<const int> free,
             std::span<std::int64_t> symbols) {
  std::vector<int> involved;
  unmet.condition.collect_symbols(involved);
  std::vector<std::int64_t> candidates;
  for (const Dim& argument : unmet.arguments) candidates.push_back(argument.evaluate(symbols));
  for (const int symbol : involved) candidates.push_back(symbols[symbol]);
  // Tuning for 1 would hide that a size is not a broadcast.
  std::ranges::stable_partition(candidates, [](std::int64_t size) { return size != 1; });
  candidates.insert(candidates.end(), {64, 32, 16, 8, 4, 3, 2, 1, 224, 256});

  const std::ptrdiff_t before = count_unmet(requirements, symbols);
  for (const std::int64_t candidate : candidates) {
    if (candidate <= 0 || candidate > 4096) continue;
    for (const int symbol : involved) {
      if (std::ranges::count(free, symbol) == 0) continue;
      const std::int64_t old = std::exchange(symbols[symbol], candidate);
      if (unmet.condition.evaluate(symbols) != 0 && count_unmet(requirements, symbols) < before) return true;
      symbols[symbol] = old;
    }
  }
  return false;
}

}  // namespace

bool depends_on_data(const ir::Graph& graph, std::span<const int> symbols) {
  return std::ranges::any_of(symbols, [&](int symbol) {
    const ir::Node* definer = graph.definer(symbol);
    return definer != nullptr && definer->op != ir::Op::Input;
  });
}

bool depends_on_data(const ir::Graph& graph, const Dim& dim) {
  std::vector<int> symbols;
  dim.collect_symbols(symbols);
  return depends_on_data(graph, symbols);
}

Requirements input_requirements(const ir::Graph& graph) {
  Requirements result;
  LargestOverSymbols is_late([&](int symbol) { return depends_on_data(graph, {&symbol, 1}) ? 1 : 0; });
  for (const ir::Requirement& requirement : graph.requirements()) {
    if (is_late(requirement.condition) == 0) result.push_back(&requirement);
  }
  return result;
}

const ir::Requirement* first_unmet(const Requirements& requirements, SymbolValues symbols) {
  for (const ir::Requirement* requirement : requirements) {
    // Sizes whose product is right only around 2^64 would lead a kernel out of its tensor.
    bool wrapped = false;
    if (DimAccess::evaluate(requirement->condition, symbols, wrapped) == 0 || wrapped) return requirement;
  }
  return nullptr;
}

bool satisfy(const Requirements& requirements, std::span<const int> free, std::span<std::int64_t> symbols) {
  while (const ir::Requirement* unmet = first_unmet(requirements, symbols)) {
    if (free.empty() || !improve(*unmet, requirements, free, symbols)) return false;
  }
  return true;
}

}  // namespace propfan::runtime
