// Sequences and optionals at run time.
#include <algorithm>
#include <numeric>

#include "eval/call.h"
#include "eval/copy.h"
#include "eval/host/functions.h"
#include "ir/build.h"

namespace propfan::eval::host {
namespace {

/// The position that input `index` names, by default the last. Insertion has one place more than there are items.
std::int64_t read_position(const Arguments& arguments, std::size_t index, std::int64_t extra_places) {
  const std::int64_t count = std::ssize(arguments.value(0).sequence());
  std::int64_t position = count + extra_places - 1;
  if (arguments.has(index)) {
    const Tensor& stated = arguments.tensor(index);
    if (stated.size() != 1) fail(ErrorCode::invalid_input, "expected one position, but got {}", stated.size());
    position = to_integers(stated)[0];
  }
  if (position < -count || position >= count + extra_places) {
    fail(ErrorCode::invalid_input, "position {} is out of range for a sequence of {} tensors", position, count);
  }
  return position < 0 ? position + count : position;
}

void check_same_type(const Tensor& first, const Tensor& item) {
  if (item.type() != first.type()) {
    fail(ErrorCode::invalid_input, "a sequence of {} cannot hold a tensor of {}", first.type(), item.type());
  }
}

Shape split_lengths(const Arguments& arguments, std::int64_t size) {
  Shape lengths = arguments.has(1) ? to_integers(arguments.tensor(1)) : Shape{1};
  if (!arguments.has(1) || arguments.tensor(1).shape().empty()) {
    const std::int64_t length = lengths[0];
    if (length < 1) fail(ErrorCode::invalid_input, "split is {}; expected at least 1", length);
    lengths.assign(size / length, length);
    if (size % length != 0) lengths.push_back(size % length);
  }
  const auto fits = [&](std::int64_t length) { return length >= 0 && length <= size; };
  if (!std::ranges::all_of(lengths, fits) || std::reduce(lengths.begin(), lengths.end()) != size) {
    fail(ErrorCode::invalid_input, "the lengths of the parts do not add up to {}, the axis's size", size);
  }
  return lengths;
}

}  // namespace

Results sequence(const Arguments& arguments) {
  std::vector<Tensor> items;
  for (const Value& value : arguments.values) {
    items.push_back(value.tensor());
    check_same_type(items.front(), items.back());
  }
  return {std::move(items)};
}

Results sequence_at(const Arguments& arguments) {
  return {arguments.value(0).sequence()[read_position(arguments, 1, 0)]};
}

Results sequence_insert(const Arguments& arguments) {
  std::vector<Tensor> items = arguments.value(0).sequence();
  if (!items.empty()) check_same_type(items.front(), arguments.tensor(1));
  items.insert(items.begin() + read_position(arguments, 2, 1), arguments.tensor(1));
  return {std::move(items)};
}

Results sequence_erase(const Arguments& arguments) {
  std::vector<Tensor> items = arguments.value(0).sequence();
  items.erase(items.begin() + read_position(arguments, 1, 0));
  return {std::move(items)};
}

Results sequence_length(const Arguments& arguments) {
  return {make_integers(DataType::int64, {}, {std::ssize(arguments.value(0).sequence())})};
}

Results sequence_concat(const Arguments& arguments) {
  const std::vector<Tensor>& items = arguments.value(0).sequence();
  if (items.empty()) fail(ErrorCode::invalid_input, "cannot join an empty sequence");
  const bool new_axis = arguments.attributes().flag("new_axis");
  const int rank = static_cast<int>(items[0].shape().size()) + (new_axis ? 1 : 0);
  const int axis = ir::normalise_axis(arguments.attributes().integer("axis"), rank);

  std::vector<Shape> shapes;
  std::int64_t total = 0;
  for (const Tensor& item : items) {
    check_same_type(items[0], item);
    Shape expected = items[0].shape();
    if (!new_axis && item.shape().size() == expected.size()) expected[axis] = item.shape()[axis];
    if (item.shape() != expected) {
      fail(ErrorCode::invalid_input, "cannot join tensors of shapes {} and {} along axis {}",
           to_string(items[0].shape()), to_string(item.shape()), axis);
    }
    if (new_axis) expected.insert(expected.begin() + axis, 1);
    total += expected[axis];
    shapes.push_back(std::move(expected));
  }
  Shape shape = shapes[0];
  shape[axis] = total;
  const Tensor result(items[0].type(), shape);
  const Shape strides = strides_of(shape);
  void* to = result.data();
  for (std::size_t index = 0; index < items.size(); ++index) {
    copy_strided(result.type(), shapes[index], items[index].data(), strides_of(shapes[index]), to, strides);
    to = element_at(to, result.type(), shapes[index][axis] * strides[axis]);
  }
  return {result};
}

Results sequence_split(const Arguments& arguments) {
  const Tensor& x = arguments.tensor(0);
  const int axis = ir::normalise_axis(arguments.attributes().integer("axis"), static_cast<int>(x.shape().size()));
  const Shape strides = strides_of(x.shape());
  std::vector<Tensor> items;
  const void* from = x.data();
  for (const std::int64_t length : split_lengths(arguments, x.shape()[axis])) {
    Shape shape = x.shape();
    shape[axis] = length;
    const Tensor item(x.type(), shape);
    copy_strided(x.type(), shape, from, strides, item.data(), strides_of(shape));
    from = element_at(from, x.type(), length * strides[axis]);
    if (!arguments.attributes().flag("keep_axis")) shape.erase(shape.begin() + axis);
    items.push_back(item.reshaped(shape));
  }
  return {std::move(items)};
}

Results optional(const Arguments& arguments) { return {arguments.has(0) ? arguments.value(0) : Value()}; }

Results optional_has_element(const Arguments& arguments) {
  return {make_integers(DataType::boolean, {}, {arguments.has(0) ? 1 : 0})};
}

Results optional_get_element(const Arguments& arguments) {
  if (!arguments.has(0)) fail(ErrorCode::invalid_input, "expected an optional with a value, but it is empty");
  return {arguments.value(0)};
}

}  // namespace propfan::eval::host
