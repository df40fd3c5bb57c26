// Keeps a table of the blocks that are out.
#include "propfan/logging_allocator.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/guard.h"
#include "core/log.h"
#include "engine/devices.h"

namespace propfan {

struct LoggingAllocator::Impl {
  struct Block {
    Device device;
    std::size_t bytes = 0;
    std::size_t number = 0;
    std::shared_ptr<void> memory;  // if there is no `source`
  };
  /// A back end that serves only to allocate.
  struct Opened {
    runtime::BackendOptions options;
    std::unique_ptr<runtime::Backend> backend;
  };

  std::shared_ptr<void> from_device(Device device, std::size_t bytes, std::size_t alignment) {
    if (device.kind != Device::Kind::cuda) {
      const std::align_val_t aligned{alignment};
      return {::operator new(bytes, aligned, std::nothrow), [=](void* data) { ::operator delete(data, aligned); }};
    }
    if (alignment > runtime::memory_alignment) return nullptr;
    const std::scoped_lock lock(mutex);
    Opened& gpu = gpus[device.index];
    gpu.options.load.device = device;
    if (!gpu.backend) gpu.backend = engine::open_backend(gpu.options);
    try {
      return gpu.backend->allocate(bytes);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory) throw;
      return nullptr;
    }
  }

  std::shared_ptr<Allocator> source;
  std::mutex mutex;
  std::map<int, Opened> gpus;
  std::map<void*, Block> blocks;
  Usage usage;
};

LoggingAllocator::LoggingAllocator(std::shared_ptr<Allocator> source) try : impl_(std::make_unique<Impl>()) {
  impl_->source = std::move(source);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

LoggingAllocator::~LoggingAllocator() {
  for (const auto& [data, block] : impl_->blocks) {
    log_at(Severity::error, "leak: block {} of {} bytes at {} on {} was never released", block.number, block.bytes,
           data, to_string(block.device));
  }
}

void* LoggingAllocator::allocate(Device device, std::size_t bytes, std::size_t alignment) try {
  Impl::Block block = {device, bytes, 0, impl_->source ? nullptr : impl_->from_device(device, bytes, alignment)};
  void* const data = impl_->source ? impl_->source->allocate(device, bytes, alignment) : block.memory.get();
  if (data == nullptr) {
    log_at(Severity::info, "cannot allocate {} bytes on {}", bytes, to_string(device));
    return nullptr;
  }
  Usage now;
  {
    const std::scoped_lock lock(impl_->mutex);
    Usage& usage = impl_->usage;
    block.number = ++usage.allocations;
    ++usage.blocks;
    usage.bytes += bytes;
    usage.peak_bytes = std::max(usage.peak_bytes, usage.bytes);
    impl_->blocks[data] = std::move(block);
    now = usage;
  }
  log_at(Severity::info, "allocated block {}: {} bytes at {} on {}; {} bytes are out", now.allocations, bytes, data,
         to_string(device), now.bytes);
  return data;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

void LoggingAllocator::deallocate(Device device, void* data, std::size_t bytes) noexcept {
  std::unique_lock lock(impl_->mutex);
  const auto entry = impl_->blocks.extract(data);
  if (entry) {
    --impl_->usage.blocks;
    impl_->usage.bytes -= entry.mapped().bytes;
  }
  lock.unlock();
  if (!entry)
    return log_at(Severity::error, "{} on {} is released, but it is no block that is out", data, to_string(device));
  if (impl_->source) impl_->source->deallocate(device, data, bytes);
  log_at(Severity::info, "released block {}: {} bytes at {} on {}", entry.mapped().number, bytes, data,
         to_string(device));
}

LoggingAllocator::Usage LoggingAllocator::usage() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->usage;
}

}  // namespace propfan
