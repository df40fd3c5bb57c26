// Computing a program's node with the evaluator, for the nodes that a back end leaves.
#pragma once

#include "runtime/backend.h"

namespace propfan::runtime {

/// eval::evaluate, extended to Fused nodes and to inputs that are Views. The addresses are on the host.
void evaluate_on_host(const ir::Node& node, SymbolValues symbols, const Arguments& arguments,
                      ir::RandomKeys random_keys);

/// The same as a Kernel, for a back end that shares host memory.
std::unique_ptr<Kernel> make_host_kernel(const ir::Node& node);

}  // namespace propfan::runtime
