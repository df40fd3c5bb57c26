// The 8-bit form of a product's constant weights.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/graph.h"

namespace propfan::passes {

struct WeightCodes {
  Tensor codes;
  std::vector<double> scales;  // by output channel; each is a float32

  /// The real weights, as the right operand for a product like `product`.
  [[nodiscard]] ir::Expr decoded(ir::Graph& graph, const ir::Node& product) const;
};

/// Symmetric, with the largest weight of each output channel at the largest code. Those channels are the first axis, or
/// the last. Weight k of each is first multiplied by `factors[k]`, if there are any. Nothing if a weight is not finite.
std::optional<WeightCodes> quantise_weights(const Tensor& tensor, bool channels_last, DataType type,
                                            std::span<const double> factors);

/// Codes and scales that give the weights to within the rounding of their own type, if there are any.
std::optional<WeightCodes> exact_codes(const ir::Node& product, DataType type);

/// Factors that move range from the columns of a MatMul's left operand, whose largest magnitudes are `channels`, to the
/// rows of its weights. Empty unless they divide the expected variance of the int8 rounding error by `least_gain`.
std::vector<double> smoothing_factors(const ir::Node& product, std::span<const float> channels, double least_gain);

}  // namespace propfan::passes
