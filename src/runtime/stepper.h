// One context's caches in their buffers, and its state for running steps on them.
#pragma once

#include "runtime/runner.h"
#include "runtime/step_programs.h"

namespace propfan::runtime {

/// A step writes only beyond the rows that the last one committed, so one that fails changes nothing. The inputs and
/// outputs are those of the ordinary program, where a cache that is in its buffer has a slot with no memory. All that
/// starts work is called inside an Executor::Scope. The executor must be idle when it is destroyed.
class Stepper {
 public:
  enum class Choice : std::uint8_t {
    ordinary,  // this is no step
    enter,     // a step, for which `enter` has to copy the caches into new buffers
    resume,    // a step on the buffers as they are
  };

  Stepper(std::shared_ptr<StepPrograms> programs, Executor& executor)
      : programs_(std::move(programs)), executor_(executor) {}

  void set_carries(std::vector<passes::Carry> carries);
  [[nodiscard]] const std::vector<passes::Carry>& carries() const { return carries_; }
  /// Those whose inputs must all have their carried values for a run to be a step. Empty if none can be.
  [[nodiscard]] const std::vector<passes::Carry>& candidates() const { return candidates_; }
  void prepare() { programs_->prepare(candidates_); }
  /// To those of another revision of the engine. It must hold no caches, and the executor must be idle.
  void switch_to(std::shared_ptr<StepPrograms> programs);

  /// Reads the inputs that say where the new rows go.
  Choice select(std::span<Slot> inputs, SymbolValues symbols);
  void enter(std::span<const Slot> inputs);
  void run(std::span<const Slot> inputs, std::span<Slot> outputs, std::span<const Destination> destinations);
  /// Makes the rows of the last `run` part of the caches, which are in their buffers alone from then on.
  void commit();

  [[nodiscard]] bool holds_caches() const { return is_committed_; }
  /// Starts to copy the caches out, as they were committed or as the last `run` has left them.
  std::vector<std::pair<passes::Carry, Slot>> copy_caches(bool after_run);
  void drop_caches();

 private:
  struct Runners {
    Runner step;
    Runner entry;
    Runner exit;
    std::optional<Runner> narrowing;

    Runners(const StepProgram& program, Executor& executor)
        : step(program.routine, executor), entry(program.entry, executor), exit(program.exit, executor) {
      if (program.narrowing) narrowing.emplace(program.narrowing, executor);
    }
  };

  /// How much of the buffers with one growth counts.
  struct Extent {
    std::int64_t rows = 0;              // of the model's tensors
    std::vector<std::int64_t> lengths;  // by sequence: the rows that steps have filled
    std::vector<std::int64_t> firsts;   // by sequence, where caches slide: the row at which those start

    /// As CachedAttention takes them.
    void write(std::int64_t* to) const;
  };

  /// Sets the lengths before and after the run, with the first rows as they are in new buffers.
  bool read_lengths(std::span<Slot> inputs, std::size_t index);
  /// Whether the selected step can go on where the last one has left the buffers.
  [[nodiscard]] bool can_resume() const;
  Runners& runners(const StepProgram& program);
  void narrow(std::span<const Slot> inputs, std::span<Slot> own);
  void upload(std::span<const Slot> inputs, std::span<Slot> own);

  std::shared_ptr<StepPrograms> programs_;
  Executor& executor_;
  std::vector<passes::Carry> carries_;
  std::vector<passes::Carry> candidates_;
  std::map<const StepProgram*, Runners> runners_;

  // The step that was selected.
  const StepProgram* program_ = nullptr;
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> with_sum_;  // the sizes, and a sequence's sum
  std::vector<Extent> before_run_;      // by growth
  std::vector<Extent> after_run_;

  // The caches.
  const StepProgram* entered_ = nullptr;
  std::vector<Slot> buffers_;
  std::vector<Slot> as_entered_;  // for the rows beyond the lengths, where a step keeps those
  std::vector<Extent> committed_;
  bool is_committed_ = false;

  // The inputs that a step takes in a narrower type, and what they were last made from.
  const StepProgram* narrowed_for_ = nullptr;
  std::vector<Slot> narrowed_;
  std::vector<Slot> wide_;

  std::vector<std::byte> staging_;
  std::vector<std::pair<std::size_t, std::size_t>> staged_;  // an input, and its offset there
};

}  // namespace propfan::runtime
