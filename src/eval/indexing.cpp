// The primitives that pick elements: Gather and Scatter.
#include <algorithm>

#include "eval/copy.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

std::vector<std::int64_t> load_indices(const Call& call, std::int64_t size) {
  std::vector<std::int64_t> indices = load<std::int64_t>(call, 1);
  for (std::int64_t& index : indices) index = checked_index(call.node, index, size);
  return indices;
}

/// Combines a Scatter's updates into its first operand, with both widened as a whole.
template <class T>
void combine_all(const Call& call, const std::vector<std::int64_t>& rows, std::int64_t width) {
  const Combiner<T> combiner(call);
  std::vector<T> result = load<T>(call, 0);
  const std::vector<T> updates = load<T>(call, 2);
  for (std::int64_t update = 0; update < std::ssize(rows); ++update) {
    T* row = &result[rows[update] * width];
    std::transform(row, row + width, &updates[update * width], row, combiner.combine);
  }
  store(call, result);
}

/// The same for long rows, in the result, which holds the first operand.
template <class T>
void combine_rows(const Call& call, const std::vector<std::int64_t>& rows, std::int64_t width) {
  const DataType type = call.output_type();
  // Only the rows that change are widened, each once, so that it is rounded once.
  std::vector<std::int64_t> places(call.output_shape()[0], -1);
  std::int64_t changed = 0;
  for (const std::int64_t row : rows) {
    if (places[row] < 0) places[row] = changed++;
  }
  const ir::Scalar op = ir::find_scalar(call.attributes().text("op")).value_or(ir::Scalar::add);
  // A band of columns at a time, which stays in the cache.
  const std::int64_t band = std::min<std::int64_t>(width, 256);
  std::vector<T> totals(changed * band), update(band);
  for (std::int64_t first = 0; first < width; first += band) {
    const std::int64_t count = std::min(band, width - first);
    const auto in_result = [&](std::int64_t row) { return element_at(call.outputs[0], type, row * width + first); };
    std::int64_t started = 0;
    for (std::int64_t index = 0; index < std::ssize(rows); ++index) {
      T* total = &totals[places[rows[index]] * band];
      if (places[rows[index]] == started) {
        convert(in_result(rows[index]), type, total, type_of<T>, count);
        ++started;
      }
      convert(element_at(call.inputs[2], type, index * width + first), type, update.data(), type_of<T>, count);
      apply(op, total, update.data(), total, count);
    }
    std::int64_t stored = 0;
    for (const std::int64_t row : rows) {
      if (places[row] == stored) convert(&totals[stored++ * band], type_of<T>, in_result(row), type, count, false);
    }
  }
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
  copy_elements(type, call.inputs[0], call.outputs[0], element_count(shape));
  if (call.attributes().text("op") == "assign") {
    for (std::int64_t update = 0; update < std::ssize(rows); ++update) {
      copy_elements(type, element_at(call.inputs[2], type, update * width),
                    element_at(call.outputs[0], type, rows[update] * width), width);
    }
    return;
  }
  with_wide_type(type, [&]<class T>(T) { (width < 64 ? combine_all<T> : combine_rows<T>)(call, rows, width); });
}

}  // namespace propfan::eval
