// Checks and views of operands, for the lowerings that take several related tensors.
#pragma once

#include "onnx/ops/common.h"

namespace propfan::onnx {

Dims joined(Dims first, const Dims& second);
/// Requires `x` to have `shape`, and gives it in those terms. `name` is the operand's, for the message.
Expr with_shape(const Call& call, Expr x, const Dims& shape, std::string_view name);
/// Element `index` of an axis, which goes away.
Expr take(Expr x, std::int64_t axis, const Dim& index);
/// Joins tensors of one shape along a new axis.
Expr stack(Exprs parts, std::int64_t axis);
/// Floats in an integer type; those beyond its range become its ends.
Expr saturated(Expr x, DataType type);
/// The size of each of `count` equal parts; requires that they are equal.
Dim divide_evenly(const Call& call, const Dim& size, const Dim& count, std::string_view what);
/// An integer attribute that must be at least 1.
std::int64_t positive_integer(Call& call, std::string_view name, std::optional<std::int64_t> fallback = std::nullopt);
/// A numeric input with one element, as a size.
Dim size_input(const Call& call, std::size_t index);
/// The spatial sizes of the weights in input `index`, which the attribute `kernel_shape` may repeat.
Ints read_kernel(Call& call, std::size_t index);

/// Adds a node that runs the function `name` of eval/host_ops.h.
Exprs on_host(const Call& call, std::string_view name, Exprs inputs, std::vector<ir::Type> types,
              ir::Attributes attributes = {});
/// The value in an optional; an error at run time if it is empty.
Expr content_of(Expr optional);
/// For Operator::note.
constexpr const char* runs_on_host = "runs on the host";

}  // namespace propfan::onnx
