// The operators that keep a rank whatever their axes, steps or scales turn out to be.
#include "onnx/deferred_shapes.h"

#include <algorithm>

#include "core/limits.h"
#include "eval/evaluate.h"
#include "onnx/custom.h"
#include "onnx/model.h"

namespace propfan::onnx {
namespace {

std::optional<std::int64_t> vector_length(Expr x) {
  if (!x || !x.type().is_tensor() || x.rank() != 1 || !x.dim(0).is_constant()) return std::nullopt;
  return x.dim(0).constant();
}

Expr without_cast(Expr x) { return x.is(Scalar::cast) ? x->input(0) : x; }

/// Whether an element of a vector of scales is 1, or else no number. Exporters join constants for the batch and the
/// channels to the computed scales, or divide one whole shape by another.
bool is_one(Expr scales, std::int64_t index) {
  while (scales.is(ir::Op::Concat) || scales.is(Scalar::cast)) {
    const auto is_plain = [](Expr part) { return vector_length(part) && is_float(part.element()); };
    if (!std::ranges::all_of(scales->inputs, is_plain)) break;
    const Expr* part = scales->inputs.data();
    for (; index >= part->dim(0).constant(); ++part) index -= part->dim(0).constant();
    scales = *part;
  }
  if (const std::optional<Tensor> values = eval::constant_value(scales)) return to_doubles(*values).at(index) == 1;
  if (!scales.is(Scalar::div)) return false;
  const std::optional<Dims> above = known_values(without_cast(scales->input(0)));
  const std::optional<Dims> below = known_values(without_cast(scales->input(1)));
  return above && below && above->at(index) == below->at(index);
}

/// By axis: whether a Resize or Upsample may change its size.
std::vector<bool> resized_axes(const Call& call, int rank) {
  std::vector<bool> changes(rank, true);
  const Expr scales = call.value(call.op_type() == "Resize" && call.opset() >= 11 ? 2 : 1);
  Ints axes;
  for (int axis = 0; axis < rank; ++axis) axes.push_back(axis);
  if (const AttributeDef* given = call.node().find("axes"); given && std::holds_alternative<Ints>(given->value)) {
    axes = std::get<Ints>(given->value);
    changes.assign(rank, false);
  }
  const bool has_scales = vector_length(scales) == std::ssize(axes) && is_float(scales.element());
  for (std::int64_t i = 0; i < std::ssize(axes); ++i) {
    changes[ir::normalise_axis(axes[i], rank)] = !has_scales || !is_one(scales, i);
  }
  return changes;
}

bool keeps_axes(const NodeDef& node) {
  const AttributeDef* given = node.find("keepdims");
  const auto* number = given != nullptr ? std::get_if<std::int64_t>(&given->value) : nullptr;
  return number == nullptr || *number != 0;
}

}  // namespace

std::optional<Dims> deferred_shape(const Call& call) {
  const NodeDef& node = call.node();
  const std::string& name = node.op_type;
  const Expr x = call.value(0);
  if (!x || !x.type().is_tensor() || !node.domain.empty() || eval::find_custom(node.domain, name)) return std::nullopt;
  if (name == "CumSum" || name == "CumProd") return x.shape();

  std::int64_t rank = x.rank();
  std::vector<bool> changes;
  const std::int64_t axes = vector_length(call.value(1)).value_or(0);
  if (name == "Resize" || name == "Upsample") {
    changes = resized_axes(call, x.rank());
  } else if (name == "Squeeze" || name == "Unsqueeze" || (name.starts_with("Reduce") && !keeps_axes(node))) {
    rank += name == "Unsqueeze" ? axes : -axes;
    if (axes == 0 || rank < 0 || rank > limits::axes) return std::nullopt;
  } else if (name != "Slice" && name != "Pad" && !name.starts_with("Reduce")) {
    return std::nullopt;
  }
  Dims shape;
  for (std::int64_t axis = 0; axis < rank; ++axis) {
    shape.push_back(changes.empty() || changes[axis] ? call.graph().new_symbol() : x.dim(axis));
  }
  return shape;
}

}  // namespace propfan::onnx
