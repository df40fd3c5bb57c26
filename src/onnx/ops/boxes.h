// What the operators that suppress overlapping boxes share. A box is four numbers on the last axis.
#pragma once

#include "onnx/ops/operands.h"

namespace propfan::onnx {

/// The first point of each box.
Expr first_pair(Expr boxes);
/// Its second point, or its size.
Expr second_pair(Expr boxes);
Expr centres_to_corners(Expr boxes);
Expr low_corner_first(Expr boxes);

/// For `table` [batch, N, features] and `indices` [batch, …], the rows [batch, …, features].
Expr gather_per_image(Expr table, Expr indices);
/// For `table` [rows, N] and `indices` [rows, K], the elements [rows, K].
Expr gather_per_row(Expr table, Expr indices);

/// The operands and attributes of Op::Suppress that all groups share.
struct Suppression {
  Expr limit;
  Dim wanted;
  double margin = 0;

  /// Whether each box is kept, which is to be trusted only up to the last wanted one.
  [[nodiscard]] Expr kept(Expr boxes, Expr valid) const;
  /// The places [G, wanted] in `scores` [G, N] of the boxes that are kept among the best `count` of each group, then
  /// -1. A group's boxes are the N rows of `boxes` from `first_box` [G, 1] on. Only scores above `threshold` take part,
  /// if there is one. `count` is from `wanted` to N.
  [[nodiscard]] Expr choose(Expr boxes, Expr first_box, Expr scores, Expr threshold, const Dim& count) const;
};

}  // namespace propfan::onnx
