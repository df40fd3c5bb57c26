// The primitives that pick or order elements: Gather, Scatter, Sort and Suppress.
#include <algorithm>
#include <numeric>

#include "eval/copy.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

std::vector<std::int64_t> load_indices(const Call& call, std::int64_t size) {
  std::vector<std::int64_t> indices = load<std::int64_t>(call, 1);
  for (std::int64_t& index : indices) index = checked_index(call.node, index, size);
  return indices;
}

struct Box {
  float top, left, bottom, right;

  [[nodiscard]] float area() const { return (bottom - top) * (right - left); }
};

bool overlap_exceeds(const Box& a, const Box& b, float limit) {
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  if (height <= 0 || width <= 0) return false;
  const float shared = height * width;
  return shared / (a.area() + b.area() - shared) > limit;
}

}  // namespace

std::int64_t checked_index(const ir::Node& node, std::int64_t index, std::int64_t size) {
  if (index < -size || index >= size) {
    fail(ErrorCode::invalid_input, "{}: index {} is out of range: expected {} to {}", describe(node), index, -size,
         size - 1);
  }
  return index < 0 ? index + size : index;
}

void gather(const Call& call) {
  const DataType type = call.output_type();
  const Shape shape = call.input_shape(0);
  const std::int64_t axis = call.attributes().integer("axis");
  const std::int64_t inner = count_between(shape, axis + 1, shape.size());
  const std::vector<std::int64_t> indices = load_indices(call, shape[axis]);
  void* to = call.outputs[0];
  for (std::int64_t outer = 0, count = count_between(shape, 0, axis); outer < count; ++outer) {
    for (const std::int64_t index : indices) {
      copy_elements(type, element_at(call.inputs[0], type, (outer * shape[axis] + index) * inner), to, inner);
      to = element_at(to, type, inner);
    }
  }
}

void scatter(const Call& call) {
  const DataType type = call.output_type();
  const Shape shape = call.output_shape();
  const std::int64_t width = shape[1];
  const std::vector<std::int64_t> rows = load_indices(call, shape[0]);
  if (call.attributes().text("op") == "assign") {
    copy_elements(type, call.inputs[0], call.outputs[0], element_count(shape));
    for (std::int64_t update = 0; update < std::ssize(rows); ++update) {
      copy_elements(type, element_at(call.inputs[2], type, update * width),
                    element_at(call.outputs[0], type, rows[update] * width), width);
    }
    return;
  }
  with_wide_type(type, [&]<class T>(T) {
    const Combiner<T> combiner(call);
    std::vector<T> result = load<T>(call, 0);
    const std::vector<T> updates = load<T>(call, 2);
    for (std::int64_t update = 0; update < std::ssize(rows); ++update) {
      T* row = &result[rows[update] * width];
      std::transform(row, row + width, &updates[update * width], row, combiner.combine);
    }
    store(call, result);
  });
}

void sort(const Call& call) {
  const DataType type = call.output_type();
  const std::int64_t length = call.input_shape(0).back();
  const std::int64_t count = call.output_shape().back();
  const bool descending = call.attributes().flag("descending");
  PROPFAN_ASSERT(count <= length);
  with_wide_type(type, [&]<class T>(T) {
    const std::vector<T> values = load<T>(call, 0);
    const auto is_less = [](T a, T b) { return a < b || (scalar::is_nan(b) && !scalar::is_nan(a)); };
    std::vector<std::int64_t> order(length);
    for (std::int64_t row = 0; row * length < std::ssize(values); ++row) {
      const T* keys = &values[row * length];
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](std::int64_t a, std::int64_t b) {
        return is_less(keys[a], keys[b]) ? !descending : is_less(keys[b], keys[a]) ? descending : a < b;
      });
      std::copy_n(order.begin(), count, static_cast<std::int64_t*>(call.outputs[1]) + row * count);
      for (std::int64_t place = 0; place < count; ++place) {
        copy_elements(type, element_at(call.inputs[0], type, row * length + order[place]),
                      element_at(call.outputs[0], type, row * count + place), 1);
      }
    }
  });
}

void suppress(const Call& call) {
  const Shape shape = call.output_shape();
  const auto* boxes = static_cast<const Box*>(call.inputs[0]);
  const auto* valid = static_cast<const std::uint8_t*>(call.inputs[1]);
  const float limit = *static_cast<const float*>(call.inputs[2]);
  auto* result = static_cast<std::uint8_t*>(call.outputs[0]);
  for (std::int64_t group = 0; group < shape[0]; ++group) {
    std::vector<Box> kept;
    for (std::int64_t index = group * shape[1]; index < (group + 1) * shape[1]; ++index) {
      const auto hides = [&](const Box& earlier) { return overlap_exceeds(earlier, boxes[index], limit); };
      result[index] = valid[index] != 0 && std::ranges::none_of(kept, hides) ? 1 : 0;
      if (result[index] != 0) kept.push_back(boxes[index]);
    }
  }
}

}  // namespace propfan::eval
