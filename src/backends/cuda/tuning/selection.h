// Gives each node of a program its kernel: offers tactics, compiles them side by side, and tunes or recalls the choice.
#pragma once

#include "backends/cuda/session.h"

namespace propfan::cuda {

/// As Backend::compile_for_range. $PROPFAN_CUDA_TACTIC, if set, keeps only the tactics whose names start with it, for
/// the nodes that have one.
std::vector<std::unique_ptr<runtime::Kernel>> select_kernels(Session& session, std::span<const ir::Node* const> nodes,
                                                             SymbolValues typical,
                                                             std::span<const runtime::FurtherSize> further = {});

}  // namespace propfan::cuda
