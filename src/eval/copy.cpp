// Strided copies: contiguous runs where there are any, and tiles that fit the cache where there are none.
#include "eval/copy.h"

#include <algorithm>
#include <string>

#include "eval/call.h"

namespace propfan::eval {
namespace {

struct Axis {
  std::int64_t size = 1;
  std::int64_t from = 0;
  std::int64_t to = 0;
};

/// Stands for any type of that size, at any alignment.
template <std::size_t Size>
struct Bytes {
  std::byte bytes[Size];
};

template <class T>
void copy_plane(const T* from, T* to, Axis rows, Axis columns) {
  if (columns.to == 1 && (columns.from == 1 || columns.from == 0)) {
    for (std::int64_t row = 0; row < rows.size; ++row, from += rows.from, to += rows.to) {
      columns.from == 1 ? std::copy_n(from, columns.size, to) : std::fill_n(to, columns.size, T(*from));
    }
    return;
  }
  constexpr std::int64_t tile = 32;
  for (std::int64_t top = 0; top < rows.size; top += tile) {
    const std::int64_t bottom = std::min(top + tile, rows.size);
    for (std::int64_t left = 0; left < columns.size; left += tile) {
      const std::int64_t right = std::min(left + tile, columns.size);
      for (std::int64_t row = top; row < bottom; ++row) {
        for (std::int64_t column = left; column < right; ++column) {
          to[row * rows.to + column * columns.to] = from[row * rows.from + column * columns.from];
        }
      }
    }
  }
}

template <class T>
void copy_axes(const void* from, void* to, std::span<const Axis> axes) {
  const auto* source = static_cast<const T*>(from);
  auto* target = static_cast<T*>(to);
  if (axes.size() == 2) return copy_plane(source, target, axes[0], axes[1]);
  for (std::int64_t index = 0; index < axes[0].size; ++index) {
    copy_axes<T>(source + index * axes[0].from, target + index * axes[0].to, axes.subspan(1));
  }
}

/// At least two axes that visit the same elements, with those that are contiguous on either side last.
std::vector<Axis> arrange_axes(const Shape& shape, const Shape& from_strides, const Shape& to_strides) {
  std::vector<Axis> axes;
  for (std::size_t index = 0; index < shape.size(); ++index) {
    const Axis axis{shape[index], from_strides[index], to_strides[index]};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().from == axis.size * axis.from && axes.back().to == axis.size * axis.to) {
      axes.back() = {axes.back().size * axis.size, axis.from, axis.to};
    } else {
      axes.push_back(axis);
    }
  }
  while (axes.size() < 2) axes.insert(axes.begin(), Axis{});
  const auto last = axes.end() - 1;
  const auto contiguous = std::find_if(axes.begin(), last, [](const Axis& axis) { return axis.from == 1; });
  if (contiguous != last && last->from != 0) std::rotate(contiguous, contiguous + 1, last);
  return axes;
}

}  // namespace

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

void copy_elements(DataType type, const void* from, void* to, std::int64_t count) {
  if (type == DataType::string) {
    std::copy_n(static_cast<const std::string*>(from), count, static_cast<std::string*>(to));
  } else {
    std::copy_n(static_cast<const std::byte*>(from), count * size_of(type), static_cast<std::byte*>(to));
  }
}

void copy_strided(DataType type, const Shape& shape, const void* from, const Shape& from_strides, void* to,
                  const Shape& to_strides) {
  if (element_count(shape) == 0) return;
  const std::vector<Axis> axes = arrange_axes(shape, from_strides, to_strides);
  if (type == DataType::string) return copy_axes<std::string>(from, to, axes);
  switch (size_of(type)) {
    case 1:
      return copy_axes<Bytes<1>>(from, to, axes);
    case 2:
      return copy_axes<Bytes<2>>(from, to, axes);
    case 4:
      return copy_axes<Bytes<4>>(from, to, axes);
    default:
      PROPFAN_ASSERT(size_of(type) == 8);
      return copy_axes<Bytes<8>>(from, to, axes);
  }
}

void copy_transposed(DataType type, const Shape& shape, const Shape& permutation, const void* from, void* to) {
  const Shape strides = strides_of(shape);
  Shape new_shape;
  Shape from_strides;
  for (const std::int64_t axis : permutation) {
    new_shape.push_back(shape[axis]);
    from_strides.push_back(strides[axis]);
  }
  copy_strided(type, new_shape, from, from_strides, to, strides_of(new_shape));
}

}  // namespace propfan::eval
