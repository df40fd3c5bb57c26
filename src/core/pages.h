// Taking memory in large pages, and giving it back to the system while keeping its addresses.
#pragma once

#include <cstddef>
#include <span>

namespace propfan {

/// For `std::free`; null if there is none. A large block is in huge pages, since most of the time that it takes to fill
/// one goes to page faults.
void* allocate_aligned(std::size_t bytes, std::size_t alignment);

/// Frees the whole pages within private memory or a file's mapping. Their content is unspecified until it is written.
void drop_pages(std::span<const std::byte> bytes);

}  // namespace propfan
