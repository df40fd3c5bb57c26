// The numbers among the terms of a product with 8-bit operands, which ir/product.h explains. The host includes this
// too.
#pragma once

struct CodeTerms {
  float code_scale = 0;
  float code_shift = 0;
  float residual_scale = 1;
  float result_factor = 1;
  float result_zero = 0;
};
