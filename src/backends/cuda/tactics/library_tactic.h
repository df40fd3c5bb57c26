// What the tactics that call cuBLASLt and cuDNN share.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::cuda {

/// Unless it is `fused`, the library computes the bare product and a kernel of ours finishes it. That kernel also does
/// the rest of a region, and guards against overflow. It takes long to write, so the library's suggestions share it.
struct Finish {
  Finish(const Site& site, bool is_fused) : fused(is_fused), kernel(make_finisher(site, is_fused)) {}

  bool fused;
  std::shared_ptr<const Tactic> kernel;
};

/// The library's `rank`th suggestion. That ranking is timed only at the typical sizes; other sizes take its first.
class LibraryTactic : public Tactic {
 public:
  LibraryTactic(const char* library, const Site& site, const Finish& finish, int rank);

  [[nodiscard]] std::vector<const Function*> functions() const override;
  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const final;

 protected:
  /// Null if the library has no such suggestion. No input is empty.
  [[nodiscard]] virtual std::unique_ptr<runtime::Launch> plan_call(SymbolValues symbols, bool fused,
                                                                   int rank) const = 0;

  [[nodiscard]] Session& session() const { return session_; }
  [[nodiscard]] const ir::Node& node() const { return node_; }

 private:
  [[nodiscard]] std::vector<Shape> operand_shapes(SymbolValues symbols) const;

  Session& session_;
  const ir::Node& node_;
  Finish finish_;
  bool has_sums_in_workspace_;
  int rank_;
  std::vector<Shape> typical_shapes_;
};

}  // namespace propfan::cuda
