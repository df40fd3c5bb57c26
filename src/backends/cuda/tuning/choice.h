// The choice of a tactic for one node at one set of sizes.
#pragma once

#include <cmath>

#include "backends/cuda/tuning/subject.h"
#include "backends/cuda/tuning/tactic_kernel.h"
#include "backends/cuda/tuning/verdict.h"

namespace propfan::cuda {

struct Choice {
  [[nodiscard]] bool is_open() const { return verdict.empty(); }
  /// The likeliest, while it is open.
  [[nodiscard]] const Tactic& chosen() const { return *tactics[is_open() ? 0 : verdict[0].tactic]; }
  [[nodiscard]] const ir::Node& core() const { return *subject->core; }
  [[nodiscard]] double work() const { return work_of(core(), sizes); }
  /// With those nearby. None if the tactic was not timed.
  [[nodiscard]] std::vector<Sample> samples_of(const Tuner::Timed& timed) const {
    if (timed.microseconds == 0) return {};
    std::vector<Sample> all = timed.nearby;
    all.push_back({timed.microseconds, work(), tactics[timed.tactic]->effort(sizes)});
    return all;
  }

  const ir::Node* node = nullptr;
  std::shared_ptr<const Subject> subject;
  SymbolValues sizes;
  Tactics tactics = {};
  std::vector<const Function*> functions = {};
  std::string key = {};  // equal for nodes that would tune alike; empty if there is nothing to tune
  Verdict verdict = {};
};

/// A node's choices: for the typical sizes, and then for further ones.
using Layer = std::vector<Choice>;

/// Whether that work fills the GPU so many times over that the best tactic stays the same above it.
inline bool saturates(const Gpu& gpu, const ir::Node& core, double work) {
  return core.op != ir::Op::Attention && work > std::log(4e5 * gpu.multiprocessors);
}

}  // namespace propfan::cuda
