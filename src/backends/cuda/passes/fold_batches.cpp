// A batched MatMul whose right operand repeats along some batch axes takes those as more rows of its left one, so that
// the repeats are never stored.
#include "backends/cuda/passes/lowering.h"
#include "passes/layout.h"
#include "passes/match.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// Both the left operand and the result change their order, which must cost no pass.
bool may_reorder(const Node& node, const Uses& uses) {
  const Expr left = passes::without_reshapes(node.input(0));
  Expr reader = passes::only_reader(uses, node.result());
  while (reader.is(Op::Reshape)) reader = passes::only_reader(uses, reader);
  return left.is(Op::Transpose) && (reader.is(Op::Gather) || reader.is(Op::Transpose));
}

Expr fold_batch(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::MatMul || node.input(1).rank() < 3) return {};
  if (!may_reorder(node, rewriter.uses())) return {};
  const Expr left = rewriter[node.input(0)];
  const Expr right = rewriter[node.input(1)];
  const std::optional<passes::Origin> origin = passes::origin_of(right, true);
  if (!origin) return {};

  Dims batch;  // split so that each axis repeats or does not
  Ints kept;
  Ints repeated;
  Dims sizes;  // of the right operand without its repeats
  Dims strides;
  for (int axis = 0; axis < right.rank(); ++axis) {
    for (const auto& [size, stride] : origin->layout.axes()[axis]) {
      if (axis < right.rank() - 2) {
        (stride == 0 ? repeated : kept).push_back(std::ssize(batch));
        batch.push_back(size);
        if (stride == 0) continue;
      }
      sizes.push_back(size);
      strides.push_back(stride);
    }
  }
  const std::optional<Ints> order = passes::memory_order(sizes, strides);
  if (repeated.empty() || !order || product(sizes) != product(origin->source.shape())) return {};

  const Dim count = product(passes::permuted(batch, kept));
  const Dim rows = product(passes::permuted(batch, repeated)) * left.dim(-2);
  Ints permutation = kept;
  permutation.insert(permutation.end(), repeated.begin(), repeated.end());
  permutation.insert(permutation.end(), {std::ssize(batch), std::ssize(batch) + 1});
  batch.insert(batch.end(), {left.dim(-2), left.dim(-1)});
  const Expr a = reshape(transpose(reshape(left, batch), permutation), {count, rows, left.dim(-1)});
  const Expr once = transpose(reshape(origin->source, passes::permuted(sizes, *order)), passes::inverse(*order));
  const Expr folded = passes::rebuild(node, {a, reshape(once, {count, right.dim(-2), right.dim(-1)})});
  batch.back() = right.dim(-1);
  const Expr result = transpose(reshape(folded, passes::permuted(batch, permutation)), passes::inverse(permutation));
  return reshape(result, node.type().shape);
}

}  // namespace

GraphPtr fold_batches(const Graph& graph) { return rewrite_values(graph, fold_batch); }

}  // namespace propfan::cuda
