// Matches weights of the form moves((codes - zero points) * scales), with the scales along the output channels.
#include "passes/quantise/asymmetric_products.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "eval/evaluate.h"
#include "passes/match.h"
#include "passes/quantise/integer_products.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// No sum of so many products of two centred bytes overflows int32.
constexpr std::int64_t most_depth = 33025;

struct Match {
  Decoded operand;
  Exprs moves;  // of the weights, the last first
  Expr wide;    // the cast of their codes
  Expr zeros;
  std::vector<double> scales;  // one, or one for each output channel
};

/// Empty unless it is a constant that varies along that axis alone.
std::vector<double> numbers_along(Expr x, std::int64_t axis) {
  const Tensor* tensor = tensor_of(unbroadcast(x));
  return tensor && tensor->size() == tensor->shape().at(axis) ? to_doubles(*tensor) : std::vector<double>();
}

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
  Exprs moves;
  std::int64_t axis = node.op == Op::MatMul ? 1 : 0;
  Expr x = without_float_casts(node.input(1));
  for (; x.is(Op::Transpose) || x.is(Op::Reshape); x = without_float_casts(x->input(0))) {
    if (x.is(Op::Reshape) && (axis != 0 || x->input(0).rank() == 0 || x->input(0).dim(0) != x.dim(0))) return {};
    if (x.is(Op::Transpose)) axis = x->attributes.ints("permutation")[axis];
    moves.push_back(x);
  }
  if (!x.is(Scalar::mul) || x.element() != DataType::float32) return std::nullopt;
  const Expr centred = x->input(0);
  const Expr wide = centred.is(Scalar::sub) ? centred->input(0) : centred;
  if (!wide.is(Scalar::cast) || !tensor_of(wide->input(0)) || !is_byte(wide->input(0))) return std::nullopt;
  const Expr zeros = wide == centred ? Expr{} : centred->input(1);
  std::vector<double> scales = numbers_along(x->input(1), axis);
  if (scales.empty()) return std::nullopt;
  if (!exceeds_int8(*tensor_of(wide->input(0)), zeros ? numbers_along(zeros, axis) : std::vector{0.0}, axis)) return {};
  return Match{.operand = *operand, .moves = moves, .wide = wide, .zeros = zeros, .scales = scales};
}

Expr moved(Expr x, const Exprs& moves) {
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) x = rebuild(*move->node, {x});
  return x;
}

Expr as_integer_product(const Rewriter& rewriter, const Node& node, Match found) {
  const Decoded& operand = found.operand;
  const Expr left = cast(moved(rewriter[operand.codes], operand.moves), DataType::int32) - operand.encoding.zero;
  Expr right = cast(rewriter[found.wide->input(0)], DataType::int32);
  if (found.zeros) {
    right = right - constant(rewriter.graph(), tensor_of(unbroadcast(found.zeros))->converted(DataType::int32));
  }
  for (double& scale : found.scales) scale *= operand.encoding.scale;
  const Expr scales =
      constant(rewriter.graph(), make_tensor(DataType::float32, {std::ssize(found.scales)}, found.scales));
  return cast(cast(rebuild(node, {left, moved(right, found.moves)}), DataType::float32) * scales, node.type().element);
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
