// Turns a Reduce over a few elements, or a MatMul's sum of so few, into a Window, which a thread computes by itself
// inside any fused kernel.
#include <algorithm>

#include "backends/cuda/passes/lowering.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/quantised_rows.h"
#include "ir/rewrite.h"
#include "passes/fuse/regions.h"

namespace propfan::cuda {

using namespace ir;

namespace {

constexpr std::int64_t most_elements = 16;

/// Reduces over every axis of `x` but the last, as far as `sizes` say.
Expr pool(Expr x, std::string_view op, const Ints& sizes) {
  const Sliding apart{sizes, Ints(sizes.size(), 1), Dims(sizes.size()), Dims(sizes.size())};
  return window(unsqueeze(x, 0), op, sizes, apart);
}

/// Whether most of a tile of tensor cores would be empty.
bool is_tiny_product(const Node& node) {
  if (node.op != Op::MatMul || node.inputs.size() != 2 || ir::has_quantised_rows(node.attributes)) return false;
  const Dim& depth = node.input(0).dim(-1);
  if (!fits_a_float(node.type().element)) return false;
  if (!depth.is_constant() || depth == 0 || depth.constant() > most_elements) return false;
  if (node.input(1).rank() == 2) return depth.constant() < 8 && node.input(1).dim(1).upper() <= most_elements;
  return depth == 1 || std::min(node.result().dim(-2).upper(), node.result().dim(-1).upper()) <= most_elements;
}

/// Whether Maps and Reshapes make it from a tensor whose last axis was another.
bool is_transposed(Expr x, int depth = 4) {
  if (passes::moves_last_axis(*x.node)) return true;
  return depth > 0 && (x.is(Op::Map) || x.is(Op::Reshape)) &&
         std::ranges::any_of(x->inputs, [&](Expr input) { return is_transposed(input, depth - 1); });
}

/// A row kernel loads vectors along the last axis if that is contiguous, and goes on with the result.
bool suits_row_kernel(const Node& reduce, const Uses& uses) {
  const auto spreads = [](const Node* reader) { return reader->op == Op::Broadcast; };
  return !is_transposed(reduce.input(0)) || !uses.has_one_reader(reduce.input(0)) ||
         std::ranges::any_of(uses.readers(reduce), spreads);
}

}  // namespace

ir::GraphPtr pool_short_reductions(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Reduce || !is_float(node.type().element)) return {};
    const std::string& op = node.attributes.text("op");
    const Ints& axes = node.attributes.ints("axes");
    if (op == "mul" || op == "min" || axes.empty()) return {};
    Expr x = rewriter[node.input(0)];
    if (axes.back() == x.rank() - 1) {
      if (suits_row_kernel(node, rewriter.uses())) return {};
      x = unsqueeze(x, x.rank());
    }
    Dims kernel(x.shape().size() - 1, 1);
    for (const std::int64_t axis : axes) kernel[axis] = x.dim(axis);
    const Dim count = product(kernel);
    if (!is_static(kernel) || count == 0 || count.constant() > most_elements) return {};
    return reshape(pool(x, op, evaluate(kernel, {})), node.type().shape);
  });
}

ir::GraphPtr unroll_tiny_products(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (!is_tiny_product(node)) return {};
    const Expr left = cast(rewriter[node.input(0)], DataType::float32);
    const Expr right = cast(rewriter[node.input(1)], DataType::float32);
    const Expr terms = unsqueeze(left, left.rank()) * unsqueeze(right, right.rank() - 2);
    Ints sizes(left.shape().size(), 1);
    sizes.back() = left.dim(-1).constant();
    return cast(reshape(pool(terms, "add", sizes), node.type().shape), node.type().element);
  });
}

}  // namespace propfan::cuda
