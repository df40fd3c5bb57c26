// Both are advice to the system, through madvise.
#include "core/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

namespace propfan {

void* allocate_aligned(std::size_t bytes, std::size_t alignment) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  const bool is_huge = bytes >= huge_page;
  if (is_huge) alignment = huge_page;
  if (bytes > PTRDIFF_MAX) return nullptr;
  void* const data = std::aligned_alloc(alignment, (bytes + alignment - 1) / alignment * alignment);
  if (is_huge && data != nullptr) ::madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);  // may fail
  return data;
}

void drop_pages(std::span<const std::byte> bytes) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  if (bytes.size() < before + page) return;
  // A failure, as for locked memory, only leaves the pages where they are.
  ::madvise(const_cast<std::byte*>(bytes.data() + before), (bytes.size() - before) / page * page, MADV_DONTNEED);
}

}  // namespace propfan
