// Every assumption here holds at the sizes of one step, and becomes a guard. So a wrong guess costs only time.
#include "passes/state/settle_sizes.h"

#include <algorithm>
#include <limits>
#include <map>

#include "core/dim_walk.h"
#include "ir/rewrite.h"
#include "passes/match.h"
#include "passes/pass_list.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The Gather that an output comes from, where each sequence's rows may have moved up in a cache of a fixed size.
Expr find_shift(Expr x) {
  while (x.is(Op::Reshape) || x.is(Op::Transpose) || is_float_cast(x)) x = x->input(0);
  if (!x.is(Op::Gather)) return {};
  Expr table = x->input(0);
  while (table.is(Op::Reshape) || is_float_cast(table)) table = table->input(0);
  return table.is(Op::Pad) ? x : Expr{};
}

class Settler {
 public:
  Settler(const StepRequest& request, const Windows& windows, Dims& guards)
      : request_(request), windows_(windows), guards_(guards), sizes_(request.sizes.begin(), request.sizes.end()) {}

  Settled run(const Graph& first) {
    sizes_.resize(first.symbol_count());
    const std::vector<Growing> growing = find_growing(first);
    const auto kind = [&](const Growing& each) {
      return std::pair(each.limit, input(first, each.carry).dim(2).evaluate(sizes_));
    };
    for (const Growing& each : growing) {
      tie(input(first, each.carry).dim(0), input(first, growing[0].carry).dim(0));
      tie(input(first, each.carry).dim(2), input(first, std::ranges::find(growing, kind(each), kind)->carry).dim(2));
    }
    Specialised specialised = specialise(*apply(first), sizes_);
    guards_.insert(guards_.end(), specialised.guards.begin(), specialised.guards.end());
    GraphPtr graph = std::move(specialised.graph);
    if (std::ranges::any_of(graph->nodes(), is_dynamic, &Node::op)) {
      fail(ErrorCode::unsupported, "a size is read from data");
    }
    if (growing.empty()) return {graph, {}};

    for (const auto& [carry, limit] : growing) {
      const Dim& past = input(*graph, carry).dim(2);
      past.collect_symbols(varying_);
      if (past.is_symbol()) limits_[past.symbol_number()] = limit;
    }
    const auto& [longest, limit] = *std::ranges::max_element(growing, {}, &Growing::limit);
    const Dim past = input(*graph, longest).dim(2);
    Dim total = output(*graph, longest).dim(2);
    const bool is_truncated = total.kind() == Dim::Kind::max;
    if (is_truncated) {
      total = total.operands()[total.operands()[0] == past ? 1 : 0];
      total.collect_symbols(varying_);
    }
    // What picks a window's part of the mask can only be decided if the mask is known to grow.
    if (!windows_.empty()) tie_totals(*graph, total, limit);
    graph = apply(*graph);
    tie_totals(*graph, is_truncated ? total : output(*graph, longest).dim(2), limit);
    graph = apply(*graph);
    // A step takes such an input as a vector, which cannot tell it a batch size of its own.
    for (const Port& port : graph->inputs()) {
      const auto varies = [&](const Dim& size) { return has_symbol(size, varying_); };
      if (std::ranges::any_of(port.value.shape(), varies)) tie(port.value.dim(0), input(*graph, longest).dim(0));
    }
    return {after("settle_sizes", apply(*graph)), varying_};
  }

 private:
  static constexpr std::int64_t many_tokens = 1 << 20;
  static constexpr std::int64_t shifted = 0;
  static constexpr std::int64_t unlimited = std::numeric_limits<std::int64_t>::max();

  struct Growing {
    Carry carry;
    std::int64_t limit = unlimited;  // the rows at which it stops: its window, or `shifted` if it keeps its size
  };

  static Expr input(const Graph& graph, const Carry& carry) { return graph.inputs()[carry.input].value; }
  static Expr output(const Graph& graph, const Carry& carry) { return graph.outputs()[carry.output].value; }

  [[nodiscard]] std::vector<Growing> find_growing(const Graph& graph) const {
    std::vector<Growing> growing;
    for (const Carry& carry : request_.carries) {
      if (output(graph, carry).rank() != 4) continue;
      const Dim& past = input(graph, carry).dim(2);
      const Dim& present = output(graph, carry).dim(2);
      const bool is_at_least_past =
          present.kind() == Dim::Kind::max && std::ranges::count(present.operands(), past) != 0;
      const bool is_longer = !present.is_constant() && present.evaluate(sizes_) > past.evaluate(sizes_);
      if (windows_.contains(carry.input)) {
        growing.push_back({carry, windows_.at(carry.input)});
      } else if (is_at_least_past || is_longer) {
        growing.push_back({carry, unlimited});
      } else if (past.is_symbol() && find_shift(output(graph, carry))) {
        growing.push_back({carry, shifted});
      }
    }
    return growing;
  }

  void tie(const Dim& symbol, const Dim& size) {
    if (!symbol.is_symbol() || has_symbol(size, std::array{symbol.symbol_number()})) return;
    if (symbol.evaluate(sizes_) != size.evaluate(sizes_)) return;
    if (ties_.try_emplace(symbol.symbol_number(), size).second) guards_.push_back(equal(symbol, size));
  }

