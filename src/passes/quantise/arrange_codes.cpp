// Brings the products of a model that is already quantised into the one form that fuse_quantised matches.
#include <algorithm>
#include <map>
#include <utility>

#include "core/types.h"
#include "eval/evaluate.h"
#include "passes/match.h"
#include "passes/precision/precision.h"
#include "passes/quantise/quantised.h"
#include "passes/rewrites.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The float32 twin of int32 codes less a constant zero point. Null for anything else.
Expr centred_codes(const Rewriter& rewriter, Expr x) {
  if (x.is(Op::Transpose) || x.is(Op::Reshape)) {
    const Expr source = centred_codes(rewriter, x->input(0));
    return source ? rebuild(*x.node, {source}) : Expr{};
  }
  const std::optional<double> zero = x.is(Scalar::sub) ? uniform_value(x->input(1)) : std::nullopt;
  if (zero) x = x->input(0);
  if (!x.is(Scalar::cast) || !is_code_type(x->input(0).element())) return {};
  return cast(rewriter[x->input(0)], DataType::float32) - zero.value_or(0);
}

/// The float32 twin of the int32 sums of a product with constant weights, perhaps with a bias. Null for anything else.
Expr real_sums(const Rewriter& rewriter, const PrecisionPlan& plan, Expr x) {
  if (!only_reader(rewriter.uses(), x)) return {};
  if (x.is(Scalar::add) && tensor_of(unbroadcast(x->input(1)))) {
    const Expr sums = real_sums(rewriter, plan, x->input(0));
    return sums ? sums + cast(rewriter[x->input(1)], DataType::float32) : Expr{};
  }
  if (!x.is(Op::Conv) && !(x.is(Op::MatMul) && x->input(1).rank() == 2)) return {};
  const Expr operand = plan.of(*x.node) == Precision::int8 ? centred_codes(rewriter, x->input(0)) : Expr{};
  const std::optional<Tensor> weights = operand ? eval::constant_value(x->input(1)) : std::nullopt;
  if (!weights) return {};
  const auto fits = [](std::int32_t weight) { return weight >= -128 && weight <= 127; };
  if (!std::ranges::all_of(std::span(weights->data<const std::int32_t>(), weights->size()), fits)) return {};
  absorb_sources(rewriter.graph(), x);
  const Expr codes = constant(rewriter.graph(), weights->converted(DataType::int8));
  return rebuild(*x.node, {operand, cast(codes, DataType::float32)});
}

/// The values of `centred` in the new graph, if that type has every one of them. Else null.
Expr as_codes(const Rewriter& rewriter, Expr centred, DataType type) {
  if (const Tensor* zeros = centred.is(Scalar::sub) ? tensor_of(unbroadcast(centred->input(1))) : nullptr) {
    if (std::ranges::count(to_doubles(*zeros), 0) == zeros->size()) centred = centred->input(0);
  }
  if (centred.is(Scalar::cast) && tensor_of(centred->input(0)) && centred->input(0).element() == type) {
    return rewriter[centred->input(0)];
  }
  const std::optional<Tensor> values = eval::constant_value(centred);
  if (!values || values->type() != DataType::float32) return {};
  const Tensor codes = values->converted(type);
  const auto numbers = [](const Tensor& x) { return std::span(x.data<const float>(), x.size()); };
  const bool is_exact = std::ranges::equal(numbers(*values), numbers(codes.converted(DataType::float32)));
  return is_exact ? constant(rewriter.graph(), codes) : Expr{};
}

/// Two values of the new graph, of one shape, whose product is some real weights.
struct Factors {
  Expr codes;
  Expr scales;  // float32
};

/// Takes what the model does to its codes apart into moves, which both factors get, and scaling.
class Factoriser {
 public:
  explicit Factoriser(bool unpacks) : unpacks_(unpacks) {}

  [[nodiscard]] bool has_tried() const { return !codes_.empty(); }

