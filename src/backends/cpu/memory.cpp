// Allocates host memory, in huge pages where it is large.
#include "backends/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "runtime/backend.h"

namespace propfan::cpu {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;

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
  const bool huge = bytes >= huge_page;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? huge_page : runtime::memory_alignment, bytes) != 0) fail_allocation(bytes);
  if (huge) madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);  // only advice: failure does no harm
  return {data, [](void* memory) { std::free(memory); }};
}

}  // namespace propfan::cpu
