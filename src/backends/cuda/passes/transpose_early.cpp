// An interpolation that is transposed afterwards, as a segmentation's last one is, works on the small transposed image
// instead. Its last axis is then the long one, where it was a few channels.
#include <algorithm>
#include <map>

#include "backends/cuda/passes/lowering.h"
#include "passes/fuse/regions.h"
#include "passes/layout.h"
#include "passes/match.h"

namespace propfan::cuda {

using namespace ir;

namespace {

constexpr int deepest = 16;

/// Whether it takes lines of an image, or columns, by a list.
bool picks_pixels(Expr x) {
  if (!x.is(Op::Gather) || x->input(1).rank() != 1) return false;
  const std::int64_t axis = x->attributes.integer("axis");
  return axis > 0 && axis < x.rank() - 1;
}

/// Whether it is a sum of such pixels times their weights.
bool interpolates(Expr x, const Uses& uses, int depth = deepest) {
  if (depth == 0 || !uses.has_one_reader(x)) return false;
  if (picks_pixels(x)) return true;
  const auto is_part = [&](Expr input) { return interpolates(input, uses, depth - 1); };
  const auto suits = [&](Expr input) { return input.is(Op::Broadcast) || is_part(input); };
  const auto is_repeated = [](Expr input) { return input.is(Op::Broadcast); };
  return x.is(Op::Map) && !std::ranges::all_of(x->inputs, is_repeated) && std::ranges::all_of(x->inputs, suits);
}

class Transposer {
 public:
  Transposer(const Rewriter& rewriter, const Ints& permutation) : rewriter_(rewriter), permutation_(permutation) {}

  /// The new value of `old`, transposed.
  Expr operator()(Expr old) {
    if (const auto found = done_.find(old.node); found != done_.end()) return found->second;
    if (!interpolates(old, rewriter_.uses()) && !is_earlier_stage(old)) return moved(old);
    passes::absorb_sources(rewriter_.graph(), old);
    if (old.is(Op::Gather)) {
      const std::int64_t axis = passes::inverse(permutation_)[old->attributes.integer("axis")];
      return emit(rewriter_.graph(), Op::Gather, {(*this)(old->input(0)), rewriter_[old->input(1)]},
                  Attributes(old->attributes).set_int("axis", axis));
    }
    Exprs operands;
    for (const Expr input : old->inputs) operands.push_back((*this)(input));
    return done_[old.node] = passes::rebuild(*old.node, operands);
  }

 private:
  /// The interpolation along another axis, which only Gathers read.
  [[nodiscard]] bool is_earlier_stage(Expr old) const {
    const Uses& uses = rewriter_.uses();
    const auto picks = [](const Node* reader) { return picks_pixels(reader->result()); };
    const auto is_part = [&](Expr input) { return interpolates(input, uses); };
    return old.is(Op::Map) && !uses.is_output(*old.node) && std::ranges::all_of(uses.readers(*old.node), picks) &&
           std::ranges::all_of(old->inputs, is_part);
  }

  [[nodiscard]] Expr moved(Expr old) const {
    if (!old.is(Op::Broadcast)) return transpose(rewriter_[old], permutation_);
    return broadcast_to(transpose(rewriter_[old->input(0)], permutation_), passes::permuted(old.shape(), permutation_));
  }

  const Rewriter& rewriter_;
  const Ints& permutation_;
  std::map<const Node*, Expr> done_;
};

}  // namespace

GraphPtr transpose_early(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (!passes::moves_last_axis(node)) return {};
    const Expr x = node.input(0);
    // Channels that fill whole vectors go through a tile well enough.
    if (!x.is(Op::Map) || x.dim(-1).known_divisor() % 8 == 0 || !interpolates(x, rewriter.uses())) return {};
    return Transposer(rewriter, node.attributes.ints("permutation"))(x);
  });
}

}  // namespace propfan::cuda
