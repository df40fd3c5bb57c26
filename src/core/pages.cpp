// Drops pages with madvise.
#include "core/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace propfan {

void drop_pages(std::span<const std::byte> bytes) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  if (bytes.size() < before + page) return;
  // A failure, as for locked memory, only leaves the pages where they are.
  ::madvise(const_cast<std::byte*>(bytes.data() + before), (bytes.size() - before) / page * page, MADV_DONTNEED);
}

}  // namespace propfan
