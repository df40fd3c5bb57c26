// A graph compiled for a device.
#pragma once

#include <atomic>
#include <deque>

#include "runtime/segment.h"
#include "runtime/typical.h"

namespace propfan::eval {
class BoundOperator;
}

namespace propfan::runtime {

class Routine;

/// The values of all symbols at the sizes to tune for; absent where no sensible ones are known.
using Typical = std::optional<std::vector<std::int64_t>>;

/// A segment, or else one node that is evaluated on the host and has its operands copied there.
struct Step {
  std::unique_ptr<Segment> segment;
  const ir::Node* host_node = nullptr;
};

/// The nodes up to a dynamic node, which can all run once the symbols so far have values.
struct Phase {
  Requirements requirements;
  std::vector<const ir::Node*> nodes;  // neither inputs, constants nor aliases
  const ir::Node* dynamic = nullptr;   // null for the last phase

  std::vector<std::shared_ptr<const Routine>> routines;  // the graphs of `dynamic`
  std::shared_ptr<const eval::BoundOperator> custom;     // if `dynamic` is a Custom node

  // What is made on first need, under the program's mutex.
  mutable std::atomic<bool> compiled = false;
  mutable std::vector<Step> steps;
  mutable Lru<std::string, std::shared_ptr<const Routine>> lowerings;  // of a Deferred node
};

/// Thread-safe.
class Program {
 public:
  /// `graph` is the back end's own. A phase whose requirements do not hold at the typical sizes is compiled when it
  /// first runs, so a back end never sees sizes that make no sense. Of the symbols that depend on data, only the
  /// `stated` ones have values in `typical`. `further` are other sizes of the inputs to tune for.
  Program(ir::GraphPtr graph, Typical typical, std::span<const int> stated, std::vector<FurtherSize> further,
          Target& target);

  [[nodiscard]] const ir::Graph& graph() const { return *graph_; }
  [[nodiscard]] const Liveness& liveness() const { return liveness_; }
  [[nodiscard]] Target& target() const { return target_; }
  [[nodiscard]] const std::deque<Phase>& phases() const { return phases_; }
  [[nodiscard]] bool draws_random_numbers() const { return random_; }
  /// With guesses for the symbols that depend on data.
  [[nodiscard]] const Typical& typical() const { return typical_; }

  /// The phase's requirements must hold for `symbols`.
  const std::vector<Step>& steps(const Phase& phase, SymbolValues symbols) const;
  /// The largest arena of the segments whose sizes follow from those of the inputs, which must be valid.
  [[nodiscard]] std::size_t arena_bytes(SymbolValues input_symbols) const;
  /// The routine that the phase's Deferred node has under `key`, from `make` if there is none.
  std::shared_ptr<const Routine> lowering(const Phase& phase, const std::string& key,
                                          const std::function<std::shared_ptr<const Routine>()>& make) const;

 private:
  void cut_into_phases();
  void make_routines(Phase& phase);
  void guess_symbols(const Phase& phase, const Phase& next, std::span<const int> stated);
  void compile(std::span<const Phase* const> phases, SymbolValues symbols,
               std::span<const FurtherSize> further = {}) const;

  ir::GraphPtr graph_;
  Liveness liveness_;
  Target& target_;
  Typical typical_;
  std::deque<Phase> phases_;
  bool random_ = false;
  mutable std::mutex mutex_;
};

}  // namespace propfan::runtime
