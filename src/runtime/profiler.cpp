// Times each call of a schedule on its own.
#include "runtime/profiler.h"

#include <algorithm>
#include <chrono>

#include "ir/joined_part.h"
#include "runtime/layers.h"

namespace propfan::runtime {
namespace {

/// On a GPU, starting a kernel takes as long as a small one runs, so a call is timed as the mean of several in one
/// Replay. That is safe because a launch never writes its inputs.
constexpr int device_repeats = 10;
/// A Replay may take its final form only once it has been run.
constexpr int device_warmups = 3;

class Borrowed final : public Launch {
 public:
  explicit Borrowed(const Launch& launch) : launch_(launch) {}
  void run(Queue& queue, const Arguments& arguments) const override { launch_.run(queue, arguments); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return launch_.workspace_bytes(); }

 private:
  const Launch& launch_;
};

double time_call(Executor& executor, const Call& call, std::span<void* const> bases) {
  const int repeats = executor.shares_host_memory() ? 1 : device_repeats;
  Schedule schedule;
  for (int i = 0; i < repeats; ++i) {
    schedule.push_back(
        {call.node, std::make_unique<Borrowed>(*call.launch), call.inputs, call.outputs, call.workspace});
  }
  const std::unique_ptr<Replay> replay = executor.work().prepare(schedule);
  try {
    for (int i = 0; repeats > 1 && i < device_warmups; ++i) replay->run(bases);
    return executor.work().time([&] { replay->run(bases); }) / repeats;
  } catch (...) {
    executor.abandon();
    throw;
  }
}

}  // namespace

Profiler::Profiler(Executor& executor) : executor_(executor) { executor.profiler = this; }

Profiler::~Profiler() { executor_.profiler = nullptr; }

Profiler::Record& Profiler::add(const ir::Node& node, double milliseconds) {
  const auto [place, is_new] = places_.try_emplace(&node, records_.size());
  Record& record = is_new ? records_.emplace_back() : records_[place->second];
  record.milliseconds.resize(runs_);
  record.milliseconds.back() += milliseconds;
  ++record.calls;
  return record;
}

void Profiler::time_on_device(const Segment& segment, const Plan& plan, std::span<void* const> bases) {
  auto task = segment.tasks().begin();
  for (const Call& call : plan.schedule) {
    while (task->node != call.node) ++task;
    Record& record = add(*call.node, time_call(executor_, call, bases));
    const Work work = work_of(*call.node, plan.symbols);
    record.work.bytes += work.bytes;
    record.work.operations += work.operations;
    if (record.calls != 1) continue;
    record.layer = describe_layer(*task);
    note_scratch(call, plan);
  }
}

void Profiler::note_scratch(const Call& call, const Plan& plan) {
  const std::size_t place = places_.at(call.node);
  const auto prolong = [&](std::size_t owner, const Address& address) {
    for (ScratchBlock& block : records_[owner].layer.scratch) {
      if (!block.is_workspace && address.offset - block.offset < block.bytes) block.last_layer = place;
    }
  };
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    if (call.inputs[i].base != Segment::arena_base) continue;
    const auto writer = places_.find(storage_of(call.node->inputs[i]).node);
    // If its results are empty, it did not run.
    if (writer != places_.end()) prolong(records_[writer->second].owner, call.inputs[i]);
  }
  const std::optional<ir::JoinedPart> part = ir::JoinedPart::of(*call.node);
  const std::size_t owner = records_[place].owner =
      part ? owners_.try_emplace({call.node->graph, part->buffer}, place).first->second : place;
  if (owner != place) prolong(owner, call.outputs[0]);
  std::vector<ScratchBlock>& blocks = records_[place].layer.scratch;
  for (std::size_t i = 0; i < call.outputs.size() && owner == place; ++i) {
    if (call.outputs[i].base != Segment::arena_base) continue;
    const ir::Expr result = call.node->result(static_cast<int>(i));
    const std::size_t before = part ? static_cast<std::size_t>(part->column) * size_of(result.element()) : 0;
    const std::size_t bytes = stored_bytes(result, plan.symbols);
    if (bytes != 0) blocks.push_back({call.outputs[i].offset - before, bytes, place, false});
  }
  if (call.workspace.base == Segment::arena_base) {
    blocks.push_back({call.workspace.offset, call.launch->workspace_bytes(), place, true});
  }
}

void Profiler::time_on_host(const ir::Node& node, const std::function<void()>& work) {
  executor_.synchronize();
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
  Record& record = add(node, elapsed.count());
  if (record.calls == 1) record.layer = describe_layer(node);
}

std::vector<LayerTime> Profiler::results() const {
  std::vector<LayerTime> times;
  for (const Record& record : records_) {
    std::vector<double> sorted = record.milliseconds;
    sorted.resize(runs_);
    std::ranges::sort(sorted);
    const double median = (sorted[(runs_ - 1) / 2] + sorted[runs_ / 2]) / 2;
    Layer& layer = times.emplace_back(record.layer, median, (record.calls + runs_ - 1) / runs_).layer;
    layer.bytes = record.work.bytes / runs_;
    layer.operations = record.work.operations / runs_;
  }
  return times;
}

}  // namespace propfan::runtime
