// A sum of weighted Gathers from one table as one kernel, which stores none of them. Resize, GridSample and
// DeformConv are such sums.
#include "backends/cpu/gather_sum.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// select(used, gathered * weights, 0), in the old graph. `used` may be null.
struct Term {
  Expr gathered;
  Expr weights;
  Expr used;
};

/// Whether `x`, of a Gather's shape, changes only along the axes of its indices.
bool follows_indices(Expr x, Expr gathered) {
  const std::int64_t first = gathered->attributes.integer("axis");
  for (int axis = 0; axis < x.rank(); ++axis) {
    if ((axis < first || axis >= first + gathered->input(1).rank()) && unbroadcast(x).dim(axis) != 1) return false;
  }
  return true;
}

std::optional<Term> match_term(Expr x) {
  Expr used;
  if (x.is(Scalar::select) && uniform_value(x->input(2)) == 0) {
    used = x->input(0);
    x = x->input(1);
  }
  for (int side = 0; side < 2 && x.is(Scalar::mul); ++side) {
    const Expr gathered = x->input(side);
    if (!gathered.is(Op::Gather) || !follows_indices(x->input(1 - side), gathered)) continue;
    if (!used || follows_indices(used, gathered)) return Term{gathered, x->input(1 - side), used};
  }
  return std::nullopt;
}

/// For ((a + b) + c) + …, in that order. Empty unless all are terms of one table.
std::vector<Term> match_terms(Expr x) {
  std::vector<Term> terms;
  for (bool is_last = false; !is_last && std::ssize(terms) < most_gather_terms; x = x->input(0)) {
    is_last = !x.is(Scalar::add);
    const std::optional<Term> term = match_term(is_last ? x : x->input(1));
    if (!term) break;
    const Node& mine = *term->gathered.node;
    const Node& other = terms.empty() ? mine : *terms[0].gathered.node;
    if (mine.input(0) != other.input(0) || !(mine.attributes == other.attributes)) break;
    terms.insert(terms.begin(), *term);
    if (is_last) return terms;
  }
  return {};
}

Expr fuse(Rewriter& rewriter, const Node& node) {
  if (!node.result().is(Scalar::add) || node.type().element != DataType::float32) return {};
  const std::vector<Term> terms = match_terms(node.result());
  if (terms.empty()) return {};
  const auto body = std::make_shared<Graph>();
  body->reserve_symbols(rewriter.graph().symbol_count());
  Exprs inputs;
  const auto add_input = [&](Expr value) { return body->add_input("", inputs.emplace_back(value).type()); };
  const std::int64_t axis = terms[0].gathered->attributes.integer("axis");
  const Dims& points = terms[0].gathered->input(1).shape();
  Dims spread(node.result().rank(), 1);
  std::ranges::copy(points, spread.begin() + axis);
  const auto by_point = [&](Expr old) {
    const Expr small = rewriter[unbroadcast(old)];
    const Dims own(small.shape().begin() + axis, small.shape().begin() + axis + std::ssize(points));
    return reshape(add_input(broadcast_to(reshape(small, own), points)), spread);
  };

  const Expr table = add_input(rewriter[terms[0].gathered->input(0)]);
  Expr sum;
  for (const Term& term : terms) {
    Expr x = gather(table, add_input(cast(rewriter[term.gathered->input(1)], DataType::int64)), axis);
    x = x * by_point(term.weights);
    if (term.used) x = select(by_point(term.used), x, scalar_like(x, 0));
    sum = sum ? sum + x : x;
  }
  body->add_output("", sum);
  const Attributes attributes = Attributes().set_text("form", "interpolation").set_int("axis", axis);
  return rewriter.graph().add_typed(Op::Fused, inputs, attributes, node.types, {body}).result();
}

/// Each term has its indices, its weights, and perhaps booleans.
Index list_terms(const Node& node, const Arguments& arguments, std::array<GatherTerm, most_gather_terms>& terms) {
  Index count = 0;
  for (std::size_t at = 1; at < node.inputs.size(); at += 2) {
    GatherTerm& term = terms[count++];
    term = {static_cast<const Index*>(arguments.inputs[at]), floats(arguments, at + 1), nullptr};
    if (node.input(at + 2) && node.input(at + 2).element() == DataType::boolean) {
      term.used = static_cast<const std::uint8_t*>(arguments.inputs[++at + 1]);
    }
  }
  return count;
}

LaunchPtr plan_interpolation(const Resources& resources, const Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.input(0), symbols);
  const Index axis = node.attributes.integer("axis");
  const Index size = shape[axis];
  const Index points = element_count(shape_of(node.input(1), symbols));
  const Index columns = count_of(shape, axis + 1, shape.size());
  const Split split(resources, count_of(shape, 0, axis) * points,
                    static_cast<double>(node.inputs.size()) * (0.4 + 0.03 * static_cast<double>(columns)));
  return make_launch([=, &node, &simd = resources.simd](const Arguments& arguments) {
    std::array<GatherTerm, most_gather_terms> all;
    const std::span terms = std::span(all).first(list_terms(node, arguments, all));
    split.run([&](Index begin, Index end, int /*slot*/) {
      for (Index outer = begin / points; outer * points < end; ++outer) {
        const Index first = std::max<Index>(begin - outer * points, 0);
        if (simd.sum_gathers(terms, floats(arguments, 0) + outer * size * columns, size, columns, first,
                             std::min(points, end - outer * points),
                             result_floats(arguments) + (outer * points + first) * columns)) {
          continue;
        }
        for (const GatherTerm& term : terms) {
          for (const Index row : std::span(term.rows, points)) checked_index(node, row, size);
        }
      }
    });
  });
}

}  // namespace

GraphPtr fuse_interpolations(const Graph& graph) { return rewrite_values(graph, fuse); }

bool is_interpolation(const Node& node) {
  return node.op == Op::Fused && node.attributes.text("form") == "interpolation";
}

KernelPtr make_interpolation(const Resources& resources, const Node& node) {
  return make_kernel("gather sum", [&](SymbolValues symbols) { return plan_interpolation(resources, node, symbols); });
}

}  // namespace propfan::cpu
