// Giving memory back to the system while keeping its addresses.
#pragma once

#include <cstddef>
#include <span>

namespace propfan {

/// Frees the whole pages within private memory or a file's mapping. Their content is unspecified until it is written.
void drop_pages(std::span<const std::byte> bytes);

}  // namespace propfan
