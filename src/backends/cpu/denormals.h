// Which kernels must compute with denormal numbers. The others flush them to zero, since many processors take over a
// hundred cycles for each product that meets one.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// By node id: whether a denormal operand or result can show in what the graph computes.
struct DenormalKeepers {
  std::vector<bool> kernels;
  std::vector<bool> rests;  // of products, which are judged apart from the product itself
};

DenormalKeepers find_denormal_keepers(const ir::Graph& graph);

KernelPtr keep_denormals(KernelPtr kernel);

}  // namespace propfan::cpu
