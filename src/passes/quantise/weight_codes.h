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

/// SmoothQuant: the outliers of an operand's channels move into the weights.
struct SmoothQuant {
  std::vector<double> factors;  // by which the operand's channels are divided, and the rows of the weights multiplied
  double range = 0;             // of the operand after that
};

/// For a MatMul whose operand's channels have these greatest magnitudes. Null unless it divides the expected variance
/// of the rounding error by `least_gain`.
std::optional<SmoothQuant> find_smooth_quant(const ir::Node& product, std::span<const float> measured,
                                             double least_gain);

}  // namespace propfan::passes
