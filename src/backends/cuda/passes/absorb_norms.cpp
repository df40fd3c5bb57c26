// Follows a Norm to the products that read it.
#include "backends/cuda/passes/absorb_norms.h"

#include <algorithm>
#include <cmath>
#include <map>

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

struct Prologue {
  const Node* norm = nullptr;
  Expr gain;
};

bool fits_a_float(Expr x) { return is_half(x.element()) || x.element() == DataType::float32; }

bool feeds_only_products(Expr x, const ir::Uses& uses) {
  return !uses.is_output(*x.node) && std::ranges::all_of(uses.readers(*x.node), [&](const Node* reader) {
    if (reader->op == Op::Reshape)
      return reader->type().shape.back() == x.dim(-1) && feeds_only_products(reader->result(), uses);
    return suits_streaming(*reader) && reader->inputs[0] == x && std::ranges::count(reader->inputs, x) == 1;
  });
}

/// Whether its factors are constants, which keep the result within float16's range.
bool has_modest_factors(const Prologue& prologue, std::int64_t depth) {
  const auto largest = [](Expr x, double absent) {
    if (!x) return absent;
    return x.is(Op::Constant) && fits_a_float(x) ? passes::largest_finite(*passes::tensor_of(x)) : HUGE_VAL;
  };
  return (std::sqrt(depth) * largest(prologue.gain, 1)) + largest(prologue.norm->input(2), 0) < 65504;
}

/// The last value that it would stand for; null if it cannot be one.
Expr follow(Prologue& prologue, const ir::Uses& uses) {
  const Node& norm = *prologue.norm;
  const Dim depth = norm.type().shape.back();
  if (!depth.is_constant() || depth.constant() > most_depth || !fits_a_float(norm.result())) return {};
  Expr end = norm.result();
  for (Expr next; (next = passes::only_reader(uses, end)); end = next) {
    if (passes::is_float_cast(next)) continue;
    if (!next.is(ir::Scalar::mul) || prologue.gain || norm.input(2)) break;
    prologue.gain = passes::repeated_vector(passes::other_operand(*next.node, end), depth);
    if (!prologue.gain) break;
  }
  return feeds_only_products(end, uses) && has_modest_factors(prologue, depth.constant()) ? end : Expr{};
}

}  // namespace

ir::GraphPtr mark_norm_prologues(const ir::Graph& graph) {
  const ir::Uses uses(graph);
  const bool is_step = std::ranges::count(graph.nodes(), Op::CachedAttention, &Node::op) != 0;
  std::map<const Node*, Prologue> by_end;
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::Norm || passes::is_norm_over_space(*node)) continue;
    const Dims& shape = node->type().shape;
    if (!is_step && product(std::span(shape).first(shape.size() - 1)).upper() > most_rows) continue;
    Prologue prologue{node, node->input(1)};
    if (const Expr end = follow(prologue, uses)) by_end[end.node] = prologue;
  }
  const auto rule = [&](ir::Rewriter& rewriter, const Node& node) -> Expr {
    const auto found = by_end.find(&node);
    if (found == by_end.end()) return {};
    const auto& [norm, gain] = found->second;
    Expr x = norm->inputs[0];
    if (passes::is_float_cast(x) && is_half(x->input(0).element()) && x.element() == DataType::float32) x = x->input(0);
    passes::absorb_sources(rewriter.graph(), norm->result());
    const ir::Exprs inputs = {rewriter[x], gain ? reshape(rewriter[gain], {x.dim(-1)}) : Expr{},
                              rewriter[norm->input(2)]};
    return rewriter.graph()
        .add(Op::Norm, inputs, ir::Attributes(norm->attributes).set_type("type", node.type().element))
        .result();
  };
  return rewrite_values(graph, rule);
}

ir::GraphPtr absorb_norms(const ir::Graph& graph) {
  const auto rule = [&](ir::Rewriter& rewriter, const Node& node) -> Expr {
    if (!is_matmul(node)) return {};
    const Node& norm = *passes::without_reshapes(node.inputs[0]).node;
    if (!is_norm_prologue(norm)) return {};
    ir::BodyBuilder body(rewriter.graph());
    ir::Exprs operands;
    for (std::size_t i = 0; i < std::max(ir::ProductInput::extras, node.inputs.size()); ++i) {
      operands.push_back(body.take(rewriter[i == 0 ? norm.inputs[0] : node.input(i)]));
    }
    const Expr gain = body.take(rewriter[norm.input(1)]);
    const Expr shift = body.take(rewriter[norm.input(2)]);
    const Expr normed = ir::norm(cast(operands[0], DataType::float32), gain, shift, norm.attributes.real("epsilon"),
                                 norm.attributes.flag("centre"));
    operands[0] = reshape(cast(normed, norm.type().element), node.inputs[0].shape());
    const Expr result = node.op == Op::Product ? copy_body(*node.graphs[0], operands)
                                               : body.graph().add(node.op, operands, node.attributes).result();
    passes::absorb_sources(rewriter.graph(), norm.result());
    return body.finish(Op::Product, node.attributes, {result}).result();
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::cuda
