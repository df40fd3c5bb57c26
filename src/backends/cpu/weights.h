// Weights in the order in which a kernel reads them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cpu/simd/routines.h"
#include "ir/graph.h"
#include "propfan/allocator.h"

namespace propfan::cpu {

using Packed = std::shared_ptr<const float>;
using Unpack = std::function<void(const float* packed, float* source)>;

/// Lets all nodes that read one constant in one way share a packed copy. Thread-safe.
class WeightCache {
 public:
  explicit WeightCache(std::shared_ptr<Allocator> allocator) : allocator_(std::move(allocator)) {}

  /// `count` floats that `pack` has written. `source` outlives them, and with `form` it decides their content.
  /// With `unpack`, which undoes `pack`, a source that was lent gives up its pages.
  Packed get(const void* source, const std::string& form, Index count, const std::function<void(float*)>& pack,
             Unpack unpack = {});

  /// As Backend::lend_weights and Backend::restore_weights. A later `lend` is for a program that was compiled after a
  /// `restore`: the weights that it has only packed too give up their pages again.
  void lend(const ir::Graph& graph);
  void restore();

 private:
  struct Loan {
    Tensor tensor;
    Packed packed = {};  // null while the tensor has its content
    Unpack unpack = {};
    std::weak_ptr<const float> copy = {};  // what `unpack` reads, also while the tensor has its content
    bool is_asked_for = false;             // since the last `restore`

    void drop();
    void repay();
  };

  void lend_again(const ir::Graph& graph);

  std::shared_ptr<float> allocate(Index count);

  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<float> slab_;
  Index slab_floats_ = 0;
  Index slab_used_ = 0;
  std::mutex mutex_;
  std::map<std::pair<const void*, std::string>, std::weak_ptr<const float>> entries_;
  std::map<const void*, Loan> loans_;
  bool is_restored_ = false;
};

}  // namespace propfan::cpu
