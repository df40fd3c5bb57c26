// Finds the chains of steps from a constant that can be undone, and gives the weight store the way there and back.
#include "backends/cpu/fold_weights.h"

#include <algorithm>

#include "core/narrow_floats.h"
#include "eval/evaluate.h"
#include "ir/constant_reads.h"
#include "passes/layout.h"
#include "passes/match.h"
#include "passes/rewrites.h"
#include "passes/simplify/store_once.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// The node's operand, made from its `result` in another graph. Null unless the node keeps every number.
Expr undo(const Node& node, Expr result) {
  switch (node.op) {
    case Op::Reshape:
      return reshape(result, node.input(0).shape());
    case Op::Transpose:
      return transpose(result, passes::inverse(node.attributes.ints("permutation")));
    case Op::Slice:  // one that drops nothing only reverses axes
      return node.type() == node.input(0).type() ? passes::rebuild(node, {result}) : Expr{};
    case Op::Pad:
      if (!node.input(1).is(Op::Constant) || !passes::is_number(node.input(1), 0)) return {};
      return slice(result, node.attributes.dims("before"), node.input(0).shape(), Ints(result.rank(), 1));
    default:
      return passes::widens_half(node.result()) ? cast(result, node.input(0).element()) : Expr{};
  }
}

/// The end of a chain of such nodes, for that value of the Constant or Input at its start.
Tensor follow(Expr end, const Tensor& start) {
  if (end->inputs.empty()) return start;
  std::vector<Tensor> operands = {follow(end->input(0), start)};
  if (end.is(Op::Pad)) operands.push_back(peek_value(end->input(1)->attributes));
  return eval::evaluate(*end.node, {}, operands)[0];
}

template <class Format>
bool has_nan(const Tensor& halves) {
  std::uint16_t largest = 0;
  for (const std::uint16_t code : std::span(halves.data<const std::uint16_t>(), halves.size())) {
    largest = std::max<std::uint16_t>(largest, code & (Format::sign_bit - 1));
  }
  return largest > Format::top_exponent;
}

/// Only a NaN does not: a cast may change its payload.
bool survives_widening(const Tensor& halves) {
  return !(halves.type() == DataType::float16 ? has_nan<narrow::float16>(halves) : has_nan<narrow::bfloat16>(halves));
}

std::optional<Tensor> derive(Expr folded, runtime::WeightStore& store) {
  if (!passes::is_arithmetic_float(folded.element())) return std::nullopt;
  const auto way_back = std::make_shared<Graph>();
  Expr restored = way_back->add_input("", folded.type());
  Expr source = folded;
  for (; !source.is(Op::Constant); source = source->input(0)) {
    restored = undo(*source.node, restored);
    if (!restored || restored.is(Op::Input)) return std::nullopt;
  }
  const Tensor& plain = peek_value(source->attributes);
  const auto make = [&] {
    if (plain.type() != folded.element() && !survives_widening(plain)) store.keep(plain);
    return follow(folded, plain);
  };
  way_back->add_output("", restored);
  const auto restore = [way_back](const Tensor& derived, void* to) {
    const Expr last = way_back->outputs()[0].value;
    const Tensor operand = follow(last->input(0), derived);
    const void* const from = operand.data();
    eval::evaluate(*last.node, {}, {&from, 1}, {&to, 1});
  };
  return store.derive(plain, to_string(*way_back), make, restore);
}

}  // namespace

GraphPtr fold_weights(const Graph& graph, runtime::WeightStore& store) {
  const std::vector<bool> is_folded = passes::find_folded(graph);
  return passes::fold_constants(*rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    const std::optional<Tensor> derived = is_folded[node.id] ? derive(node.result(), store) : std::nullopt;
    return derived ? constant(rewriter.graph(), *derived) : Expr{};
  }));
}

}  // namespace propfan::cpu
