// Sort, with the rows shared out among the threads. The first few of many floats are kept in a heap, and vectors
// skip those that cannot enter it.
#include <bit>

#include "backends/cpu/kernels.h"
#include "eval/evaluate.h"

namespace propfan::cpu {
namespace {

/// The lesser comes first in the result. The two zeros are equal, every NaN is largest, and ties go by index.
std::uint64_t entry_of(float number, Index index, bool descending) {
  constexpr std::uint32_t sign = 1U << 31U, infinity = 0x7f800000;
  const auto bits = std::bit_cast<std::uint32_t>(number);
  const std::uint32_t magnitude = bits & ~sign;
  const std::uint32_t key = magnitude > infinity ? ~0U : bits >= sign ? sign - magnitude : sign + magnitude;
  return std::uint64_t{descending ? ~key : key} << 32U | static_cast<std::uint64_t>(index);
}

Index index_of(std::uint64_t entry) { return static_cast<std::uint32_t>(entry); }

void replace_top(std::span<std::uint64_t> heap, std::uint64_t entry) {
  std::size_t at = 0;
  for (std::size_t child = 1; child < heap.size(); child = 2 * at + 1) {
    child += heap[std::min(child + 1, heap.size() - 1)] > heap[child] ? 1 : 0;
    if (heap[child] < entry) break;
    heap[std::exchange(at, child)] = heap[child];
  }
  heap[at] = entry;
}

/// Leaves the first entries of the row in `heap`, in order.
void find_first(const Routines& simd, const float* row, Index length, bool descending, std::span<std::uint64_t> heap) {
  for (Index at = 0; at < std::ssize(heap); ++at) heap[at] = entry_of(row[at], at, descending);
  std::ranges::make_heap(heap);
  for (Index at = std::ssize(heap); at < length; ++at) {
    if (length - at > simd.lanes) at += simd.skip_beaten(row + at, length - at - 1, row[index_of(heap[0])], descending);
    if (const std::uint64_t entry = entry_of(row[at], at, descending); entry < heap[0]) replace_top(heap, entry);
  }
  std::ranges::sort(heap);
}

LaunchPtr plan_sort(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.result(), symbols);
  const DataType type = node.type().element;
  const Index length = node.input(0).dim(-1).evaluate(symbols);
  const Index count = shape.back();
  const bool descending = node.attributes.flag("descending");
  const bool uses_heap = type == DataType::float32 && (length <= 64 || count <= length / 32) && length < Index{1} << 32;
  const Split split(resources, element_count(shape) / count, static_cast<double>(length + 50 * count));
  const Index heap_entries = uses_heap ? round_up(count, 8) : 0;
  const auto run = [=, &simd = resources.simd](const Arguments& arguments) {
    auto* indices = static_cast<Index*>(arguments.outputs[1]);
    split.run([&](Index begin, Index end, int slot) {
      if (!uses_heap) {
        const auto bytes = static_cast<Index>(size_of(type));
        return eval::sort_rows({type, end - begin, length, count, descending},
                               static_cast<const std::byte*>(arguments.inputs[0]) + begin * length * bytes,
                               static_cast<std::byte*>(arguments.outputs[0]) + begin * count * bytes,
                               indices + begin * count);
      }
      const std::span heap(static_cast<std::uint64_t*>(arguments.workspace) + slot * heap_entries, count);
      for (Index row = begin; row < end; ++row) {
        const float* x = floats(arguments, 0) + row * length;
        find_first(simd, x, length, descending, heap);
        for (Index place = 0; place < count; ++place) {
          indices[row * count + place] = index_of(heap[place]);
          result_floats(arguments)[row * count + place] = x[index_of(heap[place])];
        }
      }
    });
  };
  return make_launch(run, split.threads() * heap_entries * Index{sizeof(std::uint64_t)});
}

}  // namespace

KernelPtr make_sort(const Resources& resources, const ir::Node& node) {
  return make_kernel("rows", [&](SymbolValues symbols) { return plan_sort(resources, node, symbols); });
}

}  // namespace propfan::cpu