  std::optional<Factors> factors_of(const Rewriter& rewriter, Expr x, DataType type) {
    x = without_float_casts(x);
    const Exprs casts = widened_codes(x);
    if (casts.empty()) return std::nullopt;
    if (x.is(Scalar::mul) || x.is(Scalar::div)) {
      const std::size_t side = x.is(Scalar::mul) && widened_codes(x->input(0)).empty() ? 1 : 0;
      std::optional<Factors> found = factors_of(rewriter, x->input(side), type);
      if (found) found->scales = map(x->scalar, found->scales, cast(rewriter[x->input(1 - side)], DataType::float32));
      return found;
    }
    if (x.is(Op::Reshape) || x.is(Op::Transpose) || x.is(Op::Slice) || x.is(Op::Gather) || x.is(Op::Concat)) {
      Exprs codes = rewriter.inputs(*x.node);
      Exprs scales = codes;
      for (std::size_t i = 0; i < (x.is(Op::Concat) ? codes.size() : 1); ++i) {
        const std::optional<Factors> part = factors_of(rewriter, x->input(i), type);
        if (!part) return std::nullopt;
        codes[i] = part->codes;
        scales[i] = part->scales;
      }
      return Factors{rebuild(*x.node, codes), simplified(rebuild(*x.node, scales))};
    }
    if (!unpacks_ && casts[0].shape() != x.shape()) return std::nullopt;
    const auto [place, is_new] = codes_.try_emplace({x->id, type});
    if (is_new) place->second = as_codes(rewriter, x, type);
    if (!place->second) return std::nullopt;
    return Factors{place->second, filled(rewriter.graph(), DataType::float32, x.shape(), 1)};
  }

 private:
  bool unpacks_;
  std::map<std::pair<int, DataType>, Expr> codes_;  // by the node of the centred codes, which products may share
};

/// In the shape for a product's output channels, if the scales are constant and vary with those alone.
std::optional<Tensor> by_channel(const Node& product, Expr scales) {
  const std::optional<Tensor> given = eval::constant_value(unbroadcast(scales));
  if (!given) return std::nullopt;
  const std::int64_t count = product.op == Op::MatMul ? given->shape().back() : given->shape().front();
  const std::int64_t run = product.op == Op::MatMul ? 1 : given->size() / count;
  const auto* numbers = given->data<const float>();
  for (std::int64_t i = 0; i < given->size(); ++i) {
    if (numbers[i] != numbers[i / run % count * run]) return std::nullopt;
  }
  Tensor result(DataType::float32, channel_shape(product));
  for (std::int64_t i = 0; i < result.size(); ++i) result.data<float>()[i] = numbers[i % count * run];
  return result;
}

}  // namespace

GraphPtr arrange_codes(const Graph& graph, bool unpacks) {
  Factoriser factoriser(unpacks);
  const GraphPtr arranged = rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    const std::optional<Decoded> operand = is_plain_product(node) ? match_decoded(node.input(0)) : std::nullopt;
    if (!operand || match_quantised_product(node)) return {};
    const auto weights = factoriser.factors_of(rewriter, node.input(1), signed_code_type(operand->encoding.type));
    const std::optional<Tensor> scales = weights ? by_channel(node, weights->scales) : std::nullopt;
    if (!weights || !scales) return {};
    absorb_sources(rewriter.graph(), node.input(1));
    const Expr real = decode(weights->codes, constant(rewriter.graph(), *scales), node.type().element);
    return rebuild(node, {rewriter[node.input(0)], real});
  });
  return factoriser.has_tried() ? fold_for_storage(*arranged) : arranged;
}

GraphPtr dequantise_integer_products(const Graph& graph, const PrecisionPlan& plan) {
  if (plan.precision != Precision::int8) return rewrite(graph, {});
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Map || node.scalar != Scalar::cast || node.type().element != DataType::float32) return {};
    return node.input(0).element() == DataType::int32 ? real_sums(rewriter, plan, node.input(0)) : Expr{};
  });
}

}  // namespace propfan::passes
