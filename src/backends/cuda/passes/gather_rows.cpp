// Rewrites after which rows that change places, as in shifted windows, take no pass of their own.
#include <algorithm>
#include <utility>

#include "backends/cuda/passes/lowering.h"
#include "passes/match.h"
#include "passes/recognise/norms_over_space.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// Whether it takes `size` elements from `start` on one axis, and all of the others.
bool is_run(Expr x, std::int64_t axis, const Dim& start, const Dim& size) {
  if (!x.is(Op::Slice) || x->attributes.ints("steps") != Ints(x.shape().size(), 1)) return false;
  Dims starts(x.shape().size());
  Dims shape = x->input(0).shape();
  starts[axis] = start;
  shape[axis] = size;
  return x->attributes.dims("starts") == starts && x.shape() == shape;
}

/// With the halves of the last axis swapped, and the first of the result negated, as rotary embeddings have it.
Expr rotate_halves(Expr x) {
  Dims halves = x.shape();
  halves.back() = 2;
  halves.push_back(floor_div(x.dim(-1), 2));
  const Expr signs = cast(iota_along(x.graph(), 2, 0, 2) * 2 - 1, x.element());
  return reshape(reverse(reshape(x, halves), -2) * signs, x.shape());
}

/// A Concat reads a rolled tensor at two places, each under a condition. A Gather or a reversal reads it at one.
Expr read_roll_once(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::Concat || node.inputs.size() != 2) return {};
  const std::int64_t axis = node.attributes.integer("axis");
  const bool negates = node.input(0).is(Scalar::neg) && passes::is_arithmetic_float(node.type().element);
  const Expr tail = negates ? node.input(0)->input(0) : node.input(0);
  const Expr head = node.input(1);
  if (negates != (axis == tail.rank() - 1) || !is_run(head, axis, 0, head.dim(axis))) return {};
  const Expr whole = head->input(0);
  if (!is_run(tail, axis, head.dim(axis), whole.dim(axis) - head.dim(axis)) || tail->input(0) != whole) return {};
  if (negates)
    return head.dim(axis).is_constant() && head.shape() == tail.shape() ? rotate_halves(rewriter[whole]) : Expr{};
  // Negative indices wrap.
  const Expr indices = iota(rewriter.graph(), whole.dim(axis)) - dim_scalar(rewriter.graph(), tail.dim(axis));
  return reshape(gather(rewriter[whole], indices, axis), node.type().shape);
}

/// Whether each row of the result, along the last axis, is a row of the operand, and there are as many.
bool moves_rows(Expr x) {
  if (!x.is(Op::Reshape) && !x.is(Op::Transpose) && !x.is(Op::Gather)) return false;
  const Expr operand = x->input(0);
  if (x.rank() == 0 || operand.rank() == 0 || x.dim(-1) != operand.dim(-1)) return false;
  if (x.is(Op::Transpose)) return x->attributes.ints("permutation").back() == x.rank() - 1;
  return x.is(Op::Reshape) || (x->attributes.integer("axis") < operand.rank() - 1 && x.shape() == operand.shape());
}

/// A row kernel can read rows from anywhere, but stores them in order.
Expr move_rows_before_norm(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::MatMul && node.op != Op::Conv) return {};
  Exprs moves;
  Expr norm = node.input(0);
  for (; moves_rows(norm) && rewriter.uses().has_one_reader(norm); norm = norm->input(0)) moves.push_back(norm);
  if (!norm.is(Op::Norm) || passes::is_norm_over_space(*norm.node) || !rewriter.uses().has_one_reader(norm)) return {};
  if (std::ranges::all_of(moves, [](Expr move) { return move.is(Op::Reshape); })) return {};
  Expr rows = rewriter[norm->input(0)];
  const auto apply = [&](const Node& step) {
    Exprs inputs = rewriter.inputs(step);
    inputs[0] = rows;
    rows = passes::rebuild(step, std::move(inputs));
  };
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) apply(*move->node);
  std::vector<std::string> own = std::exchange(rewriter.graph().current_sources, norm->sources);
  apply(*norm.node);
  rewriter.graph().current_sources = std::move(own);
  apply(node);
  return rows;
}

}  // namespace

GraphPtr gather_rows(const Graph& graph) {
  return rewrite_values(*rewrite_values(graph, read_roll_once), move_rows_before_norm);
}

}  // namespace propfan::cuda
