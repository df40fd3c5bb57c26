// A node's chosen tactics as the runtime's Kernel.
#pragma once

#include <atomic>

#include "backends/cuda/tactic.h"
#include "backends/cuda/tuning/forecast.h"

namespace propfan::cuda {

/// How much a node has to do, on a scale on which its best tactic changes.
double work_of(const ir::Node& core, SymbolValues symbols);

class TacticKernel final : public runtime::Kernel {
 public:
  /// The winner for one set of sizes, or one of the runners-up that follow it.
  struct Tuned {
    double work = 0;
    std::vector<Sample> samples;   // none if its time is unknown
    Tactics tactics = {};          // that one, then those to fall back on at sizes that it cannot do
    std::shared_ptr<void> packed;  // takes the place of input 1
  };

  /// `core` is the node as its tactics see it. The first choice is that for the typical sizes.
  TacticKernel(const Session& session, std::shared_ptr<const ir::Node> core, std::vector<Tuned> choices,
               SymbolValues typical);

  /// With the choice that promises most for this work.
  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override;
  [[nodiscard]] std::string tactic() const override { return choices_[0].tactics[0]->name(); }
  [[nodiscard]] bool reads_input(std::size_t index) const override;

 private:
  void warn_if_slow(const Tactic& tactic, SymbolValues symbols) const;

  const Session& session_;
  std::shared_ptr<const ir::Node> core_;
  std::vector<Tuned> choices_;
  Forecast forecast_;
  mutable std::atomic<bool> has_warned_ = false;
};

}  // namespace propfan::cuda
