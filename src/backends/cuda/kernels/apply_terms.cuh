// From a product with its bias to its result, for the hand-written kernels.
//
// The includer defines activate(), and these constants:
//   scaled         the operands have 8 bits, and the product has a scale and a bias for each column
//   rounds_early   the value is then rounded to a code, before the residual and the activation
//   has_residual
//   rescales       the result is multiplied after the activation
//   shifts         it is a code with a zero point
#pragma once

/// Leaves in `value` what went into the activation.
INLINE float apply_terms(float& value, float residual, const CodeTerms& terms) {
  if constexpr (rounds_early) value = through_code(value, terms.code_scale, terms.code_shift);
  if constexpr (has_residual) value += residual * (scaled ? terms.residual_scale : 1.0F);
  const float result = activate(value) * (rescales ? terms.result_factor : 1.0F);
  return shifts ? round_and_shift(result, terms.result_zero) : result;
}
