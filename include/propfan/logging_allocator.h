// An allocator for finding out where device memory goes.
#pragma once

#include <cstddef>
#include <memory>

#include "propfan/allocator.h"

namespace propfan {

/// Logs each allocation and release as `info`. When it is destroyed, it logs each block that is still out as an error.
class LoggingAllocator final : public Allocator {
 public:
  struct Usage {
    std::size_t blocks = 0;  // that are out now
    std::size_t bytes = 0;
    std::size_t peak_bytes = 0;
    std::size_t allocations = 0;  // so far
  };

  /// The memory comes from `source`, or with none from the device itself.
  explicit LoggingAllocator(std::shared_ptr<Allocator> source = nullptr);
  ~LoggingAllocator() override;

  void* allocate(Device device, std::size_t bytes, std::size_t alignment) override;
  void deallocate(Device device, void* data, std::size_t bytes) noexcept override;

  [[nodiscard]] Usage usage() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace propfan
