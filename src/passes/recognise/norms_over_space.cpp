// Follows a Norm's operand back to the tensor in memory, and normalises that instead.
#include "passes/recognise/norms_over_space.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <utility>

#include "core/types.h"
#include "passes/layout.h"
#include "passes/match.h"
#include "passes/rewrites.h"
#include "passes/simplify/simplify.h"
#include "passes/simplify/sink_transposes.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// A row of a fixed length up to this stays in the registers of a row kernel.
constexpr std::int64_t longest_short_row = 16384;

/// A value as the Reshape of a Transpose of a dense tensor, in which every axis is either normalised over or kept.
struct Arrangement {
  Expr source;
  Dims sizes;          // of the Transpose's axes
  std::size_t kept{};  // how many of those come before the normalised ones
  Ints order;          // those axes, from the outermost in memory
};

std::optional<Arrangement> arrangement_of(Expr x) {
  const std::optional<Origin> origin = origin_of(x, false);
  if (!origin) return std::nullopt;
  Arrangement found{.source = origin->source, .sizes = {}, .order = {}};
  Dims strides;
  for (const Layout::Runs& runs : origin->layout.axes()) {
    found.kept = found.sizes.size();
    for (const Layout::Run& run : runs) {
      found.sizes.push_back(run.size);
      strides.push_back(run.stride);
    }
  }
  const std::optional<Ints> order = memory_order(found.sizes, strides);
  if (!order) return std::nullopt;
  found.order = *order;
  return found;
}

/// A dense tensor as [images, rows, groups, group_size], normalised over its second and last axes.
struct Grouping {
  Dim images = 1;
  Dim rows = 1;
  Dim groups = 1;
  Dim group_size = 1;
};

std::optional<Grouping> grouping_of(const Arrangement& arrangement) {
  std::array<Dim, 4> sizes = {1, 1, 1, 1};
  std::size_t part = 0;
  for (const std::int64_t axis : arrangement.order) {
    const bool is_normalised = std::cmp_greater_equal(axis, arrangement.kept);
    if (is_normalised != (part % 2 == 1)) ++part;
    if (part == sizes.size()) return std::nullopt;
    sizes[part] = sizes[part] * arrangement.sizes[axis];
  }
  if (part == 0) return std::nullopt;
  if (part == 1) {
    // One group may be cut into rows anywhere. At its channels, a thread keeps its gains from row to row.
    const Dim& innermost = arrangement.sizes[arrangement.order.back()];
    const std::int64_t divisor = std::gcd(sizes[1].known_divisor(), 64);
    const bool is_channels = innermost.is_constant() && innermost.constant() % 8 == 0 && innermost.constant() <= 2048;
    sizes[3] = is_channels ? innermost : divisor;
    sizes[1] = floor_div(sizes[1], sizes[3]);
  }
  if (!sizes[2].is_constant() || !sizes[3].is_constant() || sizes[2] * sizes[3] == 0) return std::nullopt;
  // A row of one group must fit the threads of a block.
  if (sizes[3].constant() > (sizes[3].constant() % 4 == 0 ? 2048 : 512)) return std::nullopt;
  return Grouping{sizes[0], sizes[1], sizes[2], sizes[3]};
}

/// Short rows suit a row kernel if they are contiguous. So do those of a LayerNorm, whose readers want them so.
bool suits_row_kernel(const Node& node, const Arrangement& arrangement) {
  const Dim& length = node.type().shape.back();
  const bool is_short = length.is_constant() && length.constant() <= longest_short_row;
  const Ints last(arrangement.order.begin() + static_cast<std::ptrdiff_t>(arrangement.kept), arrangement.order.end());
  const bool is_contiguous =
      std::ranges::is_sorted(last) && (last.empty() || std::cmp_equal(last[0], arrangement.kept));
  return is_short && (is_contiguous || node.input(1));
}

bool is_filled_with(Expr x, double number) {
  const Tensor* tensor = tensor_of(unbroadcast(x));
  return tensor != nullptr && std::ranges::all_of(to_doubles(*tensor), [&](double one) { return one == number; });
}

