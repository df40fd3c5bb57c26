// The primitives that only move elements, each as strided copies.
#include "eval/call.h"
#include "eval/copy.h"

namespace propfan::eval {
namespace {

std::int64_t offset_of(const Shape& index, const Shape& strides) {
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < index.size(); ++axis) offset += index[axis] * strides[axis];
  return offset;
}

void fill_output(const Call& call, const void* from, const Shape& from_strides) {
  const Shape shape = call.output_shape();
  copy_strided(call.output_type(), shape, from, from_strides, call.outputs[0], strides_of(shape));
}

/// Copies a whole input into the output, with its first element at `corner`.
void place_input(const Call& call, std::size_t input, const Shape& corner) {
  const Shape shape = call.input_shape(input);
  const Shape strides = strides_of(call.output_shape());
  void* to = element_at(call.outputs[0], call.output_type(), offset_of(corner, strides));
  copy_strided(call.output_type(), shape, call.inputs[input], strides_of(shape), to, strides);
}

}  // namespace

void transpose(const Call& call) {
  copy_transposed(call.output_type(), call.input_shape(0), call.attributes().ints("permutation"), call.inputs[0],
                  call.outputs[0]);
}

void broadcast(const Call& call) {
  const Shape from = call.input_shape(0);
  const Shape to = call.output_shape();
  Shape strides = strides_of(from);
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == 1) {
      strides[axis] = 0;
    } else if (from[axis] != to[axis]) {
      fail(ErrorCode::invalid_input, "{}: cannot broadcast {} to {}", describe(call.node), to_string(from),
           to_string(to));
    }
  }
  fill_output(call, call.inputs[0], strides);
}

void slice(const Call& call) {
  const Shape from = call.input_shape(0);
  const Shape to = call.output_shape();
  const Shape starts = call.numbers("starts");
  const ir::Ints& steps = call.attributes().ints("steps");
  Shape strides = strides_of(from);
  const std::int64_t offset = offset_of(starts, strides);
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    const std::int64_t step = to[axis] == 1 ? 0 : steps[axis];
    const std::int64_t last = starts[axis] + (to[axis] - 1) * step;
    if (starts[axis] < 0 || starts[axis] >= from[axis] || last < 0 || last >= from[axis]) {
      fail(ErrorCode::invalid_input, "{}: elements {} to {} are not within axis {}, of size {}", describe(call.node),
           starts[axis], last, axis, from[axis]);
    }
    strides[axis] *= step;
  }
  fill_output(call, element_at(call.inputs[0], call.output_type(), offset), strides);
}

void pad(const Call& call) {
  const Shape before = call.numbers("before");
  fill_output(call, call.inputs[1], Shape(before.size(), 0));
  place_input(call, 0, before);
}

void concat(const Call& call) {
  const std::int64_t axis = call.attributes().integer("axis");
  Shape corner(call.node.type().shape.size(), 0);
  for (std::size_t part = 0; part < call.node.inputs.size(); ++part) {
    place_input(call, part, corner);
    corner[axis] += call.input_shape(part)[axis];
  }
}

}  // namespace propfan::eval
