// Operators that rearrange or repeat the whole of a tensor.
#include <algorithm>

#include "core/dim_terms.h"
#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

/// Whether a requested size may turn out to be one of Reshape's codes, 0 and -1. Plain arithmetic on the sizes of
/// tensors is meant literally; were it negative, the run would be refused.
bool may_be_a_code(const Dim& size) {
  if (size.is_constant()) return true;
  const Dim::Terms& formula = DimAccess::inside(size);
  return formula.has_value_symbol || (formula.has_select && size.lower() < 0);
}

bool shares_a_symbol(const Dim& size, const Dims& shape) {
  std::vector<int> own;
  std::vector<int> others;
  size.collect_symbols(own);
  for (const Dim& other : shape) other.collect_symbols(others);
  return std::ranges::find_first_of(own, others) != own.end();
}

/// A size that is computed from the tensor's own is taken literally, which keeps the formulas of later sizes short. If
/// it is 0, ONNX would copy the tensor's size instead. Where that too can give an empty tensor, of another shape, the
/// run is refused.
void require_one_meaning(Call& call, Expr x, const Dims& shape, const std::vector<int>& axes, const Dim& open_count) {
  if (axes.empty()) return;
  Dim copying_fails = equal(open_count, 0);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const bool is_literal = std::ranges::count(axes, axis) != 0;
    copying_fails = copying_fails * less(0, is_literal ? shape[axis] + x.dim(axis) : shape[axis]);
  }
  for (const int axis : axes) {
    call.require(max(less(0, shape[axis]) + equal(x.dim(axis), 0), copying_fails),
                 "the size computed for axis {} is 0, which could mean 0 or the tensor's own {}; export the model "
                 "with allowzero=1",
                 {axis, x.dim(axis)});
  }
}

Expr reshape_to(Call& call) {
  const Expr x = call.input(0);
  Dims shape = call.has("shape") ? to_dims(call.ints("shape")) : call.dims(1);
  const bool zero_copies = !call.flag("allowzero");
  Dims is_open(shape.size());
  std::vector<int> literal_axes;
  Dim open_count = 0;
  Dim given = 1;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Dim& size = shape[axis];
    const bool is_code = may_be_a_code(size);
    if (is_code) is_open[axis] = equal(size, -1);
    if (zero_copies && axis < x.rank()) {
      if (is_code || !shares_a_symbol(size, x.shape())) {
        size = select(equal(size, 0), x.dim(axis), size);
      } else if (size != x.dim(axis) && size.lower() <= 0) {
        literal_axes.push_back(axis);
      }
    }
    open_count = open_count + is_open[axis];
    given = given * select(is_open[axis], 1, size);
  }
  call.require(less_equal(open_count, 1), "only one size may be -1, but {} are", {open_count});
  require_one_meaning(call, x, shape, literal_axes, open_count);
  const Dim total = product(x.shape());
  const Dim rest = floor_div(total, given);
  if (open_count == 1) {
    call.require(equal(rest * given, total), "cannot reshape {} elements into a multiple of {}", {total, given});
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = select(is_open[axis], rest, shape[axis]);
  return reshape(x, shape);
}

Expr flatten(Call& call) {
  const Expr x = call.input(0);
  return flatten_at(x, call.integer("axis", 1) == x.rank() ? x.rank() : call.axis("axis", 1, x.rank()));
}

Expr squeeze_axes(Call& call) {
  const Expr x = call.input(0);
  const std::optional<Ints> given = call.static_ints_or_attribute(1, "axes");
  const Ints axes = normalise_axes(given.value_or(Ints{}), x.rank());
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (given ? std::ranges::count(axes, axis) == 0 : (equal(x.dim(axis), 1) == 0 || call.static_size(0, axis) != 1)) {
      shape.push_back(x.dim(axis));
    } else {
      call.require(equal(x.dim(axis), 1), "cannot squeeze axis {}, which has size {}", {axis, x.dim(axis)});
    }
  }
  return reshape(x, shape);
}

Expr unsqueeze_axes(Call& call) {
  const Expr x = call.input(0);
  const std::optional<Ints> given = call.static_ints_or_attribute(1, "axes");
  if (!given) invalid("attribute 'axes' is required");
  Ints axes = normalise_axes(*given, x.rank() + static_cast<int>(given->size()));
  std::ranges::sort(axes);
  Dims shape = x.shape();
  for (const std::int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Expr permute(Call& call) {
  const Expr x = call.input(0);
  const Ints axes = axis_range(0, x.rank());
  return transpose(x, normalise_axes(call.ints("perm", Ints(axes.rbegin(), axes.rend())), x.rank()));
}

Expr expand(Call& call) {
  const Expr x = call.input(0);
  return broadcast_to(x, broadcast_shapes(call.graph(), x.shape(), call.dims(1, false)));
}

Expr tile(Call& call) {
  const Expr x = call.input(0);
  const Dims repeats = call.dims(1, false);
  if (std::ssize(repeats) != x.rank()) invalid("it has {} repeats for {} axes", repeats.size(), x.rank());
  Dims spread;
  Dims repeated;
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] != 1) {
      spread.emplace_back(1);
      repeated.push_back(repeats[axis]);
    }
    spread.push_back(x.dim(axis));
    repeated.push_back(x.dim(axis));
    shape.push_back(repeats[axis] * x.dim(axis));
  }
  return reshape(broadcast_to(reshape(x, spread), repeated), shape);
}

const Family family("Reshaping", [](Registry& registry) {
  registry.add("Expand", 8, expand);
  registry.add("Flatten", 1, flatten);
  registry.add("Reshape", 1, reshape_to);
  registry.add("Squeeze", 1, squeeze_axes);
  registry.add("Tile", 6, tile);
  registry.add("Transpose", 1, permute);
  registry.add("Unsqueeze", 1, unsqueeze_axes);
});

}  // namespace
}  // namespace propfan::onnx
