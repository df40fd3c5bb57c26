// Allocates host memory, from the caller's allocator if there is one.
#include "backends/cpu/memory.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/pages.h"
#include "runtime/backend.h"

namespace propfan::cpu {
namespace {

[[noreturn]] void fail_allocation(std::size_t bytes) {
  fail(ErrorCode::out_of_memory, "cannot allocate {} bytes of host memory; use smaller inputs or free some memory",
       bytes);
}

}  // namespace

std::shared_ptr<void> allocate_memory(std::size_t bytes, const std::shared_ptr<Allocator>& allocator) {
  bytes = std::max<std::size_t>(bytes, 1);
  if (allocator) {
    void* data = allocator->allocate(Device::cpu(), bytes, runtime::memory_alignment);
    if (data == nullptr) fail_allocation(bytes);
    return {data, [allocator, bytes](void* memory) { allocator->deallocate(Device::cpu(), memory, bytes); }};
  }
  void* data = allocate_aligned(bytes, runtime::memory_alignment);
  if (data == nullptr) fail_allocation(bytes);
  return {data, [](void* memory) { std::free(memory); }};
}

}  // namespace propfan::cpu
