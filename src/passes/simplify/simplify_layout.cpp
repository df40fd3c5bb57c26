// Brings chains of Reshapes and Transposes into the form Transpose(Reshape(x)) where they have one, in which a
// Transpose can sink and cancel, reads a Slice of a Concat from the part that holds it, joins adjacent Slices in a
// Concat, and drops Reshapes around a Softmax.
#include "passes/layout.h"
#include "passes/match.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr std::size_t longest_chain = 6;

/// `chain` runs from a value back to the first node that made it.
Expr shorten(const Exprs& chain) {
  const Expr source = chain.back()->input(0);
  const Dims& shape = chain[0].shape();
  Layout layout = Layout::dense(source.shape());
  for (auto step = chain.rbegin(); step != chain.rend(); ++step) {
    if (!layout.follow(*step->node)) return {};
  }
  if (layout.is_contiguous()) return reshape(source, shape);
  if (chain.size() == 1) return {};
  const std::optional<Dims> strides = layout.strides();
  const std::optional<Ints> order = strides ? memory_order(shape, *strides) : std::nullopt;
  return order ? transpose(reshape(source, permuted(shape, *order)), inverse(*order)) : Expr{};
}

Expr slice_of_concat(Expr x) {
  const Expr whole = x->input(0);
  const std::int64_t axis = whole->attributes.integer("axis");
  const Ints& steps = x->attributes.ints("steps");
  Dims starts = x->attributes.dims("starts");
  if (steps[axis] != 1) return {};
  for (const Expr part : whole->inputs) {
    if (less_equal(0, starts[axis]) * less_equal(starts[axis] + x.dim(axis), part.dim(axis)) == 1) {
      return slice(part, starts, x.shape(), steps);
    }
    starts[axis] = starts[axis] - part.dim(axis);
  }
  return {};
}

/// A block that splits its channels often keeps both halves.
Expr join_slices(Expr x) {
  const std::int64_t axis = x->attributes.integer("axis");
  Exprs parts = x->inputs;
  for (std::size_t i = parts.size(); i-- > 1;) {
    const Expr first = parts[i - 1];
    if (!first.is(Op::Slice) || !parts[i].is(Op::Slice) || first->input(0) != parts[i]->input(0)) continue;
    const Ints& steps = first->attributes.ints("steps");
    Dims next = first->attributes.dims("starts");
    next[axis] = next[axis] + first.dim(axis) * steps[axis];
    if (steps != parts[i]->attributes.ints("steps") || next != parts[i]->attributes.dims("starts")) continue;
    Dims shape = first.shape();
    shape[axis] = shape[axis] + parts[i].dim(axis);
    if (!is_static(Dims{first.dim(axis), shape[axis]}) || shape[axis] == 0) continue;
    parts[i - 1] = slice(first->input(0), first->attributes.dims("starts"), shape, steps);
    parts.erase(parts.begin() + static_cast<std::ptrdiff_t>(i));
  }
  return parts.size() < x->inputs.size() ? concat(parts, axis) : Expr{};
}

/// ONNX's version converter flattens the operand of each old Softmax and reshapes its result, which hides attention.
Expr softmax_in_place(Expr x) {
  const Expr flat = x->input(0);
  if (!flat->input(0).is(Op::Reshape) || flat->attributes.integer("axis") != flat.rank() - 1) return {};
  const Expr source = flat->input(0)->input(0);
  if (source.shape() != x.shape() || x.rank() == 0 || x.dim(-1) != flat.dim(-1)) return {};
  absorb_sources(x.graph(), flat);
  return softmax(source, -1, flat->attributes.flag("log"));
}

}  // namespace

Expr simplify_layout(Expr x) {
  if (x.is(Op::Reshape) && x->input(0).is(Op::Softmax)) {
    if (const Expr whole = softmax_in_place(x)) return whole;
  }
  if (x.is(Op::Slice) && x->input(0).is(Op::Concat)) return slice_of_concat(x);
  if (x.is(Op::Concat)) return join_slices(x);
  Exprs chain;
  for (; (x.is(Op::Reshape) || x.is(Op::Transpose)) && chain.size() < longest_chain; x = x->input(0))
    chain.push_back(x);
  for (; !chain.empty(); chain.pop_back()) {
    if (chain.back().is(Op::Reshape)) continue;
    if (const Expr shorter = shorten(chain)) return shorter;
  }
  return {};
}

}  // namespace propfan::passes
