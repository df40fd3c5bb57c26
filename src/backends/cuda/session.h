// What the parts of one engine's CUDA back end share.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "backends/cuda/driver/compiler.h"

namespace propfan::cuda {

/// What kernels tell the host, as numbers from a Session; 0 is nothing. kernels/common.cuh has the other side.
struct Reports {
  int fault = 0;
  std::array<int, 63> overflows = {};  // each at its number's remainder
};

/// An object that a tactic makes on first use and keeps in a Session or a Queue, such as a library's handle.
class Shared {
 public:
  template <class T, class... Args>
  T& get(Args&&... arguments) {
    const std::scoped_lock lock(mutex_);
    if (!object_) object_ = std::make_shared<T>(std::forward<Args>(arguments)...);
    return *static_cast<T*>(object_.get());
  }

  void reset() { object_.reset(); }

 private:
  std::mutex mutex_;
  std::shared_ptr<void> object_;
};

class Session {
 public:
  explicit Session(const runtime::BackendOptions& chosen)
      : options(chosen),
        gpu(open_gpu(chosen.load.device.value_or(Device::cuda()).index)),
        compiler(gpu, *chosen.store) {}

  ~Session() {
    const ContextScope scope(gpu.context);
    cublas.reset();
    cudnn.reset();
  }

  /// The number that a kernel reports to have this message thrown; never 0.
  int register_fault(std::string message);
  /// The number that a kernel reports when the node's result overflows float16; 0 if it is not to be guarded.
  int register_guard(const ir::Node& node);
  /// The same for float16 values inside a node, whatever its result's type.
  int register_inner_guard(const ir::Node& node);
  /// Clears the reports of work that has ended. Overflows go to the queue, and a fault is thrown.
  void deliver(Reports& reports, runtime::Queue& queue);

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const {
    return cuda::allocate(gpu, bytes, options.load.allocator);
  }

  const runtime::BackendOptions options;
  const Gpu gpu;
  Compiler compiler;
  Shared cublas;
  Shared cudnn;
  std::atomic<bool> has_warned_of_graphs = false;

 private:
  std::mutex mutex_;
  std::vector<std::string> faults_;
  std::vector<ir::Site> guarded_;
};

}  // namespace propfan::cuda
