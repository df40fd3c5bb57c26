// Strided copies, transpositions and padding, for elements of 1, 2, 4 and 8 bytes.
#include "backends/cpu/strided.h"

#include <cstring>

namespace propfan::cpu {
namespace {

template <class T>
void copy_steps(const std::byte* from, Index from_step, std::byte* to, Index to_step, Index count) {
#pragma GCC unroll 4
  for (Index i = 0; i < count; ++i, from += from_step * Index{sizeof(T)}, to += to_step * Index{sizeof(T)}) {
    std::memcpy(to, from, sizeof(T));
  }
}

/// Every other element, a cache line at a time. Returns how many it copied; the last is never among them, since each
/// line ends with an element that is left out.
template <class T>
Index copy_alternate(const std::byte* from, std::byte* to, Index count) {
  constexpr Index lot = 32 / sizeof(T);
  constexpr std::uintptr_t ahead = 16384;
  Index done = 0;
  for (; done + lot < count; done += lot, from += 64, to += 32) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + ahead));
    std::array<T, 2 * lot> pairs;
    std::array<T, lot> firsts;
    std::memcpy(pairs.data(), from, sizeof(pairs));
    for (Index i = 0; i < lot; ++i) firsts[i] = pairs[2 * i];
    std::memcpy(to, firsts.data(), sizeof(firsts));
  }
  return done;
}

template <class T>
void copy_stretches(const std::byte* from, const Axes& axes, Index first, Index count, std::byte* to) {
  const Index stride = axes.back().stride;
  for_each_stretch(axes, first, count, [&](Index offset, Index length) {
    const std::byte* source = from + offset * Index{sizeof(T)};
    std::byte* target = std::exchange(to, to + length * sizeof(T));
    if (stride == 1) {
      std::memcpy(target, source, length * sizeof(T));
      return;
    }
    Index done = 0;
    if (stride == 0) {
      std::array<T, 32 / sizeof(T)> pattern;
      std::memcpy(pattern.data(), source, sizeof(T));
      pattern.fill(T{pattern[0]});
      for (; done + std::ssize(pattern) <= length; done += std::ssize(pattern)) {
        std::memcpy(target + done * sizeof(T), pattern.data(), sizeof(pattern));
      }
    }
    if (stride == 2) done = copy_alternate<T>(source, target, length);
    copy_steps<T>(source + done * stride * Index{sizeof(T)}, stride, target + done * sizeof(T), 1, length - done);
  });
}

/// A last axis that is very short is not worth a loop, so whole rows are copied a column at a time.
template <class T>
void copy_typed(const std::byte* from, const Axes& axes, Index first, Index count, std::byte* to) {
  constexpr Index bytes = sizeof(T), most_rows = 512;
  const Axis inner = axes.back();
  const Axis outer = axes.size() > 1 ? axes[axes.size() - 2] : Axis{};
  if (inner.size > 7 || outer.size < 16) return copy_stretches<T>(from, axes, first, count, to);
  for (const Index end = first + count; first < end;) {
    const Index into_row = first % inner.size;
    const Index rows = std::min({(end - first) / inner.size, outer.size - first / inner.size % outer.size, most_rows});
    Index length = rows * inner.size;
    if (into_row > 0 || rows == 0) {
      length = std::min(inner.size - into_row, end - first);
      copy_stretches<T>(from, axes, first, length, to);
    } else {
      const std::byte* corner = from + offset_of(axes, first) * bytes;
      for (Index column = 0; column < inner.size; ++column) {
        copy_steps<T>(corner + column * inner.stride * bytes, outer.stride, to + column * bytes, inner.size, rows);
      }
    }
    first += length;
    to += length * bytes;
  }
}

/// Swaps the last axis with the one that is contiguous in the source, a block at a time.
void transpose_all(const Resources& resources, const float* from, const Axes& axes, float* to) {
  const auto contiguous = std::ranges::find(axes, 1, &Axis::stride) - axes.begin();
  Index to_stride = 1;
  for (Index axis = contiguous + 1; axis < std::ssize(axes); ++axis) to_stride *= axes[axis].size;
  const Index rows = axes.back().size;
  const Index from_stride = axes.back().stride;
  const Index columns = axes[contiguous].size;
  const Index inner = to_stride / rows;
  const Index block_rows = std::min(rows, 4096 / std::min<Index>(columns, 64));
  const Index block_columns = std::min(columns, 4096 / block_rows);
  const Index row_blocks = divide_up(rows, block_rows);
  const Index blocks = row_blocks * divide_up(columns, block_columns);
  const Split split(resources, count_of(axes) / (rows * columns) * blocks,
                    0.25 * static_cast<double>(block_rows * block_columns));
  split.run([&](Index begin, Index end, int /*slot*/) {
    for (Index item = begin; item < end; ++item) {
      // Where the plane starts in the result. The axes after the contiguous one give `inner` planes.
      const Index plane = item / blocks;
      const Index start = plane / inner * to_stride * columns + plane % inner * rows;
      const Index row = item % blocks % row_blocks * block_rows;
      const Index column = item % blocks / row_blocks * block_columns;
      resources.simd.transpose(from + offset_of(axes, start) + row * from_stride + column, from_stride,
                               to + start + column * to_stride + row, to_stride, std::min(block_rows, rows - row),
                               std::min(block_columns, columns - column));
    }
  });
}

}  // namespace

