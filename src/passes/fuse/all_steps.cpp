// Each operation of a Loop's body, with one more axis.
#include "passes/fuse/all_steps.h"

#include <algorithm>

#include "core/types.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

template <class List>
List after_first(const typename List::value_type& first, List rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

}  // namespace

AllSteps::AllSteps(Rewriter& rewriter, const Node& loop, Dim steps, bool widen)
    : rewriter_(rewriter), loop_(loop), steps_(std::move(steps)), widen_(widen) {
  const Graph& body = *loop.graphs[0];
  for (std::size_t index = 1; index < body.inputs().size() && is_usable_; ++index) {
    const Type& inside = body.inputs()[index].value.type();
    const Type& outside = loop.inputs[index + 1].type();
    is_usable_ = inside.is_tensor() && outside.is_tensor() && inside.shape.size() == outside.shape.size();
    for (std::size_t axis = 0; axis < inside.shape.size() && is_usable_; ++axis) {
      const Dim& size = inside.shape[axis];
      if (size.is_symbol()) sizes_.try_emplace(size.symbol_number(), outside.shape[axis]);
      is_usable_ = (size.is_symbol() || size.is_constant()) && outer(size) == outside.shape[axis];
    }
  }
  is_usable_ = is_usable_ && std::ranges::none_of(body.nodes(), is_dynamic, &Node::op) &&
               std::ranges::all_of(body.requirements(),
                                   [&](const Requirement& needed) { return outer(needed.condition).lower() > 0; });
}

Dim AllSteps::outer(const Dim& dim) const {
  return dim.transform([&](const Dim& atom) { return atom.is_symbol() ? sizes_.at(atom.symbol_number()) : atom; });
}

Dims AllSteps::outer(Dims dims) const {
  for (Dim& dim : dims) dim = outer(dim);
  return dims;
}

Expr AllSteps::operator[](Expr inner) {
  if (const auto known = values_.find(inner.node); known != values_.end()) return known->second;
  Expr value = build(*inner.node);
  if (value && widen_ && is_half(value.element())) value = cast(value, DataType::float32);
  if (!widen_ && widens_half(value)) value = value->input(0);
  return values_[inner.node] = value;
}

std::optional<AllSteps::Line> AllSteps::as_line(Expr inner, int depth) const {
  if (inner.element() != DataType::int64 || depth > 4) return std::nullopt;
  if (inner == inner.graph().inputs()[0].value) return Line{0, 1};
  if (const std::optional<Dims> known = known_values(inner)) return Line{outer(known->at(0)), 0};
  if (!inner.is(Scalar::add) && !inner.is(Scalar::sub)) return std::nullopt;
  const std::optional<Line> a = as_line(inner->input(0), depth + 1);
  const std::optional<Line> b = as_line(inner->input(1), depth + 1);
  const std::int64_t sign = inner.is(Scalar::add) ? 1 : -1;
  return a && b ? std::optional(Line{a->start + sign * b->start, a->stride + sign * b->stride}) : std::nullopt;
}

Expr AllSteps::build(const Node& node) {
  Graph& graph = rewriter_.graph();
  if (node.op == Op::Input) {
    const std::int64_t index = node.attributes.integer("index");
    return index == 0 ? iota(graph, steps_) : rewriter_[loop_.inputs[index + 1]];
  }
  if (widens_half(node.result())) return (*this)[node.inputs[0]];
  const bool is_safe = node.op == Op::Constant || node.op == Op::Dims || node.op == Op::Iota || is_movement(node.op) ||
                       node.op == Op::MatMul || node.op == Op::Dequantise ||
                       (node.op == Op::Map && node.scalar != Scalar::check_index);
  if (!is_safe && node.op != Op::Gather) return {};

  Exprs operands;
  bool changes = false;
  const bool only_moves = node.op == Op::Gather || (is_movement(node.op) && node.inputs.size() == 1);
  for (const Expr input : node.inputs) {
    const Expr operand = input ? (*this)[input] : input;
    if (!operand) return {};
    changes = changes || operand.rank() > input.rank();
    operands.push_back(only_moves ? operand : cast(operand, input.element()));
  }
  if (changes) return build_changing(node, std::move(operands));
  if (!is_safe) return {};
  Attributes attributes = node.attributes;
  for (const auto& [name, value] : node.attributes.items()) {
    if (const auto* dims = std::get_if<Dims>(&value)) attributes.set_dims(name, outer(*dims));
  }
  return emit(graph, node.op, std::move(operands), std::move(attributes));
}

/// Whether it is larger than its changing operands, and than a few states: all steps of it could fill the memory.
bool AllSteps::swells(const Node& node, const Exprs& operands) const {
  constexpr std::int64_t most_states = 16;
  const Dim size = product(outer(node.type().shape));
  const auto fits = [&](const Dim& room) { return (room - size).lower() >= 0; };
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Expr inner = node.inputs[i];
    if (operands[i].rank() > inner.rank() && fits(product(outer(inner.shape())))) return false;
  }
  return std::ranges::none_of(std::span(loop_.inputs).subspan(2, loop_.attributes.integer("carried")),
                              [&](Expr state) { return fits(most_states * product(state.shape())); });
}

Expr AllSteps::build_changing(const Node& node, Exprs operands) {
  const Dims shape = after_first(steps_, outer(node.type().shape));
  const Expr x = operands[0];
  const bool only_picks = node.op == Op::Slice || node.op == Op::Gather;
  if (!only_picks && swells(node, operands)) return {};
  switch (node.op) {
    case Op::Map:
      for (Expr& operand : operands) operand = broadcast_to(operand, shape);
      return emit(x.graph(), Op::Map, std::move(operands), node.attributes);
    case Op::Reshape:
      return reshape(x, shape);
    case Op::Broadcast:
      return broadcast_to(x, shape);
    case Op::Slice:
      return slice(x, after_first(0, outer(node.attributes.dims("starts"))), shape,
                   after_first(1, node.attributes.ints("steps")));
    case Op::MatMul:
      return operands.size() == 2 && operands[1].rank() == 2 ? matmul(x, operands[1]) : Expr{};
    case Op::Gather:
      break;
    default:
      return {};
  }
  if (x.rank() != node.inputs[0].rank() || node.inputs[1].rank() != 0) return {};
  const Expr table = move_axis(x, node.attributes.integer("axis"), 0);
  if (const std::optional<Line> line = as_line(node.inputs[1]); line && table.dim(0) == steps_) {
    if (line->stride == 1 && line->start == 0) return table;
    if (line->stride == -1 && line->start == steps_ - 1) return reverse(table, 0);
  }
  return swells(node, operands) ? Expr{} : gather(table, operands[1], 0);
}

}  // namespace propfan::passes
