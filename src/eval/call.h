// One evaluation of one node, and the function that does it for each primitive.
#pragma once

#include <span>
#include <type_traits>
#include <vector>

#include "core/types.h"
#include "ir/graph.h"

namespace propfan::eval {

/// At least one output is not empty. Inputs may be.
struct Call {
  const ir::Node& node;
  SymbolValues symbols;
  std::span<const void* const> inputs;
  std::span<void* const> outputs;

  [[nodiscard]] const ir::Attributes& attributes() const { return node.attributes; }
  [[nodiscard]] Shape numbers(std::string_view name) const { return evaluate(attributes().dims(name), symbols); }
  [[nodiscard]] DataType input_type(std::size_t index) const { return node.inputs[index].element(); }
  [[nodiscard]] Shape input_shape(std::size_t index) const { return evaluate(node.inputs[index].shape(), symbols); }
  [[nodiscard]] DataType output_type() const { return node.type().element; }
  [[nodiscard]] Shape output_shape() const { return evaluate(node.type().shape, symbols); }
};

inline const void* element_at(const void* data, DataType type, std::int64_t index) {
  return static_cast<const std::byte*>(data) + index * static_cast<std::int64_t>(size_of(type));
}
inline void* element_at(void* data, DataType type, std::int64_t index) {
  return static_cast<std::byte*>(data) + index * static_cast<std::int64_t>(size_of(type));
}

/// The product of the sizes of the axes in [first, last).
inline std::int64_t count_between(const Shape& shape, std::size_t first, std::size_t last) {
  std::int64_t count = 1;
  for (std::size_t axis = first; axis < last; ++axis) count *= shape[axis];
  return count;
}

/// Steps `index` through `shape` in row-major order. After the last position it is all zeros, and the result is false.
inline bool advance(Shape& index, const Shape& shape) {
  for (std::size_t axis = index.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

/// Wraps a negative index; throws if it is out of range.
std::int64_t checked_index(const ir::Node& node, std::int64_t index, std::int64_t size);

// element_wise.cpp
void map(const Call& call);
void iota(const Call& call);
void random(const Call& call, ir::RandomKeys keys);

// movement.cpp
void transpose(const Call& call);
void broadcast(const Call& call);
void slice(const Call& call);
void pad(const Call& call);
void concat(const Call& call);

// indexing.cpp
void gather(const Call& call);
void scatter(const Call& call);

// ordering.cpp
void sort(const Call& call);
void suppress(const Call& call, const std::function<void()>& checkpoint);

// reductions.cpp
void reduce(const Call& call);
void arg_reduce(const Call& call);
void prefix_scan(const Call& call);
void norm(const Call& call);
void softmax(const Call& call);

// matrix.cpp
void matmul(const Call& call);
void attention(const Call& call);

// dequantise.cpp
void dequantise(const Call& call);
void matmul_quantised(const Call& call);

// sliding.cpp
void window(const Call& call);
void conv(const Call& call);
void conv_transpose(const Call& call);

}  // namespace propfan::eval