  /// An attention mask has a symbol of its own, and often nothing in the model says that it spans all keys. Where no
  /// cache keeps all rows, it may go on to grow by itself.
  void tie_totals(const Graph& graph, const Dim& total, std::int64_t limit) {
    std::vector<int> others;  // such as an encoder's length, which may be the same by chance
    total.collect_symbols(others);
    for (const Port& port : graph.inputs()) {
      if (port.value.rank() > 0) port.value.dim(0).collect_symbols(others);
      if (may_be_cache(port)) port.value.dim(2).collect_symbols(others);
    }
    Dim own = total;  // an axis that is longer grows by itself
    for (const Carry& carry : request_.carries) {
      const Expr shift = limit == shifted ? find_shift(output(graph, carry)) : Expr{};
      if (!shift) continue;
      // It picks among the old rows, the new ones and one of zeros.
      const Expr past = input(graph, carry);
      own = floor_div(shift->input(0).dim(0), past.dim(0)) - past.dim(2) - 1;
      own.collect_symbols(others);
    }
    const auto settle = [&](const Dim& size) {
      if (!size.is_symbol() || has_symbol(size, others)) return;
      if (limit != shifted) tie(size, total);
      if (ties_.contains(size.symbol_number())) return;
      if (limit != shifted) guards_.push_back(1 - equal(size, total));
      if (limit == unlimited) return;
      if (size.evaluate(sizes_) > own.evaluate(sizes_)) {
        size.collect_symbols(varying_);
      } else {
        guards_.push_back(less_equal(size, own));
      }
    };
    for (const Port& port : graph.inputs()) std::ranges::for_each(port.value.shape(), settle);
    for (const Control& control : limit == shifted ? request_.controls : std::span<const Control>()) {
      settle(Dim::symbol(control.symbol));
    }
  }

  /// After that many more tokens.
  [[nodiscard]] Shape later_sizes(std::int64_t tokens) const {
    Shape later = sizes_;
    for (const int symbol : varying_) {
      const std::int64_t limit = limits_.contains(symbol) ? limits_.at(symbol) : unlimited;
      later[symbol] = std::max(later[symbol], std::min(later[symbol] + tokens, limit));
    }
    return later;
  }

  /// The operand that a minimum, a maximum or a broadcast is now, and if possible in the next step too, and when all
  /// windows are full.
  [[nodiscard]] Dim choose(const Dim& atom) const {
    // A broadcast has no turning point, and one of its sizes may be a total length that is not tied yet.
    const bool turns = atom.kind() != Dim::Kind::broadcast;
    const Shape next = later_sizes(turns ? 1 : 0);
    const Shape last = later_sizes(turns && !windows_.empty() ? many_tokens : 0);
    const auto rank = [&](const Dim& operand) {
      const auto holds = [&](const Shape& sizes) { return operand.evaluate(sizes) == atom.evaluate(sizes); };
      return std::tuple(holds(sizes_), holds(next), holds(last), !has_symbol(operand, varying_),
                        !operand.is_constant());
    };
    return *std::ranges::max_element(atom.operands(), {}, rank);
  }

  [[nodiscard]] Dim follow_tie(const Dim& atom) const {
    return atom.is_symbol() && ties_.contains(atom.symbol_number()) ? ties_.at(atom.symbol_number()) : atom;
  }

  Dim decide(const Dim& atom) {
    if (atom.is_symbol()) return follow_tie(atom);
    const Dim::Kind kind = atom.kind();
    if (kind == Dim::Kind::floor_div || kind == Dim::Kind::select || !has_symbol(atom, varying_)) return atom;
    Dim chosen = kind == Dim::Kind::equal || kind == Dim::Kind::less ? Dim(atom.evaluate(sizes_)) : choose(atom);
    guards_.push_back(equal(atom, chosen));
    return chosen;
  }

  GraphPtr apply(const Graph& graph) {
    DimRewriter for_nodes([&](const Dim& atom) { return decide(atom); });
    DimRewriter for_requirements([&](const Dim& atom) { return follow_tie(atom); });
    // Requirements come before the first node. They end as guards, so to decide them would only narrow the program.
    DimRewriter* rewriter = &for_requirements;
    const Rule rule = [&](Rewriter& /*rewriter*/, const Node& /*node*/) {
      rewriter = &for_nodes;
      return Exprs{};
    };
    return rewrite(graph, {.rule = rule, .dim = [&](const Dim& dim) { return (*rewriter)(dim); }});
  }

  const StepRequest& request_;
  const Windows& windows_;
  Dims& guards_;
  Shape sizes_;
  std::map<int, Dim> ties_;
  std::vector<int> varying_;
  std::map<int, std::int64_t> limits_;  // of those that are the lengths of caches
};

}  // namespace

bool has_symbol(const Dim& dim, std::span<const int> symbols) {
  std::vector<int> own;
  dim.collect_symbols(own);
  return std::ranges::find_first_of(own, symbols) != own.end();
}

Dim substitute(const Dim& dim, const Dim& from, const Dim& to) {
  return dim.transform([&](const Dim& atom) { return atom == from ? to : atom; });
}

Settled settle_sizes(const Uncut& uncut, const StepRequest& request, Dims& guards) {
  return Settler(request, uncut.windows, guards).run(*uncut.graph);
}

}  // namespace propfan::passes
