// Largest buffer first, each into the tightest gap among those that are alive with it.
#include "runtime/memory_planner.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "runtime/backend.h"

namespace propfan::runtime {
namespace {

std::size_t padded(std::size_t bytes) { return (bytes + memory_alignment - 1) / memory_alignment * memory_alignment; }

bool ends_before(const Lifetime& a, const Lifetime& b, const Precedence* order) {
  const auto is_done = [&](std::size_t step) {
    const auto follows = [&](std::size_t writer) { return order->precedes(step, writer); };
    return follows(b.first) && std::ranges::all_of(b.writers, follows);
  };
  return a.last < b.first && (order == nullptr || (is_done(a.first) && std::ranges::all_of(a.readers, is_done)));
}

/// `placed` is sorted by offset.
std::size_t tightest_gap(const std::vector<Lifetime>& placed, const Lifetime& buffer, const Precedence* order) {
  constexpr std::size_t none = std::numeric_limits<std::size_t>::max();
  std::size_t best = none;
  std::size_t best_size = none;
  std::size_t free_from = 0;
  for (const Lifetime& other : placed) {
    if (ends_before(other, buffer, order) || ends_before(buffer, other, order)) continue;
    if (other.offset >= free_from + buffer.bytes && other.offset - free_from < best_size) {
      best = free_from;
      best_size = other.offset - free_from;
    }
    free_from = std::max(free_from, other.offset + padded(other.bytes));
  }
  return best == none ? free_from : best;
}

}  // namespace

std::size_t place_in_arena(std::span<Lifetime> buffers, const Precedence* order) {
  std::vector<Lifetime*> by_size;
  for (Lifetime& buffer : buffers) {
    buffer.offset = 0;
    if (buffer.bytes != 0) by_size.push_back(&buffer);
  }
  std::ranges::stable_sort(by_size, std::greater<>(), &Lifetime::bytes);

  std::vector<Lifetime> placed;
  std::size_t total = 0;
  for (Lifetime* buffer : by_size) {
    buffer->offset = tightest_gap(placed, *buffer, order);
    total = std::max(total, buffer->offset + padded(buffer->bytes));
    if (total > std::numeric_limits<std::size_t>::max() / 4) {
      fail(ErrorCode::out_of_memory, "the model's tensors at these sizes are larger than any memory");
    }
    placed.insert(std::ranges::upper_bound(placed, buffer->offset, {}, &Lifetime::offset), *buffer);
  }
  return total;
}

void add_reuses(std::span<const Lifetime> placed, std::span<std::vector<std::size_t>> earlier) {
  for (const Lifetime& later : placed) {
    for (const Lifetime& old : placed) {
      const std::size_t end = std::min(old.offset + old.bytes, later.offset + later.bytes);
      if (old.last >= later.first || std::max(old.offset, later.offset) >= end) continue;
      const auto wait = [&](std::size_t writer) {
        earlier[writer].push_back(old.first);
        earlier[writer].insert(earlier[writer].end(), old.readers.begin(), old.readers.end());
      };
      wait(later.first);
      std::ranges::for_each(later.writers, wait);
    }
  }
}

std::size_t peak_bytes(std::span<const Lifetime> buffers) {
  std::size_t peak = 0;
  for (const Lifetime& newest : buffers) {
    std::size_t live = 0;
    for (const Lifetime& other : buffers) {
      if (other.first <= newest.first && newest.first <= other.last) live += other.bytes;
    }
    peak = std::max(peak, live);
  }
  return peak;
}

}  // namespace propfan::runtime
