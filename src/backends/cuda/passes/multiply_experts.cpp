// PyTorch exports a mixture of experts as a batch of products, each of one token with a matrix that it gathers. Stored,
// those matrices would take more memory than any GPU has.
#include <algorithm>

#include "backends/cuda/passes/lowering.h"
#include "core/types.h"
#include "passes/match.h"

namespace propfan::cuda {

using namespace ir;
using std::int64_t;

namespace {

/// Smaller matrices are no larger than a token's other values.
constexpr int64_t least_weights = 1024;

struct Routed {
  Expr tokens;
  Expr matrices;  // the Gather
  bool has_depth_last = false;
};

std::optional<Routed> match(const Node& node, const Uses& uses) {
  if (node.op != Op::MatMul || node.inputs[1].rank() < 3 || !fits_a_float(node.type().element)) return std::nullopt;
  for (const int side : {0, 1}) {
    Routed routed{node.inputs[1 - side], node.inputs[side], side == 0};
    Expr& matrices = routed.matrices;
    const int rank = matrices.rank();
    if (routed.tokens.dim(side == 0 ? -1 : -2) != 1 || !uses.has_one_reader(matrices)) continue;
    if (matrices.is(Op::Transpose)) {
      Ints order = matrices->attributes.ints("permutation");
      std::swap(order[rank - 2], order[rank - 1]);
      if (!std::ranges::is_sorted(order)) continue;
      matrices = matrices->input(0);
      routed.has_depth_last = !routed.has_depth_last;
    }
    if (!matrices.is(Op::Gather) || matrices->attributes.integer("axis") != 0 || !uses.has_one_reader(matrices))
      continue;
    const Expr table = matrices->input(0);
    if (table.is(Op::Constant) && table.rank() == 3 && table.dim(0) != 0 &&
        (table.dim(1) * table.dim(2)).constant() >= least_weights)
      return routed;
  }
  return std::nullopt;
}

/// One product with all experts does more arithmetic, but reads each only once. That pays unless they are many and
/// the tokens may be few, as in a decoder's step.
bool suits_one_product(int64_t experts, const Dim& tokens, const Dim& depth, DataType type) {
  const int64_t most = is_half(type) ? std::clamp<int64_t>(8 * tokens.known_divisor(), 32, 128) : 32;
  return experts <= std::min(most, depth.constant());
}

}  // namespace

GraphPtr multiply_experts(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    const std::optional<Routed> routed = match(node, rewriter.uses());
    if (!routed) return {};
    const Expr table = rewriter[routed->matrices->input(0)];
    const Dim count = product(routed->matrices->input(1).shape());
    const Expr chosen = reshape(rewriter[routed->matrices->input(1)], {count});
    const int depth_axis = routed->has_depth_last ? 2 : 1;
    const Dim& experts = table.dim(0);
    const Dim& depth = table.dim(depth_axis);
    const Dim& width = table.dim(3 - depth_axis);
    const Expr tokens = reshape(rewriter[routed->tokens], {count, depth});
    if (!suits_one_product(experts.constant(), count, depth, table.element())) {
      const Expr terms = cast(gather(table, chosen, 0), DataType::float32) *
                         cast(unsqueeze(tokens, 3 - depth_axis), DataType::float32);
      return reshape(cast(reduce(terms, {depth_axis}, "add"), table.element()), node.type().shape);
    }
    const Expr all =
        passes::rebuild(node, {tokens, reshape(move_axis(table, depth_axis, 0), {depth, experts * width})});
    const Expr rows = iota(rewriter.graph(), count) * dim_scalar(rewriter.graph(), experts) +
                      check_index(cast(chosen, DataType::int64), experts);
    return reshape(gather(reshape(all, {count * experts, width}), rows, 0), node.type().shape);
  });
}

}  // namespace propfan::cuda
