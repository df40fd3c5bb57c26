// Times a node's tactics as they will run, in a graph and with cold weights, and checks the winner's result.
#pragma once

#include "backends/cuda/tuning/chain.h"
#include "backends/cuda/tuning/forecast.h"

namespace propfan::cuda {

class Tuner {
 public:
  /// `queue` has begun. With `weights_are_cold`, the model's weights do not stay in the L2 cache from run to run.
  Tuner(Queue& queue, bool weights_are_cold) : queue_(queue), weights_are_cold_(weights_are_cold) {}

  /// The kernels that tuning this node needs beside its tactics' own.
  static std::vector<const Function*> functions(Session& session, const ir::Node& node);

  struct Timed {
    std::size_t tactic = 0;
    double microseconds = 0;
    std::vector<Sample> nearby = {};  // among its neighbours, at these sizes and on the way to the next
  };

  struct Outcome {
    std::size_t winner = 0;
    bool had_failure = false;              // so the winner may only be the best of what is left
    std::vector<std::size_t> rivals = {};  // checked, and almost as fast
    std::vector<Timed> contenders = {};    // checked, with tiles, and near enough to win at other sizes; fastest first
  };

  /// The index of the fastest tactic that `may_win` and agrees with the last one, which is the plainest. With
  /// $PROPFAN_CUDA_CHECK set, every tactic is checked, and one that fails or disagrees is an error.
  Outcome choose(const ir::Node& node, const Tactics& tactics, SymbolValues typical,
                 const std::function<bool(const Tactic&)>& may_win);

  /// The winner or a rival, whichever is fastest among its neighbours. `chain_with` gives those around a tactic.
  std::size_t break_tie(const Outcome& outcome, SymbolValues sizes,
                        const std::function<std::vector<ChainStep>(std::size_t)>& chain_with);

  /// As `time_chain`, and empty if it fails.
  std::optional<double> time(std::span<const ChainStep> steps, SymbolValues sizes, std::size_t passes);

 private:
  void sweep();

  Queue& queue_;
  bool weights_are_cold_;
  std::shared_ptr<void> sweeper_;  // written to push all else out of the L2 cache
};

}  // namespace propfan::cuda
