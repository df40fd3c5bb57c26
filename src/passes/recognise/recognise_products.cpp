// Finds matrix products that are spelled as the sum of a broadcast multiplication, as state-space models write them.
#include <algorithm>

#include "passes/layout.h"
#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// With fewer rows, columns or terms, rearranging the operands costs more than a product's kernel gains.
constexpr std::int64_t least_side = 16;

/// The axes of the terms, by their part in the product.
struct Axes {
  Ints batch;
  Ints rows;     // along which the right operand repeats
  Ints columns;  // along which the left one does
  Ints depth;
};

/// An operand of the terms, which repeats only along axes that are known to have the size 1.
Expr without_repeats(Expr x) {
  Dims shape = unbroadcast(x).shape();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) shape[axis] = x.shape()[axis];
  }
  return broadcast_to(unbroadcast(x), shape);
}

std::optional<Axes> sort_axes(const Dims& terms, const Dims& left, const Dims& right, const Ints& summed) {
  Axes axes;
  for (std::int64_t axis = 0; axis < std::ssize(terms); ++axis) {
    const bool in_left = left[axis] == terms[axis];
    const bool in_right = right[axis] == terms[axis];
    const bool is_summed = std::ranges::count(summed, axis) != 0;
    if (in_left && in_right) {
      (is_summed ? axes.depth : axes.batch).push_back(axis);
    } else if (!is_summed && (in_left || in_right)) {
      (in_left ? axes.rows : axes.columns).push_back(axis);
    } else {
      return std::nullopt;
    }
  }
  return axes;
}

Ints chain(std::initializer_list<Ints> parts) {
  Ints all;
  for (const Ints& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

Expr as_matmul(const Rewriter& rewriter, const Node& sum) {
  if (sum.op != Op::Reduce || sum.attributes.text("op") != "add" || !is_arithmetic_float(sum.type().element)) return {};
  const Expr terms = sum.input(0);
  if (!terms.is(Scalar::mul) || !only_reader(rewriter.uses(), terms)) return {};
  const Expr left = without_repeats(rewriter[terms->input(0)]);
  const Expr right = without_repeats(rewriter[terms->input(1)]);
  const std::optional<Axes> axes = sort_axes(terms.shape(), left.shape(), right.shape(), sum.attributes.ints("axes"));
  if (!axes) return {};
  const auto& [batch, rows, columns, depth] = *axes;
  const auto size = [&](const Ints& some) { return product(permuted(terms.shape(), some)); };
  if (std::min({size(rows).upper(), size(columns).upper(), size(depth).upper()}) < least_side) return {};
  // With no size known, it is as likely to be many short dot products.
  if (std::max({size(rows).lower(), size(columns).lower(), size(depth).lower()}) < least_side) return {};

  absorb_sources(rewriter.graph(), terms);
  const auto matrices = [&](Expr x, const Ints& own, const Ints& others) {
    return reshape(transpose(x, chain({batch, own, others, depth})), {size(batch), size(own), size(depth)});
  };
  const Expr sums = matmul(matrices(left, rows, columns), transpose(matrices(right, columns, rows), {0, 2, 1}));
  const Ints order = chain({batch, rows, columns, depth});
  return transpose(reshape(sums, permuted(sum.type().shape, order)), inverse(order));
}

}  // namespace

GraphPtr recognise_products(const Graph& graph) { return rewrite_values(graph, as_matmul); }

}  // namespace propfan::passes
