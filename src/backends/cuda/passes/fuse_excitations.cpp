// Follows a region's operand back through two dense layers to a mean.
#include "backends/cuda/passes/fuse_excitations.h"

#include <algorithm>

#include "backends/cuda/passes/lowering.h"
#include "core/types.h"
#include "eval/evaluate.h"
#include "ir/body.h"
#include "ir/product.h"
#include "passes/fuse/absorb_regions.h"
#include "passes/fuse/regions.h"
#include "passes/match.h"

namespace propfan::cuda {
namespace {

using ir::Expr;
using ir::Node;
using ir::Op;
using passes::private_source;

constexpr std::int64_t most_hidden = 512;  // a block holds its channels' weights in registers

bool is_region(const Node& node, std::string_view form) {
  return node.op == Op::Fused && node.types.size() == 1 && node.attributes.text("form") == form;
}

/// Whether it multiplies one row for each image by constant weights.
bool is_dense_layer(const Node* node, const Dim& images) {
  if (node == nullptr || !is_matmul_or_conv(*node)) return false;
  const Expr weights = node->inputs[1];
  if (!weights.is(Op::Constant) || !fits_a_float(weights.element())) return false;
  const ir::ProductTerms terms = terms_of(*node);
  const Dim& depth = node->inputs[0].dim(-1);
  const Dim& width = node->type().shape.back();
  const bool is_ungrouped = is_matmul(*node) ? weights.rank() == 2 : weights.dim(-1) == depth;
  const auto is_unpadded = [&] {
    return std::ranges::all_of(ir::Sliding::of(*node).before, [](const Dim& x) { return x == 0; });
  };
  return is_ungrouped && (is_matmul(*node) || is_unpadded()) && product(weights.shape()) == depth * width &&
         product(node->inputs[0].shape()) == images * depth && product(node->type().shape) == images * width &&
         !terms.residual && !terms.scale && (!terms.bias || terms.bias.is(Op::Constant));
}

/// Whether it is only the mean of each image's channels.
bool is_squeeze(const Node* node, const Dim& images, const Dim& channels) {
  if (node == nullptr || !is_region(*node, "reduce") || node->inputs.size() != 1) return false;
  const auto before_casts = [](Expr x) {
    while (passes::is_float_cast(x) || x.is(Op::Reshape)) x = x->input(0);
    return x;
  };
  const Expr mean = before_casts(node->graphs[0]->outputs()[0].value);
  if (!mean.is(Op::Reduce) || mean->attributes.text("op") != "mean") return false;
  const Expr x = mean->input(0);
  const ir::Ints& axes = mean->attributes.ints("axes");
  const Expr source = passes::without_reshapes(passes::is_float_cast(x) && !is_half(x.element()) ? x->input(0) : x);
  return source.is(Op::Input) && fits_a_float(source.element()) && x.dim(0) == images && x.dim(-1) == channels &&
         std::ssize(axes) == x.rank() - 2 && axes.front() == 1 && axes.back() == x.rank() - 2;
}

/// Whether each result takes from that input of the region only the element of its own image and channel.
bool spreads(const Node& region, std::size_t input) {
  const ir::Graph& body = *region.graphs[0];
  const Dims& shape = region.type().shape;
  std::vector<bool> follows(body.nodes().size());
  return std::ranges::all_of(body.nodes(), [&](const Node* node) {
    if (passes::moves_last_axis(*node)) return false;
    const bool is_gate = node == body.inputs()[input].value.node;
    follows[node->id] = is_gate || std::ranges::any_of(node->inputs, [&](Expr x) { return x && follows[x->id]; });
    const Dims& own = node->type().shape;
    return !follows[node->id] ||
           ((is_gate || node->op == Op::Map || node->op == Op::Reshape || node->op == Op::Broadcast) &&
            own.size() > 1 && own.front() == shape.front() && own.back() == shape.back());
  });
}

/// What `x` is before `reshape_convs` has added zeros to its rows, with zero weights for them.
Expr without_padding(Expr x, const ir::Uses& uses) {
  const Node* region = private_source(x, uses);
  if (region == nullptr || !is_region(*region, "element")) return x;
  const Expr padded = passes::without_reshapes(region->graphs[0]->outputs()[0].value);
  if (!padded.is(Op::Pad) || !passes::without_reshapes(padded->input(0)).is(Op::Input) || region->inputs.size() != 1)
    return x;
  Dims after(padded.shape().size());
  const bool has_zeros_before = padded->attributes.dims("before") != after;
  after.back() = x.dim(-1) - region->inputs[0].dim(-1);
  const bool fits = !has_zeros_before && padded->attributes.dims("after") == after && after.back().lower() > 0 &&
                    padded.dim(-1) == x.dim(-1) && passes::is_number(padded->input(1), 0);
  return fits ? region->inputs[0] : x;
}

struct Excitation {
  const Node* squeeze;
  const Node* first;
  const Node* second;
  std::size_t input;  // of the region
};

std::optional<Excitation> match(const Node& region, std::size_t input, const ir::Uses& uses) {
  const Dim& images = region.type().shape.front();
  const Dim& channels = region.type().shape.back();
  const Node* second = private_source(region.inputs[input], uses);
  if (!is_dense_layer(second, images) || second->type().shape.back() != channels) return std::nullopt;
  const Node* first = private_source(without_padding(second->inputs[0], uses), uses);
  if (!is_dense_layer(first, images) || first->inputs[0].dim(-1) != channels) return std::nullopt;
  const Node* squeeze = private_source(first->inputs[0], uses);
  const std::int64_t hidden = first->type().shape.back().constant();
  if (!is_squeeze(squeeze, images, channels) || !spreads(region, input) || hidden < 2 || hidden > most_hidden ||
      first->inputs[1].element() != second->inputs[1].element())
    return std::nullopt;
  return Excitation{squeeze, first, second, input};
}

/// A layer's weights as [hidden][channels], without those for padding.
Expr weights_of(ir::Graph& graph, const Node& layer, const Dim& hidden, const Dim& channels, bool is_transposed) {
  ir::Graph scratch;
  const Expr stored = constant(scratch, *passes::tensor_of(layer.inputs[1]));
  const Dim padded = floor_div(product(stored.shape()), channels);
  const Expr rows =
      is_transposed ? transpose(reshape(stored, {channels, padded}), {1, 0}) : reshape(stored, {padded, channels});
  return constant(graph, eval::constant_value(slice_axis(rows, 0, 0, hidden)).value());
}

Expr bias_of(ir::Graph& graph, const ir::ProductTerms& terms, const Dim& width) {
  return constant(graph, terms.bias ? passes::tensor_of(terms.bias)->converted(DataType::float32)
                                    : zeros(DataType::float32, {width.constant()}));
}

Expr fuse(ir::Rewriter& rewriter, const Node& region, const Excitation& found) {
  ir::Graph& graph = rewriter.graph();
  const Dim& images = region.type().shape.front();
  const Dim& channels = region.type().shape.back();
  const Dim& hidden = found.first->type().shape.back();
  const ir::ProductTerms first = terms_of(*found.first);
  const ir::ProductTerms second = terms_of(*found.second);
  const auto wide = [](Expr x) { return cast(x, DataType::float32); };

  ir::BodyBuilder body(graph);
  const Expr x = body.take(rewriter[found.squeeze->inputs[0]]);
  const Expr first_weights = body.take(weights_of(graph, *found.first, hidden, channels, is_matmul(*found.first)));
  const Expr first_bias = body.take(bias_of(graph, first, hidden));
  const Expr second_weights = body.take(weights_of(graph, *found.second, hidden, channels, is_conv(*found.second)));
  const Expr second_bias = body.take(bias_of(graph, second, channels));

  const Expr means = reshape(wide(copy_body(*found.squeeze->graphs[0], {x})), {images, 1, channels});
  Expr layer = reduce(means * wide(first_weights), {2}, "add") + reshape(first_bias, {hidden, 1});
  if (first.activation) layer = map(*first.activation, layer);
  Expr gates = reduce(layer * wide(second_weights), {1}, "add") + second_bias;
  if (second.activation) gates = map(*second.activation, gates);
  const Expr result = copy_body(*region.graphs[0], body.graph(), [&](const Node& node) -> Expr {
    if (node.op != Op::Input) return {};
    if (input_index(node) != found.input) return body.take(rewriter[region.inputs[input_index(node)]]);
    return reshape(cast(gates, node.type().element), node.type().shape);
  });
  for (const Node* part : {found.squeeze, found.first, found.second}) passes::absorb_sources(graph, part->result());
  ir::Attributes attributes = ir::Attributes().set_text("form", "excitation");
  if (first.activation) attributes.set_text("activation", to_string(*first.activation));
  if (second.activation) attributes.set_text("gate", to_string(*second.activation));
  return body.finish(Op::Fused, attributes, {result}).result();
}

}  // namespace

Expr gates_of(const Node& excitation) {
  const ir::Graph& body = *excitation.graphs[0];
  const ir::Uses uses(body);
  Expr x = body.inputs()[ExcitationInput::second_bias].value;
  while (!x.is(ir::Scalar::add)) x = passes::only_reader(uses, x);
  return excitation.attributes.has("gate") ? passes::only_reader(uses, x) : x;
}

ir::GraphPtr fuse_excitations(const ir::Graph& graph) {
  return rewrite_values(graph, [](ir::Rewriter& rewriter, const Node& node) -> Expr {
    if (!passes::is_small_region(node)) return {};
    const ir::Type& type = node.type();
    if (type.shape.size() < 3 || !fits_a_float(type.element) || type.shape.back().known_divisor() % 8 != 0) return {};
    for (std::size_t input = 0; input < node.inputs.size(); ++input) {
      if (const std::optional<Excitation> found = match(node, input, rewriter.uses()))
        return fuse(rewriter, node, *found);
    }
    return {};
  });
}

}  // namespace propfan::cuda
