// Pieces of the quantised operators. A code stands for the real number (code - zero point) * scale.
#pragma once

#include "onnx/ops/operands.h"

namespace propfan::onnx {

/// Rounds `steps`, shifts them by the zero point if there is one, and saturates.
Expr encode(Expr steps, Expr zero_point, DataType type, bool saturate = true);
/// `x` less its zero point, if there is one.
Expr centred(Expr x, Expr zero_point, DataType type);
/// A scale or zero point, or null. One with a single element broadcasts against any rank.
Expr parameter(const Call& call, std::size_t index);

struct Quantised {
  Expr codes;
  Expr scale;
  Expr zero_point;  // may be null

  /// In float32.
  [[nodiscard]] Expr decoded() const { return centred(codes, zero_point, DataType::float32) * widen(scale); }
};
/// uint8 codes that span 0 and all of `x`.
Quantised quantise_to_range(Expr x);

/// Integer products are exact; those of 8-bit floats are summed in float32. A vector `a_zero` has one for each row.
Expr centred_product(Expr a, Expr a_zero, Expr b, Expr b_zero);
/// A parameter of the left factor, which may be null: a vector has one element for each row.
Expr per_row(Expr parameter, Expr a);
/// The exact sums for `x`, with channels last in both. Padding stands for real 0, not for code 0.
Expr centred_convolution(Call& call, Expr x, Expr x_zero, std::size_t weights_input, Expr weights_zero);
/// QLinearConv of `x`, with channels last in both.
Expr requantised_convolution(Call& call, Expr x);

/// The int32 codes of 2, 4 or 8 bits along the last axis of uint8 `bytes`, each of which holds its lowest bits first.
Expr unpack(Expr bytes, std::int64_t bits);
/// A tensor of int4 or uint4 takes a byte for each. This is half as large, with pairs along the last axis in uint8.
/// Null unless `table` is such a constant, of an even width.
Expr packed_pairs(Expr table);
/// The float32 codes in such pairs, or some rows of them, which came from a table of `type`.
Expr unpack_pairs(Expr pairs, DataType type);

/// An axis cut into blocks that share a scale and a zero point. The values are split rather than the parameters
/// repeated, since constant folding leaves a result that is much larger than its operand to be computed in each run.
class Blocks {
 public:
  Blocks(Dims shape, int axis, std::int64_t size);

  /// The axis becomes [block, place in it]; the last block is filled up with zeros.
  [[nodiscard]] Expr split(Expr x) const;
  /// Undoes `split`.
  [[nodiscard]] Expr join(Expr x) const;
  /// Of a parameter with one element for each block.
  [[nodiscard]] Dims parameter_shape() const;
  /// Such a parameter, to broadcast against what `split` gives.
  [[nodiscard]] Expr spread(Expr parameter) const { return unsqueeze(parameter, axis_ + 1); }

 private:
  Dims shape_;
  int axis_;
  Dim count_;
  Dim size_;
};

}  // namespace propfan::onnx
