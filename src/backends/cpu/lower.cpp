// Shapes a graph for the CPU's kernels.
#include "backends/cpu/lower.h"

#include <algorithm>

#include "backends/cpu/maps.h"
#include "ir/build.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace propfan::cpu {

using namespace ir;

namespace {

bool takes_floats(const Node& node) {
  return std::ranges::all_of(node.inputs, [](Expr x) { return !x || x.element() == DataType::float32; });
}

bool are_neighbours(const Ints& axes) { return !axes.empty() && axes.back() - axes.front() + 1 == std::ssize(axes); }

/// A Reduce over axes with gaps between them becomes one for each group of neighbours, the last first.
Expr split_reduce(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::Reduce || !takes_floats(node) || are_neighbours(node.attributes.ints("axes"))) return {};
  Expr x = rewriter[node.input(0)];
  for (Ints axes = node.attributes.ints("axes"); !axes.empty();) {
    auto first = axes.end() - 1;
    while (first != axes.begin() && *(first - 1) == *first - 1) --first;
    x = reduce(x, Ints(first, axes.end()), node.attributes.text("op"));
    axes.erase(first, axes.end());
  }
  return x;
}

/// The matrix kernel reads rows of its left operand in place, and packs the right one from any strides.
bool accepts_view(const Node& reader, std::size_t input, const Dims& strides, const Dim& /*offset*/) {
  const bool is_product = reader.op == Op::Attention || (reader.op == Op::MatMul && input < 2);
  return is_product && has_float_kernel(reader) && (input > 0 || strides.back() == 1);
}

}  // namespace

bool has_float_kernel(const Node& node) {
  constexpr std::array kinds = {Op::MatMul, Op::Conv, Op::Attention, Op::Norm, Op::Softmax, Op::Reduce, Op::Window};
  if (std::ranges::count(kinds, node.op) == 0 || !takes_floats(node)) return false;
  return node.op != Op::Reduce || (node.attributes.text("op") != "mul" && are_neighbours(node.attributes.ints("axes")));
}

GraphPtr lower(const Routines& simd, const Graph& graph) {
  const auto fusible = [&](const Node& node) {
    if (node.op == Op::Map) return can_map(simd, node);
    return is_movement(node.op) && node.op != Op::Pad && node.op != Op::Concat;
  };
  GraphPtr lowered = split_phases(*widen_halves(graph));
  if (simd.bytes.multiply != nullptr) lowered = find_byte_products(*lowered);
  lowered = passes::decompose_composites(*lowered, has_float_kernel);
  lowered = rewrite_values(*lowered, split_reduce);
  lowered = passes::fuse_epilogues(*lowered, has_float_kernel);
  lowered = passes::make_views(*lowered, accepts_view);
  return passes::fuse_regions(*lowered, {.fusible = fusible, .fuse_reductions = false});
}

}  // namespace propfan::cpu
