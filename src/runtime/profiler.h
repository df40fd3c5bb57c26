// Timing each layer of a run.
#pragma once

#include <map>
#include <unordered_map>

#include "propfan/layer.h"
#include "runtime/executor.h"
#include "runtime/segment.h"
#include "runtime/work.h"

namespace propfan::runtime {

/// While it exists, the executor's runs go through it, one layer at a time. It must live inside one Executor::Scope.
class Profiler {
 public:
  explicit Profiler(Executor& executor);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  void start_run() { ++runs_; }
  /// Does the work of Replay::run.
  void time_on_device(const Segment& segment, const Plan& plan, std::span<void* const> bases);
  void time_on_host(const ir::Node& node, const std::function<void()>& work);

  [[nodiscard]] std::vector<LayerTime> results() const;

 private:
  struct Record {
    Layer layer;
    std::vector<double> milliseconds;  // by run
    int calls = 0;
    Work work;              // of all calls
    std::size_t owner = 0;  // the record that lists its results' scratch
  };

  Record& add(const ir::Node& node, double milliseconds);
  /// Notes the blocks that a layer's first call writes, and that those which it reads live until then.
  void note_scratch(const Call& call, const Plan& plan);

  Executor& executor_;
  int runs_ = 0;
  std::vector<Record> records_;
  std::unordered_map<const ir::Node*, std::size_t> places_;
  std::map<std::pair<const ir::Graph*, std::int64_t>, std::size_t> owners_;  // by the buffer of a Join
};

}  // namespace propfan::runtime
