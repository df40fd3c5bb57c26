// Any function from a byte to a byte as a table, which the evaluator fills.
#include <cstring>
#include <numeric>
#include <unordered_map>

#include "backends/cpu/codes.h"
#include "eval/evaluate.h"
#include "passes/match.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// Bounds the recursion, and the work that a chain with many ends repeats.
constexpr int longest_chain = 64;

/// The one tensor of bytes from which a Map follows, with literal numbers alone.
struct Origin {
  Expr bytes;
  int depth = 0;
};

/// By node. A chain goes on through bytes on the way that nothing else reads.
std::vector<Origin> find_origins(const Graph& graph, const Uses& uses) {
  std::vector<Origin> origins(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::Map || node->scalar == Scalar::check_index) continue;
    Origin found;
    const auto agrees = [&](Expr input) {
      if (uniform_value(input)) return true;
      Origin origin = origins[input->id];
      if (is_byte(input.element()) && (!origin.bytes || !uses.has_one_reader(input))) origin = {input};
      found = {found.bytes ? found.bytes : origin.bytes, std::max(found.depth, origin.depth + 1)};
      return origin.bytes && origin.bytes == found.bytes;
    };
    if (std::ranges::all_of(node->inputs, agrees) && found.depth <= longest_chain) origins[node->id] = found;
  }
  return origins;
}

/// What `x` would be if `old` were `value`, in the graph of that.
Expr replay(Expr x, Expr old, Expr value, std::unordered_map<const Node*, Expr>& done) {
  if (x == old) return value;
  if (uniform_value(x)) {
    const Tensor& numbers = *passes::tensor_of(unbroadcast(x));
    const Tensor one(numbers.type(), {});
    std::memcpy(one.data(), numbers.data(), one.bytes());
    return constant(value.graph(), one);
  }
  if (const auto found = done.find(x.node); found != done.end()) return found->second;
  Exprs operands;
  for (const Expr input : x->inputs) operands.push_back(broadcast_to(replay(input, old, value, done), value.shape()));
  return done[x.node] = value.graph().add(Op::Map, operands, x->attributes).result();
}

Expr replay(Expr x, Expr old, Expr value) {
  std::unordered_map<const Node*, Expr> done;
  return replay(x, old, value, done);
}

Expr tabulate(const Rewriter& rewriter, Expr x, Expr bytes) {
  Graph scratch;
  const Tensor all(bytes.element(), {256});
  std::iota(static_cast<std::uint8_t*>(all.data()), static_cast<std::uint8_t*>(all.data()) + 256, std::uint8_t{0});
  const std::optional<Tensor> table = eval::constant_value(replay(x, bytes, constant(scratch, all)));
  if (!table) return {};
  const auto body = std::make_shared<Graph>();
  body->reserve_symbols(rewriter.graph().symbol_count());
  body->add_output("", replay(x, bytes, body->add_input("", bytes.type())));
  const Attributes attributes = Attributes().set_text("form", "table").set_tensor("table", *table);
  return rewriter.graph().add_typed(Op::Fused, {rewriter[bytes]}, attributes, x->types, {body}).result();
}

}  // namespace

GraphPtr make_tables(const Graph& graph) {
  const std::vector<Origin> origins = find_origins(graph, Uses(graph));
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    // A shorter chain, such as a shift between int8 and uint8, is better left to join its neighbours.
    const auto [bytes, depth] = origins[node.id];
    return bytes && depth > 3 && is_byte(node.type().element) ? tabulate(rewriter, node.result(), bytes) : Expr{};
  });
}

bool is_table(const Node& node) { return node.op == Op::Fused && node.attributes.text("form") == "table"; }

KernelPtr make_table(const Resources& resources, const Node& node) {
  const auto* table = static_cast<const std::uint8_t*>(node.attributes.tensor("table").data());
  return make_kernel("table", [&resources, &node, table](SymbolValues symbols) {
    const Split split(resources, element_count(shape_of(node.result(), symbols)), 0.05);
    return make_launch([split, table, &simd = resources.simd](const Arguments& arguments) {
      split.run([&](Index begin, Index end, int /*slot*/) {
        simd.look_up(table, static_cast<const std::uint8_t*>(arguments.inputs[0]) + begin,
                     static_cast<std::uint8_t*>(arguments.outputs[0]) + begin, end - begin);
      });
    });
  });
}

}  // namespace propfan::cpu
