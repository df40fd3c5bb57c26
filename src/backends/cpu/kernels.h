// The kernels of the CPU back end, and what they share. Arithmetic kernels take float32.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backends/cpu/simd/routines.h"
#include "backends/cpu/thread_pool.h"
#include "ir/product.h"
#include "runtime/backend.h"

namespace propfan::cpu {

using KernelPtr = std::unique_ptr<runtime::Kernel>;
using LaunchPtr = std::unique_ptr<runtime::Launch>;
using runtime::Arguments;

class WeightPacker;

/// What an engine computes with. It outlives the engine's kernels.
struct Resources {
  const Routines& simd;
  int threads;
  WeightPacker& weights;
  std::size_t workspace_bytes;  // the most for what a kernel can do without

  /// How many threads are worth their start for work that takes one about this long.
  [[nodiscard]] int threads_for(double nanoseconds) const {
    return static_cast<int>(std::clamp<double>(nanoseconds / 2500, 1, threads));
  }
};

/// Splits `count` items of about `nanoseconds` each into tasks for the pool.
class Split {
 public:
  Split(const Resources& resources, Index count, double nanoseconds)
      : count_(count),
        threads_(resources.threads_for(static_cast<double>(count) * nanoseconds)),
        tasks_(std::min<Index>(count, threads_ == 1 ? 1 : 8 * threads_)) {}

  [[nodiscard]] int threads() const { return threads_; }

  /// Calls `function(begin, end, slot)` on ranges that cover the items.
  template <class Function>
  void run(const Function& function) const {
    parallel_for(threads_, tasks_,
                 [&](Index task, int slot) { function(count_ * task / tasks_, count_ * (task + 1) / tasks_, slot); });
  }

 private:
  Index count_;
  int threads_;
  Index tasks_;
};

/// A Launch that calls `function(arguments)`.
template <class Function>
LaunchPtr make_launch(Function function, Index workspace_bytes = 0) {
  class FunctionLaunch final : public runtime::Launch {
   public:
    FunctionLaunch(Function&& function, Index bytes) : function_(std::move(function)), bytes_(bytes) {}
    void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override { function_(arguments); }
    [[nodiscard]] std::size_t workspace_bytes() const override { return bytes_; }

   private:
    Function function_;
    Index bytes_;
  };
  return std::make_unique<FunctionLaunch>(std::move(function), workspace_bytes);
}

/// With `packed`, the kernel has its own copy of input 1.
KernelPtr make_kernel(std::string tactic, std::function<LaunchPtr(SymbolValues)> plan, bool packed = false);
/// For a kernel that has its own copies of these inputs.
KernelPtr make_packed_kernel(std::string tactic, std::function<LaunchPtr(SymbolValues)> plan,
                             std::vector<std::size_t> packed);

constexpr Index float_bytes = sizeof(float);

/// Null if the node has no such input.
inline const float* floats(const Arguments& arguments, std::size_t index) {
  return index < arguments.inputs.size() ? static_cast<const float*>(arguments.inputs[index]) : nullptr;
}
inline float* result_floats(const Arguments& arguments) { return static_cast<float*>(arguments.outputs[0]); }
inline float* workspace_floats(const Arguments& arguments) { return static_cast<float*>(arguments.workspace); }
/// Of a product.
inline Destination destination(const Arguments& arguments, const Activation& activation) {
  return {result_floats(arguments), floats(arguments, ir::ProductInput::bias),
          floats(arguments, ir::ProductInput::residual), activation};
}

inline Shape shape_of(ir::Expr x, SymbolValues symbols) { return evaluate(x.shape(), symbols); }
/// In elements, whether it is dense or a View.
Shape strides_of(ir::Expr x, SymbolValues symbols);
/// The product of the sizes from `begin` up to `end`.
Index count_of(const Shape& shape, std::size_t begin, std::size_t end);
/// Null unless it is a Constant.
const float* constant_floats(ir::Expr x);
Activation find_activation(const Routines& simd, const ir::Node& node);
[[noreturn]] void fail_index(const ir::Node& node, Index index, Index size);
/// Wraps a negative index, and throws for one that is out of range.
inline Index checked_index(const ir::Node& node, Index index, Index size) {
  if (static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(size)) [[likely]] {
    return index;
  }
  if (index < -size || index >= size) fail_index(node, index, size);
  return index + size;
}
inline bool are_neighbours(const ir::Ints& axes) {
  return !axes.empty() && axes.back() - axes.front() + 1 == std::ssize(axes);
}

/// One way to compute a node.
struct Tactic {
  std::string name;
  std::function<KernelPtr(const Resources&, const ir::Node&)> make;
};

/// The likely fastest comes first.

std::vector<Tactic> conv_tactics(const Routines& simd, const ir::Node& node, SymbolValues typical);

KernelPtr make_matmul(const Resources& resources, const ir::Node& node);
KernelPtr make_recurrence(const Resources& resources, const ir::Node& node);
KernelPtr make_attention(const Resources& resources, const ir::Node& node);
KernelPtr make_norm(const Resources& resources, const ir::Node& node);
KernelPtr make_softmax(const Resources& resources, const ir::Node& node);
/// The axes are neighbours, and the operation is not `mul`.
KernelPtr make_reduce(const Resources& resources, const ir::Node& node);
KernelPtr make_window(const Resources& resources, const ir::Node& node);

/// Whether it is an 8-bit MatMul or Conv that this processor computes on bytes. That is the 8-bit form of ir/ops.h, or
/// an integer product.
bool has_byte_kernel(const Routines& simd, const ir::Node& node);
KernelPtr make_byte_product(const Resources& resources, const ir::Node& node, SymbolValues typical);

// These take any element type.
KernelPtr make_region(const Resources& resources, const ir::Node& node);
KernelPtr make_concat(const Resources& resources, const ir::Node& node);
KernelPtr make_pad(const Resources& resources, const ir::Node& node);
KernelPtr make_gather(const Resources& resources, const ir::Node& node);
KernelPtr make_sort(const Resources& resources, const ir::Node& node);
KernelPtr make_dims(const ir::Node& node);

// These give null for a rare type.
KernelPtr make_scatter(const Resources& resources, const ir::Node& node);
KernelPtr make_iota(const Resources& resources, const ir::Node& node);

/// Whether it is an ArgReduce, a PrefixScan or a Reduce that `make_along_axis` takes.
bool works_along_axis(const Routines& simd, const ir::Node& node);
KernelPtr make_along_axis(const Resources& resources, const ir::Node& node);

/// Leaves the node to the evaluator, without ending the program's segment.
LaunchPtr plan_evaluated(const ir::Node& node, SymbolValues symbols);

}  // namespace propfan::cpu
