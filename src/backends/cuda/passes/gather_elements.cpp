// GatherElements is imported as a Gather from the flattened tensor, by sums of its indices and their positions. A
// kernel would have to take each sum apart again, so the Gather gets the indices as they were.
#include "backends/cuda/passes/lowering.h"
#include "passes/match.h"
#include "passes/simplify/affine.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// A flat index: `checked * step`, and a linear function of the position.
struct Terms {
  Expr checked;
  Dim step = 1;
  passes::Affine rest;

  /// False if `x` is no such sum.
  bool add(Expr x, int depth = 12) {
    if (const std::optional<passes::Affine> affine = passes::affine_of(x)) {
      for (std::size_t i = 0; i < rest.steps.size(); ++i) rest.steps[i] = rest.steps[i] + affine->steps[i];
      rest.offset = rest.offset + affine->offset;
      return true;
    }
    if (x.is(Scalar::add)) return depth > 0 && add(x->input(0), depth - 1) && add(x->input(1), depth - 1);
    if (checked) return false;
    const std::optional<Dim> factor = x.is(Scalar::mul) ? uniform_dim(x->input(1)) : std::nullopt;
    checked = factor ? x->input(0) : x;
    step = factor.value_or(1);
    return checked.is(Scalar::check_index);
  }

  static std::optional<Dim> uniform_dim(Expr x) {
    const std::optional<passes::Affine> affine = passes::affine_of(x);
    return affine && affine->is_uniform() ? std::optional(affine->offset) : std::nullopt;
  }

  /// Whether these are the positions in a dense tensor of that shape, with the checked index on one axis.
  [[nodiscard]] bool address(const Dims& shape, std::size_t along) const {
    const Dims strides = dense_strides(shape);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (rest.steps[axis] != (axis == along || shape[axis] == 1 ? 0 : strides[axis])) return false;
    }
    return rest.offset == 0 && step == strides[along];
  }
};

Expr restore_indices(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::Gather || node.input(0).rank() != 1 || node.input(1).rank() < 2) return {};
  if (node.type().element == DataType::string) return {};  // the host gathers those
  const Expr flat = node.input(1);
  Terms terms{.checked = {}, .rest = {.steps = Dims(flat.shape().size()), .offset = 0}};
  if (!terms.add(flat) || !terms.checked) return {};
  const Expr indices = rewriter[terms.checked->input(0)];
  const std::optional<Dim> size = Terms::uniform_dim(terms.checked->input(1));
  if (!size || known_values(indices)) return {};
  for (std::size_t along = 0; along < flat.shape().size(); ++along) {
    Dims shape = flat.shape();
    shape[along] = *size;
    if (product(shape) != node.input(0).dim(0) || !terms.address(shape, along)) continue;
    passes::absorb_sources(rewriter.graph(), terms.checked);
    Attributes attributes = node.attributes;
    attributes.set_dims("elements", shape).set_int("along", static_cast<std::int64_t>(along));
    return rewriter.graph().add(Op::Gather, {rewriter[node.input(0)], indices}, attributes).result();
  }
  return {};
}

}  // namespace

GraphPtr gather_elements(const Graph& graph) { return rewrite_values(graph, restore_indices); }

}  // namespace propfan::cuda
