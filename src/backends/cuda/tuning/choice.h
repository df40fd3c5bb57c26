// The choice of a tactic for one node at one set of sizes.
#pragma once

#include "backends/cuda/tuning/subject.h"
#include "backends/cuda/tuning/tactic_kernel.h"
#include "backends/cuda/tuning/verdict.h"

namespace propfan::cuda {

struct Choice {
  [[nodiscard]] bool is_open() const { return !verdict; }
  /// The likeliest, while it is open.
  [[nodiscard]] std::size_t winner() const { return verdict ? verdict->front().tactic : 0; }
  [[nodiscard]] const Tactic& chosen() const { return *tactics[winner()]; }
  [[nodiscard]] const ir::Node& core() const { return *subject->core; }
  [[nodiscard]] double work() const { return work_of(core(), sizes); }
  /// With those nearby. None if the tactic was not timed.
  [[nodiscard]] std::vector<Sample> samples_of(const Tuner::Timed& timed) const;
  /// That tactic in a chain at these sizes, if the layer can be part of one.
  [[nodiscard]] ChainStep step(std::size_t tactic, SymbolValues at) const;

  const ir::Node* node = nullptr;
  std::shared_ptr<const Subject> subject;
  SymbolValues sizes;
  Tactics tactics = {};
  std::vector<const Function*> functions = {};
  std::string key = {};  // equal for nodes that would tune alike; empty if there is nothing to tune
  std::shared_ptr<Verdict> verdict = {};
  bool is_new = false;  // its verdict was not stored, and is shared with the choices of its key
};

/// A node's choices: for the typical sizes, and then for further ones.
using Layer = std::vector<Choice>;

/// The chosen tactic, or else the likeliest. A layer with a range of sizes keeps the runners-up too.
Verdict kept_of(const Layer& layer, const Choice& choice);

/// A layer that comes so often is worth more trials away from the typical sizes.
constexpr std::size_t often = 4;

}  // namespace propfan::cuda
