// Finds the codes and the zero points behind the int32 operands of a product.
#include "passes/quantise/integer_products.h"

#include <algorithm>
#include <unordered_map>

#include "core/types.h"
#include "eval/evaluate.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

bool is_byte(Expr x) { return x.element() == DataType::int8 || x.element() == DataType::uint8; }

bool holds(DataType type, double number) {
  const double lowest = type == DataType::int8 ? -128 : 0;
  return number >= lowest && number <= lowest + 255;
}

/// Of the new graph.
struct Centred {
  Expr codes;
  Expr zero;
};

/// The one number in `x` as a `type` of rank 0, if that is sure to hold it.
Expr as_zero_point(const Rewriter& rewriter, Expr x, DataType type) {
  if (const std::optional<double> number = uniform_value(x)) {
    return holds(type, *number) ? ir::scalar(rewriter.graph(), type, *number) : Expr{};
  }
  x = without_reshapes(unbroadcast(x));
  const bool suits = product(x.shape()) == 1 && x.is(Scalar::cast) && x->input(0).element() == type;
  return suits ? reshape(rewriter[x->input(0)], {}) : Expr{};
}

std::optional<Centred> match_operand(const Rewriter& rewriter, Expr x) {
  if (x.is(Op::Transpose) || x.is(Op::Reshape) || x.is(Op::Slice)) {
    std::optional<Centred> found = match_operand(rewriter, x->input(0));
    if (found) found->codes = rebuild(*x.node, {found->codes});
    return found;
  }
  if (x.is(Scalar::cast) && is_byte(x->input(0))) {
    return Centred{rewriter[x->input(0)], ir::scalar(rewriter.graph(), x->input(0).element(), 0)};
  }
  std::optional<Centred> found = x.is(Scalar::sub) ? match_operand(rewriter, x->input(0)) : std::nullopt;
  if (!found || !is_number(found->zero, 0)) return std::nullopt;
  found->zero = as_zero_point(rewriter, x->input(1), found->codes.element());
  return found->zero ? found : std::nullopt;
}

struct Weights {
  Tensor codes;
  std::vector<double> zeros;  // by output channel
};

/// For a MatMul that reads the model's own tensor, which then is not copied.
std::optional<Weights> stored_weights(Expr x) {
  const std::int64_t columns = x.dim(-1).constant();
  std::vector<double> zeros(columns);
  if (x.is(Scalar::sub)) {
    const Expr spread = x->input(1);
    const Tensor* given = tensor_of(uniform_value(spread) ? unbroadcast(spread) : repeated_vector(spread, columns));
    if (given == nullptr) return std::nullopt;
    zeros = to_doubles(*given);
    zeros.resize(columns, double{zeros[0]});
    x = x->input(0);
  }
  const Tensor* codes = x.is(Scalar::cast) && is_byte(x->input(0)) ? tensor_of(x->input(0)) : nullptr;
  if (codes == nullptr || !std::ranges::all_of(zeros, [&](double zero) { return holds(codes->type(), zero); })) {
    return std::nullopt;
  }
  return Weights{*codes, std::move(zeros)};
}

/// For any constant in which each output channel, with 0, spans at most 256 numbers.
std::optional<Weights> narrowed_weights(const Node& node) {
  const std::optional<Tensor> wide = eval::constant_value(node.input(1));
  if (!wide) return std::nullopt;
  const std::int64_t columns = node.result().dim(-1).constant();
  const std::int64_t run = node.op == Op::MatMul ? 1 : wide->size() / columns;
  const auto for_each_weight = [&](const auto& visit) {
    for (std::int64_t at = 0, count = wide->size(); at < count;) {
      for (std::int64_t column = 0; column < columns; ++column) {
        for (const std::int64_t end = at + run; at < end; ++at) visit(at, column);
      }
    }
  };
  const auto* numbers = wide->data<const std::int32_t>();
  std::vector<std::int64_t> lowest(columns), highest(columns), zeros(columns);
  for_each_weight([&](std::int64_t at, std::int64_t column) {
    lowest[column] = std::min<std::int64_t>(lowest[column], numbers[at]);
    highest[column] = std::max<std::int64_t>(highest[column], numbers[at]);
  });
  for (std::int64_t column = 0; column < columns; ++column) {
    if (highest[column] - lowest[column] > 255) return std::nullopt;
    zeros[column] = std::clamp<std::int64_t>(0, -128 - lowest[column], 127 - highest[column]);
  }
  Weights weights{Tensor(DataType::int8, wide->shape()), {zeros.begin(), zeros.end()}};
  auto* codes = weights.codes.data<std::int8_t>();
  for_each_weight(
      [&](std::int64_t at, std::int64_t column) { codes[at] = static_cast<std::int8_t>(numbers[at] + zeros[column]); });
  return weights;
}

Expr wrap(const Node& node, const Centred& operand, const Weights& weights) {
  Graph& graph = operand.codes.graph();
  const Tensor zeros = make_tensor(DataType::int32, {std::ssize(weights.zeros)}, weights.zeros);
  const Expr codes = constant(graph, weights.codes);
  return make_product(node.op, operand.codes, codes, node.attributes,
                      {.zero = operand.zero, .weight_zeros = constant(graph, zeros)});
}

bool has_fixed_integer_weights(const Node& node) {
  if (node.op != Op::Conv && (node.op != Op::MatMul || node.input(1).rank() != 2)) return false;
  return node.type().element == DataType::int32 && is_static(node.input(1).shape()) &&
         product(node.input(1).shape()) != 0;
}

}  // namespace

GraphPtr wrap_integer_products(const Graph& graph) {
  // Layers may share their weights.
  std::unordered_map<const Node*, std::optional<Weights>> matrices, filters;
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (!has_fixed_integer_weights(node)) return {};
    const std::optional<Centred> operand = match_operand(rewriter, node.input(0));
    if (!operand) return {};
    const auto [entry, is_new] = (node.op == Op::MatMul ? matrices : filters).try_emplace(node.input(1).node);
    std::optional<Weights>& weights = entry->second;
    if (is_new && node.op == Op::MatMul) weights = stored_weights(node.input(1));
    if (is_new && !weights) weights = narrowed_weights(node);
    return weights ? wrap(node, *operand, *weights) : Expr{};
  });
}

}  // namespace propfan::passes
