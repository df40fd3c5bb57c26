// Follows the readers of each integer product for as long as its kernel can do their work.
#include <unordered_map>

#include "backends/cpu/codes.h"
#include "eval/evaluate.h"
#include "passes/match.h"
#include "passes/quantise/integer_products.h"
#include "passes/quantise/quantised.h"

namespace propfan::cpu {

using namespace ir;
using namespace passes;

namespace {

/// In the old graph. Each part may be missing.
struct Epilogue {
  const Node* product = nullptr;
  Expr offsets = {};
  bool is_real = false;
  Expr scale = {};
  Expr bias = {};
  Expr residual = {};
  std::optional<Scalar> activation = {};
  std::optional<Encoding> encoding = {};
  Expr end = {};
};

/// If `x` is one number, or one for each channel: a value that holds them once.
Expr by_channel(const Epilogue& epilogue, Expr x) {
  return product(unbroadcast(x).shape()) == 1 ? unbroadcast(x) : repeated_vector(x, epilogue.product->result().dim(-1));
}

/// Takes in the rounding of `value` to bytes, if nothing else reads it.
bool take_encoding(Epilogue& epilogue, Expr value, const Uses& uses) {
  Expr codes = only_reader(uses, value);
  while (codes && codes.is(Op::Map) && codes.element() == DataType::float32) codes = only_reader(uses, codes);
  const std::optional<Encoded> encoded = codes && is_byte(codes.element()) ? match_encoded(codes) : std::nullopt;
  // The kernel would multiply by the reciprocal of another scale, which rounds differently.
  if (!encoded || encoded->source != value || encoded->encoding.scale != 1) return false;
  epilogue.encoding = encoded->encoding;
  epilogue.end = codes;
  return true;
}

bool take(Epilogue& epilogue, Expr value, Expr next) {
  if (!next.is(Op::Map) || epilogue.activation) return false;
  const Expr other = next.is(Scalar::add) || next.is(Scalar::mul) ? other_operand(*next.node, value) : Expr{};
  const Expr vector = other ? by_channel(epilogue, other) : Expr{};
  const auto fill = [](Expr& part, Expr with) { return !part && (part = with); };
  if (!epilogue.is_real) {
    epilogue.is_real = next.is(Scalar::cast) && next.element() == DataType::float32;
    return epilogue.is_real || (next.is(Scalar::add) && fill(epilogue.offsets, vector));
  }
  if (next.is(Scalar::mul)) return !epilogue.bias && !epilogue.residual && fill(epilogue.scale, vector);
  if (next.is(Scalar::add) && vector) return !epilogue.residual && fill(epilogue.bias, vector);
  if (next.is(Scalar::add)) return other && !other.is(Op::Broadcast) && fill(epilogue.residual, other);
  if (is_epilogue_activation(next)) epilogue.activation = next->scalar;
  return epilogue.activation.has_value();
}

Epilogue follow(const Node& node, const Uses& uses, const std::vector<bool>& claimed) {
  Epilogue epilogue{.product = &node};
  Expr value = node.result();
  for (Expr next; (next = only_reader(uses, value)) && !claimed[next->id]; value = next) {
    if (next.is(Op::Reshape)) continue;
    if ((epilogue.is_real && take_encoding(epilogue, value, uses)) || !take(epilogue, value, next)) break;
    epilogue.end = next;
  }
  return epilogue;
}

Expr build(const Rewriter& rewriter, const Epilogue& epilogue) {
  Graph& graph = rewriter.graph();
  const Node& node = *epilogue.product;
  const Dims& shape = node.type().shape;
  Exprs inputs = rewriter.inputs(node);
  Attributes attributes = node.attributes;
  const auto body = std::make_shared<Graph>();
  body->reserve_symbols(graph.symbol_count());
  Exprs inner;
  for (const Expr input : inputs) inner.push_back(body->add_input("", input.type()));
  const auto add_input = [&](std::string_view name, Expr value) {
    attributes.set_int(name, std::ssize(inputs));
    inputs.push_back(value);
    return body->add_input("", value.type());
  };
  const auto add_vector = [&](std::string_view name, Expr old, double otherwise) {
    const Expr value = old ? rewriter[old] : ir::scalar(graph, DataType::float32, otherwise);
    const Expr vector = broadcast_to(reshape(value, {product(value.shape())}), {shape.back()});
    const std::optional<Tensor> known = uniform_value(vector) ? eval::constant_value(vector) : std::nullopt;
    return add_input(name, known ? constant(graph, *known) : vector);
  };

  Expr y = unwrap(node, inner);
  if (epilogue.offsets) y = y + add_vector("offsets", epilogue.offsets, 0);
  if (epilogue.is_real) {
    y = cast(y, DataType::float32) * add_vector("scale", epilogue.scale, 1);
    y = y + add_vector("bias", epilogue.bias, 0);
  }
  if (epilogue.residual) y = y + add_input("residual", reshape(rewriter[epilogue.residual], shape));
  if (epilogue.activation) {
    attributes.set_text("activation", to_string(*epilogue.activation));
    y = map(*epilogue.activation, y);
  }
  if (epilogue.encoding) {
    attributes.set_real("result_zero", epilogue.encoding->zero);
    y = encode(y, scalar_like(y, 1), epilogue.encoding->type, epilogue.encoding->zero);
  }
  body->add_output("", y);
  for (Expr step = node.result(); step != epilogue.end; step = only_reader(rewriter.uses(), step)) {
    absorb_sources(graph, step);
  }
  const Node& fused = graph.add_typed(Op::Fused, inputs, attributes, {{y.element(), shape}}, {body});
  return reshape(fused.result(), epilogue.end.shape());
}

}  // namespace

GraphPtr fuse_integer_epilogues(const Graph& graph) {
  const Uses uses(graph);
  std::vector<bool> claimed(graph.nodes().size());
  std::unordered_map<const Node*, Epilogue> by_end;
  // Backwards, so that of two products with a common sum the later takes the earlier as its residual.
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    if (!is_integer_product(**place)) continue;
    const Epilogue epilogue = follow(**place, uses, claimed);
    if (!epilogue.end) continue;
    for (Expr value = (*place)->result(); value != epilogue.end;) {
      value = only_reader(uses, value);
      claimed[value->id] = true;
    }
    by_end[epilogue.end.node] = epilogue;
  }
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    const auto found = by_end.find(&node);
    return found == by_end.end() ? Expr{} : build(rewriter, found->second);
  });
}

}  // namespace propfan::cpu
