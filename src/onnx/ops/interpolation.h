// Reading an image between its pixels.
#pragma once

#include "onnx/ops/operands.h"

namespace propfan::onnx {

enum class Filter : std::uint8_t { nearest, linear, cubic };
/// What lies beyond the image. A mirror is at the outer edge of the last pixel, or through its centre.
enum class Border : std::uint8_t { zeros, repeat, mirror_at_edge, mirror_at_centre };

/// The weight of a pixel at `distance`, which is not negative. `sharpness` is the cubic filter's coefficient.
Expr filter_weight(Filter filter, Expr distance, double sharpness = -0.75);

/// Whole `coordinates` as int64 indices, each the nearest that is within `size`.
Expr clamped_index(Expr coordinates, const Dim& size);

/// The values [points…, C] of `images` [N, spatial…, C] at some points. `image` holds the int64 image of each point and
/// `coordinates` its position along each spatial axis, with pixel centres at whole numbers; all broadcast together.
/// Each term of the result is one neighbouring pixel times its weight, in the type of the coordinates.
Exprs interpolation_terms(Expr images, Expr image, const Exprs& coordinates, Filter filter, Border border);

/// Pixels along one axis of an image. The three broadcast together, and with those of the other axis.
struct Taps {
  Expr rows;     // int64: this axis's share of the pixel's row in a table
  Expr weights;  // null for 1
  Expr used;     // where false, the pixel counts as 0
};

/// The two pixels around each of `coordinates`, along an `axis` on which those have the size 1. The rows are positions,
/// kept within the int64 `size`, and only those that are inside without that are used.
Taps linear_taps(Expr coordinates, Expr size, int axis);

/// Reduces the weighted rows of `table` [pixels, C] over the taps' last `axes` axes, which go away. A device can do
/// this without storing the rows.
Expr reduce_taps(Expr table, const Taps& down, const Taps& across, int axes, std::string_view op);

/// Combines at least one term with a binary operation.
Expr combine(Scalar op, const Exprs& terms);

}  // namespace propfan::onnx
