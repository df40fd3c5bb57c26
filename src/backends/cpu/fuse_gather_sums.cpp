// Finds the sums of gathered rows.
#include <array>

#include "backends/cpu/gather_sum.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// In the old graph. `weights` and `used` may be null.
struct Match {
  Expr gathered;
  Expr weights;
  Expr used;
};

/// Null unless `x` is whole rows of a matrix, as float32. A table of weights is never widened as a whole.
Expr gathered_rows(Expr x) {
  if (x.is(Scalar::cast)) x = x->input(0);
  if (!x.is(Op::Gather) || x->input(0).rank() != 2 || x->attributes.integer("axis") != 0) return {};
  return x.element() == DataType::float32 || !x->input(0).is(Op::Constant) ? x : Expr{};
}

bool is_same_for_row(Expr x) { return unbroadcast(x).dim(-1) == 1; }

std::optional<Match> match(const Node& node) {
  if (node.op != Op::Reduce || node.type().element != DataType::float32) return std::nullopt;
  const Ints& axes = node.attributes.ints("axes");
  const std::string& op = node.attributes.text("op");
  Expr x = node.input(0);
  if (axes.empty() || axes.back() != x.rank() - 2 || axes.front() != x.rank() - 1 - std::ssize(axes))
    return std::nullopt;
  if (op != "add" && op != "max") return std::nullopt;
  Match found;
  if (x.is(Scalar::select) && uniform_value(x->input(2)) == 0 && is_same_for_row(x->input(0))) {
    found.used = x->input(0);
    x = x->input(1);
  }
  for (int side = 0; side < 2 && x.is(Scalar::mul); ++side) {
    if (!gathered_rows(x->input(side)) || !is_same_for_row(x->input(1 - side))) continue;
    found.weights = x->input(1 - side);
    x = x->input(side);
  }
  found.gathered = gathered_rows(x);
  return found.gathered && (found.weights || found.used) ? std::optional(found) : std::nullopt;
}

Expr fuse(Rewriter& rewriter, const Node& node) {
  const std::optional<Match> found = match(node);
  if (!found) return {};
  Graph& graph = rewriter.graph();
  const Dims& taps = found->gathered->input(1).shape();
  Exprs inputs{cast(rewriter[found->gathered->input(0)], DataType::float32)};
  const auto add_factors = [&](Expr old, Scalar op, DataType type, double identity) {
    std::array<Expr, 2> factors{old ? unbroadcast(old) : Expr{}};
    if (const Expr x = factors[0]; x && x.is(op) && x.element() == type) {
      factors = {unbroadcast(x->input(0)), unbroadcast(x->input(1))};
    }
    for (const Expr factor : factors) {
      const Expr value = factor ? cast(rewriter[factor], type) : ir::scalar(graph, type, identity);
      Dims shape = value.shape();
      shape.resize(taps.size(), 1);
      inputs.push_back(reshape(value, shape));
    }
  };
  add_factors(found->gathered->input(1), Scalar::add, DataType::int64, 0);
  add_factors(found->weights, Scalar::mul, DataType::float32, 1);
  add_factors(found->used, Scalar::bit_and, DataType::boolean, 1);

  const auto body = std::make_shared<Graph>();
  body->reserve_symbols(graph.symbol_count());
  Exprs inner;
  for (const Expr input : inputs) inner.push_back(body->add_input("", input.type()));
  const auto of_both = [&](Scalar op, std::size_t first) {
    return map(op, broadcast_to(inner[first], taps), broadcast_to(inner[first + 1], taps));
  };
  const Expr terms = gather(inner[0], of_both(Scalar::add, 1), 0) * unsqueeze(of_both(Scalar::mul, 3), -1);
  const Expr masked = select(unsqueeze(of_both(Scalar::bit_and, 5), -1), terms, scalar_like(terms, 0));
  body->add_output("", body->add(Op::Reduce, {masked}, node.attributes).result());
  return graph.add_typed(Op::Fused, inputs, Attributes().set_text("form", "reduce"), node.types, {body}).result();
}

}  // namespace

GraphPtr fuse_gather_sums(const Graph& graph) { return rewrite_values(graph, fuse); }

bool is_gather_sum(const Node& node) { return node.op == Op::Fused && node.attributes.text("form") == "reduce"; }

}  // namespace propfan::cpu
