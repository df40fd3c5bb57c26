// Moves the terms that follow a product of floats or of integers into it.
#include <ranges>
#include <unordered_map>

#include "core/types.h"
#include "eval/evaluate.h"
#include "passes/fuse/epilogue_finder.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

bool fill(Expr& term, Expr value) {
  if (term || !value) return false;
  term = value;
  return true;
}

const Dim& width_of(const Epilogue& epilogue) { return epilogue.product->type().shape.back(); }

bool take_bias(Epilogue& epilogue, Expr value, Expr next) {
  return next.is(Scalar::add) &&
         fill(epilogue.terms.bias, repeated_vector(other_operand(*next.node, value), width_of(epilogue)));
}

Expr unless_repeated(const Epilogue& /*epilogue*/, Expr term) { return term.is(Op::Broadcast) ? Expr{} : term; }

/// If `x` is one number, or one for each column: a value that holds them once.
Expr by_column(const Epilogue& epilogue, Expr x) {
  return product(unbroadcast(x).shape()) == 1 ? unbroadcast(x) : repeated_vector(x, width_of(epilogue));
}

bool take_integer_step(Epilogue& epilogue, Expr value, Expr next) {
  ProductTerms& terms = epilogue.terms;
  const bool is_real = is_float(value.element());
  if (next.is(Scalar::cast)) return !is_real && next.element() == DataType::float32;
  if ((!next.is(Scalar::add) && !next.is(Scalar::mul)) || terms.residual) return false;
  const Expr vector = by_column(epilogue, other_operand(*next.node, value));
  if (next.is(Scalar::mul)) return is_real && !terms.bias && fill(terms.scale, vector);
  return fill(is_real ? terms.bias : terms.offsets, vector);
}

Expr integer_residual(const Epilogue& epilogue, Expr term) {
  return by_column(epilogue, term) ? Expr{} : unless_repeated(epilogue, term);
}

Expr take_rounding(Epilogue& epilogue, Expr value, const Uses& uses) {
  if (!is_float(value.element())) return {};
  Expr codes = only_reader(uses, value);
  while (codes.is(Op::Map) && codes.element() == DataType::float32) codes = only_reader(uses, codes);
  const bool is_byte = codes && (codes.element() == DataType::int8 || codes.element() == DataType::uint8);
  const std::optional<Encoded> encoded = is_byte ? match_encoded(codes) : std::nullopt;
  // The kernel would multiply by the reciprocal of another scale, which rounds differently.
  if (!encoded || encoded->source != value || encoded->encoding.scale != 1) return {};
  epilogue.terms.type = encoded->encoding.type;
  epilogue.terms.result_zero = static_cast<float>(encoded->encoding.zero);
  return codes;
}

/// Gives `terms` an integer product's vectors at their full width. Once the sums are real it has a scale and a bias.
void add_integer_terms(const Rewriter& rewriter, const Epilogue& epilogue, ProductTerms& terms) {
  const auto vector = [&](Expr old, double otherwise) {
    const Expr value = old ? rewriter[old] : ir::scalar(rewriter.graph(), DataType::float32, otherwise);
    const Expr spread = broadcast_to(reshape(value, {product(value.shape())}), {width_of(epilogue)});
    const std::optional<Tensor> known = uniform_value(spread) ? eval::constant_value(spread) : std::nullopt;
    return known ? constant(rewriter.graph(), *known) : spread;
  };
  terms.zero = rewriter[epilogue.product->input(ProductInput::zero)];
  terms.weight_zeros = rewriter[epilogue.product->input(ProductInput::weight_zeros)];
  if (terms.offsets) terms.offsets = vector(terms.offsets, 0);
  if (epilogue.end.element() == DataType::int32) return;
  terms.scale = vector(terms.scale, 1);
  terms.bias = vector(terms.bias, 0);
}

Expr build(const Rewriter& rewriter, const Epilogue& epilogue) {
  const Node& node = *epilogue.product;
  ProductTerms terms = epilogue.terms;
  if (is_integer_product(node)) {
    add_integer_terms(rewriter, epilogue, terms);
  } else if (terms.bias) {
    terms.bias = reshape(rewriter[terms.bias], {width_of(epilogue)});
  }
  if (terms.residual) terms.residual = reshape(rewriter[terms.residual], node.type().shape);
  absorb_sources(rewriter, epilogue);
  const Expr fused =
      make_product(core_of(node)->op, rewriter[node.input(0)], rewriter[node.input(1)], node.attributes, terms);
  return reshape(fused, epilogue.end.shape());
}

}  // namespace

GraphPtr fuse_epilogues(const Graph& graph, const NodePredicate& accepts) {
  const EpilogueRules of_floats{.take_by_column = take_bias, .as_residual = unless_repeated};
  const EpilogueRules of_integers{
      .take_by_column = take_integer_step, .as_residual = integer_residual, .take_encoding = take_rounding};
  EpilogueFinder finder(graph);
  std::unordered_map<const Node*, Epilogue> by_end;
  for (const Node* node : std::views::reverse(graph.nodes())) {
    if (!is_matmul_or_conv(*node) || terms_of(*node).has_epilogue() || !accepts(*node)) continue;
    if (!is_integer_product(*node) && !is_arithmetic_float(node->type().element)) continue;
    const Epilogue epilogue = finder.follow(*node, is_integer_product(*node) ? of_integers : of_floats);
    finder.claim(epilogue);
    if (epilogue.end.node != node) by_end[epilogue.end.node] = epilogue;
  }
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    const auto found = by_end.find(&node);
    return found == by_end.end() ? Expr{} : build(rewriter, found->second);
  });
}

}  // namespace propfan::passes
