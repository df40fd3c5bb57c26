// A node as its tactics see it, and all the tactics that are offered for it.
#pragma once

#include "backends/cuda/tactics/prepared_operands.h"

namespace propfan::cuda {

/// A norm's prologue and the result's moments are set apart.
struct Subject {
  explicit Subject(const ir::Node& node);

  /// Likeliest first. $PROPFAN_CUDA_TACTIC has starts of names, with `|` between them: if any match, only those.
  [[nodiscard]] Tactics tactics(Session& session, SymbolValues sizes) const;

  bool stores_moments;
  std::shared_ptr<const ir::Node> single;
  std::optional<NormPrologue> prologue;
  std::shared_ptr<const ir::Node> whole;
  std::shared_ptr<const ir::Node> core;
};

}  // namespace propfan::cuda
