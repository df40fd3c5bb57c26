// The programs that run a decoder's short steps on caches which stay in place. They are made on first need.
#pragma once

#include <list>

#include "passes/state/step_graph.h"
#include "runtime/routine.h"

namespace propfan::runtime {

struct StepProgram {
  std::vector<passes::Carry> carries;
  passes::StepGraph step;
  std::vector<bool> reads = {};  // by input of the portable graph

  // Null until it is compiled. See passes/state/cache_copies.h for the last three.
  std::shared_ptr<const Routine> routine = {};
  std::shared_ptr<const Routine> entry = {};
  std::shared_ptr<const Routine> exit = {};
  std::shared_ptr<const Routine> narrowing = {};  // if the step has such inputs

  /// Whether it serves these sizes. Their last is the capacity, which this sets.
  [[nodiscard]] bool accepts(std::span<std::int64_t> sizes) const;
};

/// Thread-safe.
class StepPrograms {
 public:
  StepPrograms(std::shared_ptr<const Routine> ordinary, Typical typical, Target& target, const BackendOptions& options);

  [[nodiscard]] const std::vector<passes::Control>& controls() const { return controls_; }
  /// The carried values that may be caches. Empty if there can be no step.
  [[nodiscard]] std::vector<passes::Carry> candidates(std::vector<passes::Carry> carries) const;
  /// Makes the program for the likeliest step on those, so that no run has to wait for it.
  void prepare(const std::vector<passes::Carry>& candidates);
  /// Null if the ordinary program has to serve. `sizes` are the portable graph's symbols, the controls' values, and
  /// room for the capacity.
  const StepProgram* find(const std::vector<passes::Carry>& carries, std::span<std::int64_t> sizes);

 private:
  StepProgram* derive(const std::vector<passes::Carry>& carries, SymbolValues sizes);
  void compile(StepProgram& program, SymbolValues sizes) const;
  [[nodiscard]] std::vector<std::int64_t> sizes_to_tune_for(const passes::StepGraph& step, SymbolValues sizes) const;

  std::shared_ptr<const Routine> ordinary_;
  Typical typical_;
  Target& target_;
  const BackendOptions& options_;
  std::vector<passes::Control> controls_;
  std::mutex mutex_;
  std::list<StepProgram> programs_;  // and the attempts that have failed, which have no graph
};

}  // namespace propfan::runtime
