// The moments of a product's result (passes/fold_norms.h), for tactics that do not write them.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::cuda {

/// A copy of such a Product with its first result alone.
std::shared_ptr<const ir::Node> without_moments(const ir::Node& node);

/// Reads `rows` as the output 0, and writes their moments as the output 1.
KernelCall moments_call(Session& session, const ir::Type& rows, SymbolValues symbols);

/// `product` is a tactic for that copy, whose site this is.
std::unique_ptr<Tactic> then_moments(const Site& site, std::unique_ptr<Tactic> product);

}  // namespace propfan::cuda
