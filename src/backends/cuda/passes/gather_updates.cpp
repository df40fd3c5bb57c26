// A Scatter that assigns becomes a Gather: a small Scatter of integers finds the last update of each row, and the rest
// is element-wise work that fuses. For constant rows, that table is a constant too.
#include <algorithm>

#include "backends/cuda/passes/lowering.h"
#include "passes/layout.h"
#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// For each row of the result, the number of its last update, or -1.
Expr last_updates(Expr rows, const Dim& height) {
  Graph& graph = rows.graph();
  const Dim& count = rows.dim(0);
  const DataType type = count.upper() < (std::int64_t{1} << 31) ? DataType::int32 : DataType::int64;
  const Expr numbers = unsqueeze(iota(graph, count, type), 1);
  return reshape(scatter(passes::filled(graph, type, {height, 1}, -1), rows, numbers, "max"), {height});
}

Expr gather_update(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::Scatter || node.attributes.text("op") != "assign") return {};
  if (node.type().element == DataType::string) return {};
  const Expr target = rewriter[node.input(0)];
  Expr updates = rewriter[node.input(2)];
  if (updates.dim(0) == 0) return target;

  // An axis that was moved to the front for the Scatter can stay where it is.
  Ints order = {0, 1};
  const Expr moved = passes::without_reshapes(updates);
  if (moved.is(Op::Transpose) && moved.dim(0) == updates.dim(0)) {
    order = moved->attributes.ints("permutation");
    updates = moved->input(0);
  }
  Dims shape = passes::permuted(updates.shape(), order);
  shape[0] = target.dim(0);
  const Expr kept = transpose(reshape(target, shape), passes::inverse(order));

  const Expr last = last_updates(rewriter[node.input(1)], target.dim(0));
  const Expr places = map(Scalar::max, last, 0);
  const Expr taken =
      emit(last.graph(), Op::Gather, {updates, places}, Attributes().set_int("axis", order[0]).set_int("unchecked", 1));
  Dims along(shape.size(), 1);
  along[order[0]] = target.dim(0);
  return reshape(transpose(select(reshape(last, along) >= 0, taken, kept), order), target.shape());
}

}  // namespace

GraphPtr gather_updates(const Graph& graph) {
  const GraphPtr result = rewrite_values(graph, gather_update);
  // The Transposes on either side now cancel.
  return std::ranges::count(graph.nodes(), Op::Scatter, &Node::op) != 0 ? passes::simplify(*result) : result;
}

}  // namespace propfan::cuda
