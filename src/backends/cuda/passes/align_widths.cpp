// Widens the tensors around products to rows of whole 16-byte chunks, so that no kernel has to pad an operand or store
// ragged rows. The further channels repeat the first ones. So any work by channel suits them, they overflow only if
// those do, and no infinity meets a zero: a sum over channels takes half of each of the two copies.
#include <algorithm>
#include <numeric>

#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tactic.h"
#include "core/types.h"
#include "passes/match.h"
#include "passes/precision/precision.h"
#include "passes/quantise/float_integer_products.h"
#include "passes/simplify/decompose_composites.h"

namespace propfan::cuda {

using namespace ir;
using std::int64_t;

namespace {

constexpr int64_t alignment = 8;

/// The last whose size is not 1: pooled channels often stay in the model's order, as [N, C, 1, 1].
int channel_axis(Expr x) {
  int axis = x.rank() - 1;
  while (axis > 1 && x.dim(axis) == 1) --axis;
  return axis;
}

const Dim& width_of(Expr x) { return x.dim(channel_axis(x)); }

bool is_ragged(Expr x) {
  if (!x || !x.type().is_tensor() || x.rank() == 0 || !width_of(x).is_constant()) return false;
  return width_of(x).constant() > alignment && width_of(x).constant() % alignment != 0;
}

bool has_ragged_rows(Expr x) { return is_ragged(x) && channel_axis(x) == x.rank() - 1; }

int64_t aligned(const Dim& width) { return round_up(width.constant(), alignment); }

Dims widened_shape(Expr x) {
  Dims shape = x.shape();
  shape[channel_axis(x)] = aligned(width_of(x));
  return shape;
}

Expr repeat_first(Expr x, int axis) {
  std::vector<double> places(aligned(x.dim(axis)));
  for (int64_t i = 0; i < std::ssize(places); ++i) places[i] = static_cast<double>(i % x.dim(axis).constant());
  return gather(x, constant(x.graph(), make_tensor(DataType::int32, {std::ssize(places)}, places)), axis);
}

/// Splits the weights of the channels that are repeated between both copies; exactly, even if they are denormal.
Expr share_out(Expr weights, int axis) {
  const Dim& width = weights.dim(axis);
  const Dim repeated = aligned(width) - width;
  const Expr first = slice_axis(weights, axis, 0, repeated);
  const Expr half = first * 0.5;
  return concat({half, slice_axis(weights, axis, repeated, width - repeated), first - half}, axis);
}

bool has_half_weights(const Node& node) {
  const bool is_product = node.op == Op::MatMul || node.op == Op::Conv || node.op == Op::ConvTranspose;
  return is_product && is_half(node.inputs[0].element()) && node.inputs[1].is(Op::Constant) &&
         !passes::has_plain_sums(node) && product(node.inputs[1].shape()) != 0;
}

bool is_dense_product(const Node& node) {
  if (!has_half_weights(node)) return false;
  const Expr weights = node.inputs[1];
  if (node.op == Op::MatMul) return weights.rank() == 2 && node.inputs[0].dim(-1) == weights.dim(0);
  return node.attributes.integer("groups") == 1 && node.inputs[0].dim(-1) == weights.dim(-1);
}

bool reduces_channels(const Node& node) {
  return node.op == Op::Reduce && has_ragged_rows(node.inputs[0]) &&
         node.attributes.ints("axes") == Ints{node.result().rank() - 1} && node.attributes.text("op") != "mul" &&
         node.type().element == DataType::float32;
}

/// How many of the node's first operands have its result's channels, if it treats each channel alone.
std::size_t carried_operands(const Node& node) {
  if (node.types.size() != 1 || !is_ragged(node.result()) || !is_ragged(node.input(0))) return 0;
  const Expr x = node.inputs[0];
  if (width_of(x) != width_of(node.result())) return 0;
  if (node.op == Op::Map || node.op == Op::Reshape) return node.inputs.size();
  if (!has_ragged_rows(x) || !has_ragged_rows(node.result())) return 0;
  const int last = x.rank() - 1;
  switch (node.op) {
    case Op::Concat:
      return node.attributes.integer("axis") != last ? node.inputs.size() : 0;
    case Op::Broadcast:
    case Op::Pad:
    case Op::Window:
    case Op::Reduce:
      return 1;
    case Op::Transpose:
      return node.attributes.ints("permutation").back() == last ? 1 : 0;
    case Op::Slice:
      return node.attributes.ints("steps").back() == 1 ? 1 : 0;
    case Op::Gather:
      return node.attributes.integer("axis") != last ? 1 : 0;
    case Op::Conv:
      return has_half_weights(node) && x.dim(-1) == node.attributes.integer("groups") ? 1 : 0;
    default:
      return 0;
  }
}

/// Whether the reader has a generated kernel in any case, which can leave the further channels out.
bool slices_for_free(const Node& reader, const Uses& uses) {
  if (reader.op == Op::Reshape) {
    const auto is_free = [&](const Node* next) { return slices_for_free(*next, uses); };
    return !uses.is_output(reader) && std::ranges::all_of(uses.readers(reader), is_free);
  }
  return is_movement(reader.op) || reader.op == Op::Gather || reader.op == Op::Reduce || reader.op == Op::Softmax ||
         reader.op == Op::Norm;
}

/// By node: whether its result gains by being wider. Values that carry the same channels are decided together.
std::vector<bool> find_widened(const Graph& graph) {
  struct Group {
    bool has_writer = false;  // a product
    bool has_reader = false;
    bool needs_copy = false;  // to become narrow again
  };
  std::vector<int> leaders(graph.nodes().size());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto leader_of = [&](int id) {
    while (leaders[id] != id) id = leaders[id] = leaders[leaders[id]];
    return id;
  };
  // Others are widened for each reader.
  const auto is_member = [](Expr x) {
    return x->types.size() == 1 && is_ragged(x) && !x.is(Op::Constant) && !x.is(Op::Input) && !is_dynamic(x->op);
  };
  for (const Node* node : graph.nodes()) {
    for (const Expr x : std::span(node->inputs).first(carried_operands(*node))) {
      if (is_member(x)) leaders[leader_of(x->id)] = leader_of(node->id);
    }
  }
  const Uses uses(graph);
  std::vector<Group> groups(leaders.size());
  for (const Node* node : graph.nodes()) {
    if (node->types.empty() || !is_member(node->result())) continue;
    Group& group = groups[leader_of(node->id)];
    const bool is_by_rows = has_ragged_rows(node->result());
    group.has_writer |= is_by_rows && is_dense_product(*node);
    group.needs_copy |= uses.is_output(*node);
    for (const Node* reader : uses.readers(*node)) {
      group.has_reader |= is_by_rows && is_dense_product(*reader);
      group.needs_copy |= carried_operands(*reader) == 0 && !slices_for_free(*reader, uses);
    }
  }
  std::vector<bool> widened(leaders.size());
  for (const Node* node : graph.nodes()) {
    const Group& group = groups[leader_of(node->id)];
    widened[node->id] = group.has_writer && (group.has_reader || !group.needs_copy);
  }
  return widened;
}

class Widener {
 public:
  explicit Widener(const Graph& graph) : is_widened_(find_widened(graph)), wide_(graph.nodes().size()) {}

