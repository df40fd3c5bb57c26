// Chooses among the tactics of a node by timing them, and remembers the choice.
#pragma once

#include <span>

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

class Tuner {
 public:
  /// `nodes` is the whole program, whose weights decide what is still in the cache when a node runs.
  Tuner(const Resources& resources, const runtime::BackendOptions& options, std::span<const ir::Node* const> nodes,
        SymbolValues typical);

  KernelPtr choose(const ir::Node& node, const std::vector<Tactic>& tactics);

 private:
  [[nodiscard]] std::string key_of(const ir::Node& node) const;
  [[nodiscard]] const Tactic& fastest(const ir::Node& node, const std::vector<Tactic>& tactics) const;
  void read_other_weights(const ir::Node& node) const;

  const Resources& resources_;
  const runtime::BackendOptions& options_;
  std::span<const ir::Node* const> nodes_;
  SymbolValues typical_;
  std::string processor_;
};

}  // namespace propfan::cpu
