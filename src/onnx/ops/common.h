// Pieces that several families of operators share.
#pragma once

#include "onnx/lowering.h"

namespace propfan::onnx {

/// first, first + 1, …, last - 1.
Ints axis_range(std::int64_t first, std::int64_t last);
/// In [0, rank), in the order given. Invalid if one repeats.
Ints normalise_axes(const Ints& axes, int rank);
/// The sizes of the axes [first, last) of `x`.
Dims dims_between(Expr x, int first, int last);
/// As a matrix whose rows are the axes before `axis`.
Expr flatten_at(Expr x, int axis);
/// A vector, shaped to broadcast along `axis` of a tensor of that rank.
Expr along_axis(Expr vector, int axis, int rank);
/// Floats narrower than float32 as float32; other types as they are.
Expr widen(Expr x);
Expr clamp(Expr x, double low, double high);

struct Moments {
  Expr mean;
  Expr centred;
  Expr variance;
};
/// Over `axes`, which stay. Without `centre` the mean is not taken away, so the variance is the mean square.
Moments moments(Expr x, const Ints& axes, bool centre = true);

/// [N, C, spatial…] to [N, spatial…, C], and back. Invalid below rank 3.
Expr channels_last(Expr x);
Expr channels_first(Expr x);

/// Reads `strides`, `dilations`, `pads` and `auto_pad`, for a kernel that slides over `sizes`.
ir::Sliding read_sliding(Call& call, const Dims& sizes, const Ints& kernel);
/// `sliding` with as much more padding at the end as the attribute `ceil_mode` asks for.
ir::Sliding apply_ceil_mode(Call& call, ir::Sliding sliding, const Dims& sizes, const Ints& kernel);

/// For each element of `indices`, the int64 row-major position in a tensor of `shape` that GatherElements reads and
/// ScatterElements writes. Indices are checked.
Expr element_positions(const Dims& shape, Expr indices, int axis);
/// For `indices` [..., K], the int64 row-major position [...] among the first `batch_axes` + K axes of `shape`, as
/// GatherND and ScatterND mean it. K must be constant. Indices are checked.
Expr tuple_positions(const Dims& shape, Expr indices, int batch_axes = 0);
/// The int64 places [count] at which the boolean vector `mask` is true; the count is a fresh symbol.
Expr true_positions(Expr mask);

}  // namespace propfan::onnx
