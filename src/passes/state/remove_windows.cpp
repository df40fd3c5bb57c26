// A window is what a Slice leaves of a very long cache. Guards check that it takes the last rows at a step's sizes too.
#include "passes/state/remove_windows.h"

#include <algorithm>

#include "ir/rewrite.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr std::int64_t very_long = std::int64_t{1} << 30U;

/// The Slice that an output [B, G, rows, D] is, if that only drops rows.
Expr find_cut(Expr x) {
  // A second cast would be a rounding, which the whole rows must not lose.
  if (is_float_cast(x)) x = x->input(0);
  if (!x.is(Op::Slice) || x.rank() != 4 || x->attributes.ints("steps") != Ints(4, 1)) return {};
  const auto is_whole = [&](int axis) { return x.dim(axis) == x->input(0).dim(axis); };
  return std::ranges::all_of(std::array{0, 1, 3}, is_whole) ? x : Expr{};
}

}  // namespace

Uncut remove_windows(const Graph& graph, const StepRequest& request, Dims& guards) {
  Uncut result;
  std::map<const Port*, Expr> wholes;
  for (const Carry& carry : request.carries) {
    const Port& port = graph.outputs()[carry.output];
    const Dim& past = graph.inputs()[carry.input].value.dim(2);
    const Expr cut = find_cut(port.value);
    if (!cut || !past.is_symbol() || std::ranges::count(request.carries, carry.output, &Carry::output) != 1) continue;
    Shape sizes(request.sizes.begin(), request.sizes.end());
    sizes.resize(graph.symbol_count());
    sizes[past.symbol_number()] = very_long;
    const std::int64_t window = cut.dim(2).evaluate(sizes);
    if (window == 0 || window >= very_long / 2) continue;
    const Dim& rows = cut->input(0).dim(2);
    guards.push_back(equal(cut->attributes.dims("starts")[2] + cut.dim(2), rows));
    guards.push_back(equal(cut.dim(2), min(rows, window)));
    result.windows[carry.input] = window;
    wholes[&port] = cut->input(0);
  }
  const Rewriter* copier = nullptr;
  const Rule rule = [&](Rewriter& rewriter, const Node& /*node*/) {
    copier = &rewriter;
    return Exprs{};
  };
  const auto output = [&](const Port& port, Expr value) {
    return wholes.contains(&port) ? cast((*copier)[wholes.at(&port)], value.element()) : value;
  };
  result.graph = rewrite(graph, {.rule = rule, .output = output});
  return result;
}

}  // namespace propfan::passes