/// A Broadcast in a shape that splits its axes, and still as a Broadcast; null if it cannot be.
Expr split_broadcast(Expr x, const Dims& shape) {
  if (!x.is(Op::Broadcast)) return {};
  Layout layout = Layout::dense(x->input(0).shape());
  const std::optional<Dims> strides = layout.follow(*x.node) && layout.reshape(shape) ? layout.strides() : std::nullopt;
  if (!strides) return {};
  Dims small = shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if ((*strides)[axis] == 0) small[axis] = 1;
  }
  return product(small) == product(x->input(0).shape()) ? broadcast_to(reshape(x->input(0), small), shape) : Expr{};
}

class NormMover {
 public:
  Expr operator()(Rewriter& rewriter, const Node& node) {
    if (node.op == Op::Norm) return move_norm(node, rewriter.inputs(node));
    return node.op == Op::Map ? move_map(node, rewriter.inputs(node)) : Expr{};
  }

  [[nodiscard]] bool has_moved() const { return has_moved_; }

 private:
  Expr move_norm(const Node& node, const Exprs& inputs) {
    const DataType type = node.type().element;
    if (is_norm_over_space(node) || compute_type(type) != DataType::float32) return {};
    const std::optional<Arrangement> arrangement = arrangement_of(inputs[0]);
    if (!arrangement || suits_row_kernel(node, *arrangement)) return {};
    const std::optional<Grouping> grouping = grouping_of(*arrangement);
    if (!grouping) return {};

    const auto& [source, sizes, kept, order] = *arrangement;
    const Expr x = reshape(source, {grouping->images, grouping->rows, grouping->groups * grouping->group_size});
    Attributes attributes = node.attributes;
    attributes.set_int("groups", grouping->groups.constant());
    Expr y = reshape(x.graph().add(Op::Norm, {x}, attributes).result(), permuted(sizes, order));
    Dims of_vector = sizes;
    std::fill_n(of_vector.begin(), kept, 1);
    for (std::size_t i = 1; i < inputs.size(); ++i) {
      if (!inputs[i]) continue;
      const Expr vector = transpose(reshape(cast(inputs[i], DataType::float32), of_vector), order);
      y = map(i == 1 ? Scalar::mul : Scalar::add, cast(y, DataType::float32), vector);
    }
    has_moved_ = true;
    return merge_axes(transpose(cast(y, type), inverse(order)), node.type().shape);
  }

  /// Exporters scale and shift each group before they give the channels back their axis. Until then the Transpose is
  /// hidden under a Reshape, so such a Map goes under both.
  Expr move_map(const Node& node, Exprs inputs) {
    const auto is_hidden = [&](Expr x) { return hidden_.contains(x.node); };
    const auto found = std::ranges::find_if(inputs, is_hidden);
    if (found == inputs.end()) return {};
    const Expr merged = *found;
    if (node.scalar == Scalar::mul || node.scalar == Scalar::add) {
      if (is_filled_with(inputs[inputs[0] == merged ? 1 : 0], node.scalar == Scalar::mul ? 1 : 0)) return merged;
    }
    const Expr moved = merged->input(0);
    const Ints& permutation = moved->attributes.ints("permutation");
    for (Expr& input : inputs) {
      input = is_hidden(input) ? reshape(input, moved.shape()) : split_broadcast(input, moved.shape());
      if (!input) return {};
      input = transpose(input, inverse(permutation));
    }
    return merge_axes(transpose(rebuild(node, std::move(inputs)), permutation), node.type().shape);
  }

  Expr merge_axes(Expr x, const Dims& shape) {
    x = simplified(reshape(x, shape));
    if (x.is(Op::Reshape) && x->input(0).is(Op::Transpose)) hidden_.insert(x.node);
    return x;
  }

  std::set<const Node*> hidden_;  // in the new graph: Reshapes of the Transposes that came out of a Norm
  bool has_moved_ = false;
};

}  // namespace

GraphPtr keep_norms_in_place(const Graph& graph) {
  NormMover mover;
  const GraphPtr moved = sink_transposes_with(graph, std::ref(mover));
  return mover.has_moved() ? simplify(*moved) : rewrite(graph, {});
}

}  // namespace propfan::passes
