// Finds the quantisation that follows an Attention or a row region, and makes one node of both.
#include "passes/fuse/absorb_encodings.h"

#include <algorithm>
#include <unordered_map>

#include "ir/body.h"
#include "passes/match.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

bool is_row_region(Expr x) {
  if (!x.is(Op::Fused) || x->attributes.text("form") != "row") return false;
  return std::ranges::any_of(x->graphs[0]->nodes(), [&](const Node* inner) {
    return inner->op == Op::Reduce && inner->input(0).shape() == x.shape();
  });
}

/// The row region whose result `node` quantises, element by element and with constants alone; else null.
const Node* encoded_rows(const Node& node) {
  if (node.op != Op::Fused || !is_code_type(node.type().element)) return nullptr;
  const auto varies = [](Expr x) { return !x.is(Op::Constant); };
  if (std::ranges::count_if(node.inputs, varies) != 1) return nullptr;
  const auto operand = std::ranges::find_if(node.inputs, varies);
  const Graph& body = *node.graphs[0];
  std::vector<bool> reads_operand(body.nodes().size());
  reads_operand[body.inputs()[operand - node.inputs.begin()].value->id] = true;
  for (const Node* inner : body.nodes()) {
    if (std::ranges::none_of(inner->inputs, [&](Expr x) { return reads_operand[x->id]; })) continue;
    if (inner->op != Op::Map && inner->op != Op::Reshape) return nullptr;
    reads_operand[inner->id] = true;
  }
  const Expr rows = without_reshapes(*operand);
  return is_row_region(rows) ? rows.node : nullptr;
}

Exprs merge_regions(Rewriter& rewriter, const Node& rows, const Node& encoder) {
  BodyBuilder body(rewriter.graph());
  Exprs operands;
  for (const Expr input : rewriter.inputs(rows)) operands.push_back(body.take(input));
  const Expr result = copy_body(*rows.graphs[0], operands);
  operands.clear();
  for (const Expr input : encoder.inputs) {
    const Tensor* numbers = tensor_of(input);
    operands.push_back(numbers ? body.take(constant(rewriter.graph(), *numbers)) : reshape(result, input.shape()));
  }
  const Expr codes = reshape(copy_body(*encoder.graphs[0], operands), result.shape());
  return body.finish(Op::Fused, rows.attributes, {result, codes}).results();
}

}  // namespace

GraphPtr encode_in_attention(const Graph& graph, const NodePredicate& accepts) {
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    const std::optional<Encoded> encoded = node.op == Op::Map ? match_encoded(node.result()) : std::nullopt;
    if (!encoded || encoded->encoding.zero != 0 || node.type().element == DataType::uint8) return {};
    const Expr attention = without_float_casts(without_reshapes(encoded->source));
    if (!attention.is(Op::Attention) || !accepts(*attention.node)) return {};
    for (Expr step = attention; step != node.result(); step = only_reader(rewriter.uses(), step)) {
      if (!step) return {};
    }
    Attributes attributes = attention->attributes;
    attributes.set_type("type", node.type().element).set_real("output_scale", encoded->encoding.scale);
    absorb_sources(rewriter.graph(), attention);
    const Node& fused = rewriter.graph().add(Op::Attention, rewriter.inputs(*attention.node), attributes);
    return reshape(fused.result(), node.type().shape);
  });
}

GraphPtr encode_in_rows(const Graph& graph) {
  std::unordered_map<const Node*, const Node*> encoders;  // by row region
  for (const Node* node : graph.nodes()) {
    if (const Node* rows = encoded_rows(*node)) encoders.try_emplace(rows, node);
  }
  std::unordered_map<const Node*, Expr> codes;  // by encoder
  const auto rule = [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (codes.contains(&node)) return reshape(codes[&node], node.type().shape);
    if (!encoders.contains(&node)) return {};
    const Exprs results = merge_regions(rewriter, node, *encoders[&node]);
    codes[encoders[&node]] = results[1];
    return results[0];
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::passes