  Expr operator()(Rewriter& rewriter, const Node& node) {
    if (node.types.size() != 1) return {};
    const Expr old = node.result();
    const bool reads_wide = has_ragged_rows(node.input(0)) && wide_[node.inputs[0]->id];
    const bool writes_wide = widens(node) && has_ragged_rows(old);
    Expr result;
    if (is_dense_product(node) && (reads_wide || writes_wide)) {
      result = product_of(rewriter, node, reads_wide, writes_wide);
    } else if (reads_wide && reduces_channels(node)) {
      result = over_channels(node);
    } else if (widens(node) && carried_operands(node) > 0) {
      result = by_channel(rewriter, node);
    } else if (widens(node) && node.op == Op::Broadcast && node.inputs[0].dim(channel_axis(old)) == 1) {
      result = broadcast_to(rewriter[node.inputs[0]], widened_shape(old));
    }
    if (!widens(node)) return result;
    if (result && result.dim(channel_axis(old)) != width_of(old)) {
      wide_[node.id] = result;
      return slice_axis(result, channel_axis(old), 0, width_of(old));
    }
    if (!result) result = rewriter.copy(node, rewriter.inputs(node))[0];
    wide_[node.id] = repeat_first(result, channel_axis(old));
    return result;
  }

 private:
  [[nodiscard]] bool widens(const Node& node) const { return is_widened_[node.id]; }

  [[nodiscard]] Expr wide(const Rewriter& rewriter, Expr old) const {
    return wide_[old->id] ? wide_[old->id] : repeat_first(rewriter[old], channel_axis(old));
  }

  [[nodiscard]] Expr product_of(const Rewriter& rewriter, const Node& node, bool reads_wide, bool writes_wide) const {
    const int depth_axis = node.op == Op::MatMul ? 0 : -1;
    const int width_axis = node.op == Op::MatMul ? 1 : 0;
    const Expr old = node.inputs[0];
    Expr weights = rewriter[node.inputs[1]];
    if (writes_wide) weights = repeat_first(weights, width_axis);
    if (!reads_wide) return passes::rebuild(node, {rewriter[old], weights});
    return passes::rebuild(node, {wide_[old->id], share_out(weights, depth_axis)});
  }

  [[nodiscard]] Expr over_channels(const Node& node) const {
    const Expr x = wide_[node.inputs[0]->id];
    const Dim& width = node.inputs[0].dim(-1);
    const std::string_view op = node.attributes.text("op");
    if (op != "add" && op != "mean") return passes::rebuild(node, {x});
    const Expr sum = reduce(x * share_out(passes::filled(x.graph(), x.element(), {width}, 1), 0), {-1}, "add");
    return op == "add" ? sum : sum / static_cast<double>(width.constant());
  }

  [[nodiscard]] Expr by_channel(const Rewriter& rewriter, const Node& node) const {
    Exprs inputs = rewriter.inputs(node);
    for (std::size_t i = 0; i < carried_operands(node); ++i) inputs[i] = wide(rewriter, node.inputs[i]);
    Attributes attributes = node.attributes;
    if (attributes.has("shape")) attributes.set_dims("shape", widened_shape(node.result()));
    if (node.op == Op::Conv) {
      inputs[1] = repeat_first(inputs[1], 0);
      attributes.set_int("groups", aligned(node.result().dim(-1)));
    }
    return emit(rewriter.graph(), node.op, std::move(inputs), attributes);
  }

  std::vector<bool> is_widened_;
  Exprs wide_;  // by node of the old graph
};

}  // namespace

GraphPtr align_widths(const Graph& graph) {
  if (std::ranges::count(find_widened(graph), true) == 0) return rewrite(graph, {});
  const auto stays = [](const Node& node) { return node.op != Op::Norm || !has_ragged_rows(node.result()); };
  const GraphPtr expanded = passes::expand_composites(graph, stays);
  Widener widener(*expanded);
  return passes::fold_all_but_codes(*rewrite_values(*expanded, std::ref(widener)));
}

}  // namespace propfan::cuda
