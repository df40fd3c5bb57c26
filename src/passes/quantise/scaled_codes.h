// The weights of a product as a model that is already quantised gives them: moves(codes * scales).
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace propfan::passes {

struct ScaledCodes {
  ir::Exprs moves;                   // Reshape, Transpose and Slice, the last first
  ir::Expr centred;                  // the codes less their zero points, as floats
  std::optional<std::int64_t> axis;  // of `centred` that has the output channels, unless a Reshape mixes it with others
  std::vector<double> scales;        // one, or one for each output channel
};

/// For a plain product. The scales are the model's own; whether `centred` holds codes is for the caller to see.
std::optional<ScaledCodes> match_scaled_codes(const ir::Node& product);

/// Empty unless `x` is a constant that varies along that axis alone.
std::vector<double> numbers_along(ir::Expr x, std::optional<std::int64_t> axis);

/// Applies the moves to a value of the new graph.
ir::Expr moved(ir::Expr x, const ir::Exprs& moves);

/// The cast that widens the codes from which a few Maps and moves make `x`, however those are spelled. Else null.
ir::Expr widened_codes(ir::Expr x);

}  // namespace propfan::passes
