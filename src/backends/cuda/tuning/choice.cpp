// What a Choice gives to a forecast and to a chain.
#include "backends/cuda/tuning/choice.h"

#include <algorithm>

namespace propfan::cuda {

std::vector<Sample> Choice::samples_of(const Tuner::Timed& timed) const {
  if (timed.microseconds == 0) return {};
  std::vector<Sample> all = timed.nearby;
  all.push_back({timed.microseconds, work(), tactics[timed.tactic]->effort(sizes)});
  return all;
}

ChainStep Choice::step(std::size_t tactic, SymbolValues at) const {
  const auto is_empty = [&](const ir::Type& type) { return product(type.shape).evaluate(at) == 0; };
  const ir::Op op = core().op;
  // These take long, or write to their operands.
  const bool is_left_out =
      op == ir::Op::Recurrence || op == ir::Op::CachedAttention || op == ir::Op::Suppress || op == ir::Op::Scatter;
  if (tactics.empty() || is_left_out || std::ranges::any_of(node->types, is_empty)) return {node, nullptr};
  return {node, tactics[tactic].get()};
}

Verdict kept_of(const Layer& layer, const Choice& choice) {
  if (choice.is_open()) return {{.tactic = 0}};
  return layer.size() > 1 ? *choice.verdict : Verdict{choice.verdict->front()};
}

}  // namespace propfan::cuda
