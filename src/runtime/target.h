// The device that an engine's programs are compiled for, and the constants that they keep on it.
#pragma once

#include <map>
#include <mutex>

#include "runtime/backend.h"

namespace propfan::runtime {

/// Thread-safe. It outlives the programs.
class Target {
 public:
  explicit Target(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  [[nodiscard]] Backend& backend() const { return *backend_; }

  /// The tensor in device memory. Programs that hold the same tensor share one copy.
  std::shared_ptr<void> upload(const Tensor& tensor);

 private:
  std::unique_ptr<Backend> backend_;
  std::mutex mutex_;
  std::map<std::pair<const void*, std::size_t>, std::weak_ptr<void>> uploads_;  // by host address and size
  std::size_t sweep_at_ = 1024;
};

}  // namespace propfan::runtime
