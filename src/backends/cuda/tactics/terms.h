// A product's terms as the hand-written kernels take them.
#pragma once

#include "backends/cuda/kernels/code_terms.cuh"
#include "backends/cuda/tactics/definitions.h"
#include "ir/product.h"

namespace propfan::cuda {

inline CodeTerms code_terms(const ir::ProductTerms& terms) {
  return {.code_scale = terms.code_scale,
          .code_shift = terms.code_shift,
          .residual_scale = terms.residual_scale,
          .result_factor = terms.result_factor,
          .result_zero = terms.result_zero};
}

/// Defines what kernels/apply_terms.cuh needs.
inline void define_terms(Definitions& all, const ir::Node& product) {
  const ir::ProductTerms terms = ir::terms_of(product);
  all.flag("scaled", is_8_bit_product(product));
  all.flag("rounds_early", terms.code_scale != 0);
  all.flag("rescales", terms.result_factor != 1);
  all.flag("shifts", terms.result_zero != 0);
  all.flag("has_residual", static_cast<bool>(terms.residual));
  all.line(text("INLINE float activate(float x) {{ return {}(x); }}", activation_function(product)));
}

}  // namespace propfan::cuda