Axes make_axes(const Shape& shape, const Shape& strides, std::size_t count) {
  Axes axes(count);
  for (std::size_t axis = 0; axis < count; ++axis) axes[axis] = {shape[axis], strides[axis]};
  return axes;
}

Axes collapse(const Axes& axes) {
  Axes merged;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (!merged.empty() && merged.back().stride == axis.size * axis.stride) {
      merged.back() = {merged.back().size * axis.size, axis.stride};
    } else {
      merged.push_back(axis);
    }
  }
  if (merged.empty()) merged.push_back({1, 1});
  return merged;
}

Index count_of(const Axes& axes) {
  Index count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

void copy_stretch(const std::byte* from, const Axes& axes, Index element_bytes, Index first, Index count,
                  std::byte* to) {
  auto* copy = element_bytes == 4   ? copy_typed<std::uint32_t>
               : element_bytes == 8 ? copy_typed<std::uint64_t>
               : element_bytes == 2 ? copy_typed<std::uint16_t>
                                    : copy_typed<std::uint8_t>;
  copy(from, axes, first, count, to);
}

bool is_transposition(const Axes& axes, Index element_bytes) {
  return element_bytes == float_bytes && axes.back().stride > 1 &&
         std::ranges::find(axes, 1, &Axis::stride) != axes.end();
}

void copy_all(const Resources& resources, const std::byte* from, const Axes& axes, Index element_bytes, std::byte* to) {
  if (is_transposition(axes, element_bytes)) {
    return transpose_all(resources, reinterpret_cast<const float*>(from), axes, reinterpret_cast<float*>(to));
  }
  Split(resources, count_of(axes), axes.back().stride == 1 ? 0.1 : 0.3).run([&](Index begin, Index end, int /*slot*/) {
    copy_stretch(from, axes, element_bytes, begin, end - begin, to + begin * element_bytes);
  });
}

Padding::Padding(const Shape& shape, const Shape& before, const Shape& after, Index element_bytes)
    : shape_(shape), before_(before), padded_(shape), element_bytes_(element_bytes) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    padded_[axis] += before[axis] + after[axis];
    if (padded_[axis] != shape[axis]) last_padded_ = axis;
  }
}

void Padding::run(const Resources& resources, const void* from, const void* fill, void* to) const {
  const Index inner = count_of(shape_, last_padded_ + 1, shape_.size());
  const Index length = shape_[last_padded_] * inner;
  const Index padded_length = padded_[last_padded_] * inner;
  const Index lead = before_[last_padded_] * inner;
  static const Axes repeated = {{std::numeric_limits<Index>::max(), 0}};
  const auto write_fill = [&](std::byte* target, Index count) {
    copy_stretch(static_cast<const std::byte*>(fill), repeated, element_bytes_, 0, count, target);
  };
  const Index bytes = element_bytes_;
  const Split split(resources, count_of(padded_, 0, last_padded_), 2 + 0.1 * static_cast<double>(padded_length));
  split.run([&](Index begin, Index end, int /*slot*/) {
    const Index plane_rows = last_padded_ > 0 ? padded_[last_padded_ - 1] : 1;
    const Index rows_before = last_padded_ > 0 ? before_[last_padded_ - 1] : 0;
    const Index rows_inside = last_padded_ > 0 ? shape_[last_padded_ - 1] : 1;
    const bool has_short_rows = length * bytes <= 16;
    for (Index row = begin, count = 0; row < end; row += count) {
      const Index first = row % plane_rows - rows_before;  // in a plane of the source
      count = std::min(plane_rows - row % plane_rows, end - row);
      const std::optional<Index> plane = source_plane(row / plane_rows);
      std::byte* target = static_cast<std::byte*>(to) + row * padded_length * bytes;
      if (has_short_rows) write_fill(target, count * padded_length);
      for (Index place = first; place < first + count; ++place, target += padded_length * bytes) {
        if (!plane || place < 0 || place >= rows_inside) {
          if (!has_short_rows) write_fill(target, padded_length);
          continue;
        }
        const std::byte* source = static_cast<const std::byte*>(from) + (*plane * rows_inside + place) * length * bytes;
        if (has_short_rows) {
          for (Index byte = 0; byte < length * bytes; ++byte) target[lead * bytes + byte] = source[byte];
          continue;
        }
        write_fill(target, lead);
        std::memcpy(target + lead * bytes, source, length * bytes);
        write_fill(target + (lead + length) * bytes, padded_length - lead - length);
      }
    }
  });
}

std::optional<Index> Padding::source_plane(Index plane) const {
  Index source = 0;
  Index stride = 1;
  for (Index axis = static_cast<Index>(last_padded_) - 2; axis >= 0; plane /= padded_[axis--]) {
    const Index place = plane % padded_[axis] - before_[axis];
    if (place < 0 || place >= shape_[axis]) return std::nullopt;
    source += place * stride;
    stride *= shape_[axis];
  }
  return source;
}

}  // namespace propfan::cpu
