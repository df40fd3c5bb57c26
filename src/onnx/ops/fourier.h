// The discrete Fourier transform, as products with small matrices of roots of unity.
#pragma once

#include "onnx/ops/operands.h"

namespace propfan::onnx {

struct Complex {
  Expr real;
  Expr imaginary;  // null for 0

  template <class Function>
  Complex each(const Function& function) const {
    return {function(real), imaginary ? function(imaginary) : Expr{}};
  }
};

/// The first `bins` frequencies of the last axis, which is cut or padded with zeros to `length`. `sign` is that of the
/// exponent. Nothing is divided by the length.
Complex transform(Complex x, const Dim& length, const Dim& bins, double sign);

}  // namespace propfan::onnx
