// Matches weights of the form moves((codes - zero points) * scales), with the scales along the output channels.
#include "passes/quantise/asymmetric_products.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "eval/evaluate.h"
#include "passes/match.h"
#include "passes/quantise/integer_products.h"
#include "passes/quantise/quantised.h"
#include "passes/quantise/scaled_codes.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// No sum of so many products of two centred bytes overflows int32.
constexpr std::int64_t most_depth = 33025;

struct Match {
  Decoded operand;
  ScaledCodes weights;
  Expr wide;  // the cast of their codes
  Expr zeros;
};

bool is_byte(Expr x) { return x.element() == DataType::int8 || x.element() == DataType::uint8; }

/// Whether the zero points are codes, and some code is further from its own than int8 reaches.
bool exceeds_int8(const Tensor& codes, const std::vector<double>& zeros, std::int64_t axis) {
  const int lowest = codes.type() == DataType::int8 ? -128 : 0;
  const auto is_code = [&](double zero) { return zero == std::round(zero) && zero >= lowest && zero <= lowest + 255; };
  if (zeros.empty() || !std::ranges::all_of(zeros, is_code)) return false;
  if (std::ranges::count(zeros, lowest + 128) == std::ssize(zeros)) return false;
  const std::int64_t run = element_count(Shape(codes.shape().begin() + axis + 1, codes.shape().end()));
  for (std::int64_t i = 0; i < codes.size(); ++i) {
    const int code = lowest == 0 ? codes.data<std::uint8_t>()[i] : codes.data<std::int8_t>()[i];
    const double centred = code - zeros[i / run % std::ssize(zeros)];
    if (centred < -128 || centred > 127) return true;
  }
  return false;
}

std::optional<Match> match(const Node& node) {
  std::optional<Decoded> operand = is_plain_product(node) ? match_decoded(node.input(0)) : std::nullopt;
  if (!operand || !is_byte(operand->codes)) return std::nullopt;
  if (product(node.input(1).shape()).constant() > most_depth * node.result().dim(-1).constant()) return std::nullopt;
  const std::optional<ScaledCodes> weights = match_scaled_codes(node);
  if (!weights || weights->centred.element() != DataType::float32) return std::nullopt;
  const Expr centred = weights->centred;
  const Expr wide = centred.is(Scalar::sub) ? centred->input(0) : centred;
  if (!wide.is(Scalar::cast) || !tensor_of(wide->input(0)) || !is_byte(wide->input(0))) return std::nullopt;
  const Expr zeros = wide == centred ? Expr{} : centred->input(1);
  const std::vector<double> numbers = zeros ? numbers_along(zeros, weights->axis) : std::vector{0.0};
  if (!exceeds_int8(*tensor_of(wide->input(0)), numbers, weights->axis.value_or(0))) return std::nullopt;
  return Match{.operand = *operand, .weights = *weights, .wide = wide, .zeros = zeros};
}

Expr as_integer_product(const Rewriter& rewriter, const Node& node, Match found) {
  const Decoded& operand = found.operand;
  const Expr left = cast(moved(rewriter[operand.codes], operand.moves), DataType::int32) - operand.encoding.zero;
  Expr right = cast(rewriter[found.wide->input(0)], DataType::int32);
  if (found.zeros) {
    right = right - constant(rewriter.graph(), tensor_of(unbroadcast(found.zeros))->converted(DataType::int32));
  }
  std::vector<double>& factors = found.weights.scales;
  for (double& factor : factors) factor *= operand.encoding.scale;
  const Expr scales = constant(rewriter.graph(), make_tensor(DataType::float32, {std::ssize(factors)}, factors));
  const Expr sums = rebuild(node, {left, moved(right, found.weights.moves)});
  return cast(cast(sums, DataType::float32) * scales, node.type().element);
}

}  // namespace

Expr asymmetric_codes(const Node& node) {
  const std::optional<Match> found = match(node);
  return found ? found->wide : Expr{};
}

GraphPtr lower_asymmetric_products(const Graph& graph, bool has_integer_products) {
  bool has_found = false;
  GraphPtr lowered = rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    std::optional<Match> found = match(node);
    if (!found) return {};
    has_found = true;
    if (has_integer_products) return as_integer_product(rewriter, node, *std::move(found));
    const std::optional<Tensor> weights = eval::constant_value(node.input(1));
    return weights ? rebuild(node, {rewriter[node.input(0)], constant(rewriter.graph(), *weights)}) : Expr{};
  });
  return has_found && has_integer_products ? wrap_integer_products(*lowered) : lowered;
}

}  // namespace propfan::passes
