// The rest of a product's epilogue, which runs as an element-wise region on the rows that the product has just
// finished.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Is told of `count` neighbouring results that are complete, by the thread with that slot. May be empty.
using Finish = std::function<void(const float* results, Index count, int slot)>;

/// A product that tells of each of its results once, in whole rows, while they are in the cache.
class BandedLaunch : public runtime::Launch {
 public:
  virtual void run_bands(const Arguments& arguments, const Finish& finish) const = 0;
  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const final { run_bands(arguments, {}); }
};

using BandedFunction = std::function<void(const Arguments&, const Finish&)>;
/// Without `has_bands` it is a plain Launch, whose function gets an empty Finish.
LaunchPtr make_product_launch(BandedFunction function, Index workspace_bytes, bool has_bands);

/// The shape of the result before the rest, which is what a tactic writes. Any other node's is that of its result.
Shape shape_before_rest(const ir::Node& node, SymbolValues symbols);

/// Completes the kernel of any tactic. Unless that plans a BandedLaunch, the rest runs when all rows are done.
KernelPtr add_rest(const Resources& resources, const ir::Node& node, KernelPtr product, bool keeps_denormals);

}  // namespace propfan::cpu
