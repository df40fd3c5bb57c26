// Follows a Norm to the products that read it.
#include "backends/cuda/passes/absorb_norms.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tactics/streaming_product.h"
#include "core/types.h"
#include "ir/body.h"
#include "passes/match.h"
#include "passes/recognise/norms_over_space.h"

namespace propfan::cuda {
namespace {

using ir::Expr;
using ir::Node;
using ir::Op;

constexpr std::int64_t most_rows = 8;
constexpr std::int64_t most_depth = 8192;  // a warp holds a row in its registers

bool feeds_only_products(Expr x, const ir::Uses& uses) {
  return !uses.is_output(*x.node) && std::ranges::all_of(uses.readers(*x.node), [&](const Node* reader) {
    if (reader->op == Op::Reshape)
      return reader->type().shape.back() == x.dim(-1) && feeds_only_products(reader->result(), uses);
    return suits_streaming(*reader) && reader->inputs[0] == x && std::ranges::count(reader->inputs, x) == 1;
  });
}

/// The marked Norm that is this input of a product, if any.
const Node* prologue_at(const Node& product, std::size_t input) {
  const Expr x = is_matmul_or_conv(product) ? product.input(input) : Expr{};
  return x && is_norm_prologue(*passes::without_reshapes(x).node) ? passes::without_reshapes(x).node : nullptr;
}

/// The product that is to give a Norm the moments of its rows, if any.
const Node* source_of_moments(const Node& norm) {
  const Node& source = *passes::without_reshapes(norm.inputs[0]).node;
  const bool fits = norm.attributes.has("moments") && is_matmul_or_conv(source) && !ir::Product(source).has_rest &&
                    source.type().shape.back() == norm.type().shape.back();
  return fits ? &source : nullptr;
}

/// In the layout of kernels/row_moments.cuh, with each row as one span.
Expr moments_of(Expr x) {
  const Dim rows = product(std::span(x.shape()).first(x.shape().size() - 1));
  const Expr wide = reshape(cast(x, DataType::float32), {rows, x.dim(-1)});
  const Expr mean = reduce(wide, {1}, "mean");
  const Expr both = ir::concat({mean, reduce((wide - mean) * (wide - mean), {1}, "mean")}, 1);
  const Dim eights = ceil_div(rows, 8) + 1;
  const std::int64_t slots = x.dim(-1).constant() / moment_columns;
  const Expr padded = pad(both, {8, 0}, {eights * 8 - rows - 8, 0}, scalar_like(both, static_cast<double>(slots)));
  return broadcast_to(reshape(padded, {eights, 1, 8, 2}), {eights, slots, 8, 2});
}

/// `norm`, which may be null, is the product's input `place`. `moments` are those of its rows, or null.
Node& with_norm(ir::Rewriter& rewriter, const Node& node, const Node* norm, std::size_t place, Expr moments,
                bool stores_moments) {
  ir::BodyBuilder body(rewriter.graph());
  ir::Exprs operands;
  for (std::size_t i = 0; i < std::max(ir::ProductInput::extras, node.inputs.size()); ++i) {
    const Expr x = rewriter[norm != nullptr && i == place ? norm->inputs[0] : node.input(i)];
    operands.push_back(body.take(i == moments_input && moments ? moments : x));
  }
  if (norm != nullptr) {
    const Expr gain = body.take(rewriter[norm->input(1)]);
    const Expr shift = body.take(rewriter[norm->input(2)]);
    const Expr normed = ir::norm(cast(operands[place], DataType::float32), gain, shift,
                                 norm->attributes.real("epsilon"), norm->attributes.flag("centre"));
    operands[place] = reshape(cast(normed, norm->type().element), node.inputs[place].shape());
    passes::absorb_sources(rewriter.graph(), norm->result());
  }
  ir::Exprs results = {node.op == Op::Product
                           ? copy_body(*node.graphs[0], operands)
                           : body.graph().add(node.op, {operands[0], operands[1]}, node.attributes).result()};
  if (stores_moments) results.push_back(moments_of(results[0]));
  return body.finish(Op::Product, node.attributes, results);
}

}  // namespace

NormChain::NormChain(const Node& node, const ir::Uses& uses)
    : norm(&node), source(node.inputs[0]), gain(node.input(1)), end(node.result()) {
  if (passes::is_float_cast(source) && is_half(source->input(0).element()) && source.element() == DataType::float32)
    source = source->input(0);
  for (Expr next; (next = passes::only_reader(uses, end)); end = next) {
    if (passes::is_float_cast(next)) continue;
    if (!next.is(ir::Scalar::mul) || gain || node.input(2)) break;
    gain = passes::repeated_vector(passes::other_operand(*next.node, end), end.dim(-1));
    if (!gain) break;
  }
}

bool NormChain::is_modest() const {
  const Dim& depth = source.dim(-1);
  if (!depth.is_constant() || depth.constant() > most_depth || !fits_a_float(norm->type().element)) return false;
  const auto largest = [](Expr x, double absent) {
    if (!x) return absent;
    return x.is(Op::Constant) && fits_a_float(x.element()) ? passes::largest_finite(*passes::tensor_of(x)) : HUGE_VAL;
  };
  return (std::sqrt(depth.constant()) * largest(gain, 1)) + largest(norm->input(2), 0) < 65504;
}

Expr NormChain::marked(Expr new_source, Expr new_gain, Expr new_shift, bool with_moments) const {
  const ir::Exprs inputs = {new_source, new_gain ? reshape(new_gain, {source.dim(-1)}) : Expr{}, new_shift};
  ir::Attributes attributes = ir::Attributes(norm->attributes).set_type("type", end.element());
  if (with_moments) attributes.set_int("moments", 1);
  return new_source.graph().add(Op::Norm, inputs, attributes).result();
}

bool is_row_norm(const Node& node) { return node.op == Op::Norm && !passes::is_norm_over_space(node); }

bool is_step(const ir::Graph& graph) { return std::ranges::count(graph.nodes(), Op::CachedAttention, &Node::op) != 0; }

bool has_few_rows(const Node& norm) {
  const Dims& shape = norm.type().shape;
  return product(std::span(shape).first(shape.size() - 1)).upper() <= most_rows;
}

ir::GraphPtr mark_norm_prologues(const ir::Graph& graph) {
  const ir::Uses uses(graph);
  const bool in_step = is_step(graph);
  std::map<const Node*, NormChain> by_end;
  for (const Node* node : graph.nodes()) {
    if (!is_row_norm(*node) || (!in_step && !has_few_rows(*node))) continue;
    const NormChain chain(*node, uses);
    if (chain.is_modest() && feeds_only_products(chain.end, uses)) by_end.emplace(chain.end.node, chain);
  }
  const auto rule = [&](ir::Rewriter& rewriter, const Node& node) -> Expr {
    const auto found = by_end.find(&node);
    if (found == by_end.end()) return {};
    const NormChain& chain = found->second;
    passes::absorb_sources(rewriter.graph(), chain.norm->result());
    return chain.marked(rewriter[chain.source], rewriter[chain.gain], rewriter[chain.norm->input(2)]);
  };
  return rewrite_values(graph, rule);
}

ir::GraphPtr absorb_norms(const ir::Graph& graph) {
  std::map<const Node*, Expr> moments;  // by their products; null until those are rebuilt
  for (const Node* node : graph.nodes()) {
    if (is_norm_prologue(*node) && source_of_moments(*node) != nullptr) moments[source_of_moments(*node)] = {};
  }
  const auto rule = [&](ir::Rewriter& rewriter, const Node& node) -> Expr {
    const std::size_t place = prologue_at(node, 0) != nullptr ? 0 : ir::ProductInput::residual;
    const Node* norm = prologue_at(node, place);
    const bool stores_moments = moments.contains(&node);
    if (norm == nullptr && !stores_moments) return {};
    const Node* source = norm != nullptr ? source_of_moments(*norm) : nullptr;
    const Node& whole =
        with_norm(rewriter, node, norm, place, source != nullptr ? moments[source] : Expr{}, stores_moments);
    if (stores_moments) moments[&node] = whole.result(1);
    return whole.result();
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::cuda
