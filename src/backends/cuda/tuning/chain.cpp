// Lays out a chain's operands in one block of memory, and runs it several times in one graph.
#include "backends/cuda/tuning/chain.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "core/types.h"
#include "ir/joined_part.h"
#include "runtime/liveness.h"

namespace propfan::cuda {
namespace {

using std::size_t;

constexpr size_t most_bytes = size_t{192} << 20U;

class Chain {
 public:
  Chain(SymbolValues sizes, bool rotates) : sizes_(sizes), rotates_(rotates) {}

  /// Its addresses are offsets in a block of `bytes()`.
  runtime::Call call(const ChainStep& step, std::shared_ptr<const runtime::Launch> launch, size_t pass) {
    const ir::Node& node = *step.node;
    runtime::Call call{.node = &node, .launch = std::move(launch), .inputs = {}, .outputs = {}, .workspace = {}};
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const size_t packed = i == 1 ? step.tactic->packed_bytes() : 0;
      call.inputs.push_back(node.inputs[i] ? input(node.inputs[i], packed, pass) : runtime::Address{});
    }
    for (const ir::Expr result : node.results()) call.outputs.push_back(place(result, bytes_of(result)));
    call.workspace = place({}, call.launch->workspace_bytes());
    return call;
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  runtime::Address input(ir::Expr value, size_t packed_bytes, size_t pass) {
    const ir::Expr stored = runtime::storage_of(value);
    const size_t copy = rotates_ && stored.is(ir::Op::Constant) ? pass : 0;
    runtime::Address address = place(stored, packed_bytes != 0 ? packed_bytes : bytes_of(stored), copy);
    if (value.is(ir::Op::View)) {
      address.offset +=
          static_cast<size_t>(value->attributes.dim("offset").evaluate(sizes_)) * size_of(value.element());
    }
    return address;
  }

  /// Room for that copy of a value; a null one is a workspace.
  runtime::Address place(ir::Expr value, size_t bytes, size_t copy = 0) {
    const auto [found, is_new] = offsets_.try_emplace({value.node, value.index, bytes, copy}, bytes_);
    if (is_new) bytes_ += ((bytes / runtime::memory_alignment) + 1) * runtime::memory_alignment;
    return {.base = 1, .offset = found->second};
  }

  [[nodiscard]] size_t bytes_of(ir::Expr value) const {
    return static_cast<size_t>(product(ir::stored_shape(*value.node, value.index)).evaluate(sizes_)) *
           size_of(value.element());
  }

  SymbolValues sizes_;
  bool rotates_;
  std::map<std::tuple<const ir::Node*, int, size_t, size_t>, size_t> offsets_;
  size_t bytes_ = 0;
};

}  // namespace

std::vector<ChainStep> neighbours(size_t middle, size_t count, const std::function<ChainStep(size_t)>& step) {
  constexpr size_t reach = 3;
  std::vector<ChainStep> steps;
  for (size_t i = middle - std::min(middle, reach); i < std::min(middle + reach + 1, count); ++i) {
    if (const ChainStep one = step(i); one.tactic != nullptr) steps.push_back(one);
  }
  return steps;
}

double time_as_graph(Queue& queue, const runtime::Schedule& schedule, void* base, int rounds,
                     const std::function<void()>& prepare) {
  const std::unique_ptr<runtime::Replay> replay = queue.prepare(schedule);
  const std::array<void*, 2> bases = {nullptr, base};
  double least = HUGE_VAL;
  // The first run launches plainly, and the second makes the graph.
  for (int round = -2; round < rounds; ++round) {
    if (round >= 0) prepare();
    const double milliseconds = queue.time([&] { replay->run(bases); });
    if (round >= 0) least = std::min(least, 1000 * milliseconds);
  }
  return least;
}

std::optional<double> time_chain(Queue& queue, std::span<const ChainStep> steps, SymbolValues sizes, size_t passes,
                                 bool rotates, const std::function<void()>& prepare) {
  std::vector<std::shared_ptr<const runtime::Launch>> launches;
  for (const ChainStep& step : steps) {
    launches.push_back(step.tactic->plan(sizes));
    if (!launches.back()) return std::nullopt;
  }
  Chain chain(sizes, rotates);
  runtime::Schedule schedule;
  for (size_t pass = 0; pass < passes; ++pass) {
    for (size_t i = 0; i < steps.size(); ++i) schedule.push_back(chain.call(steps[i], launches[i], pass));
  }
  if (chain.bytes() > most_bytes) return std::nullopt;
  const std::shared_ptr<void> memory = queue.session().allocate(chain.bytes());
  check(driver().cuMemsetD32Async(address_of(memory.get()), 0, chain.bytes() / 4, queue.stream_for_work()), "clear");
  // Kernels read constants before they wait for their predecessors.
  queue.synchronize();
  try {
    return time_as_graph(queue, schedule, memory.get(), static_cast<int>(passes) - 1, prepare) /
           static_cast<double>(passes);
  } catch (...) {
    driver().cuStreamSynchronize(queue.stream_for_work());  // before the memory goes
    throw;
  }
}

}  // namespace propfan::cuda
