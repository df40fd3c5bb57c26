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

/// Combines at least one term with a binary operation.
Expr combine(Scalar op, const Exprs& terms);

}  // namespace propfan::onnx
