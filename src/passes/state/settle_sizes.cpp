// Every assumption here holds at the sizes of one step, and becomes a guard. So a wrong guess costs only time.
#include "passes/state/settle_sizes.h"

#include <algorithm>
#include <map>

#include "core/dim_walk.h"
#include "ir/rewrite.h"
#include "passes/pass_list.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

class Settler {
 public:
  Settler(const StepRequest& request, Dims& guards)
      : request_(request), guards_(guards), sizes_(request.sizes.begin(), request.sizes.end()) {}

  Settled run(const Graph& first) {
    sizes_.resize(first.symbol_count());
    const std::vector<Carry> growing = find_growing(first);
    for (const Carry& carry : growing) {
      for (const int axis : {0, 2}) tie(input(first, carry).dim(axis), input(first, growing[0]).dim(axis));
    }
    Specialised specialised = specialise(*apply(first), sizes_);
    guards_.insert(guards_.end(), specialised.guards.begin(), specialised.guards.end());
    GraphPtr graph = std::move(specialised.graph);
    if (std::ranges::any_of(graph->nodes(), is_dynamic, &Node::op)) {
      fail(ErrorCode::unsupported, "a size is read from data");
    }
    if (growing.empty()) return {graph, {}};

    const Dim past = input(*graph, growing[0]).dim(2);
    Dim total = output(*graph, growing[0]).dim(2);
    past.collect_symbols(varying_);
    const bool is_truncated = total.kind() == Dim::Kind::max;
    if (is_truncated) {
      total = total.operands()[total.operands()[0] == past ? 1 : 0];
      total.collect_symbols(varying_);
    }
    graph = apply(*graph);
    tie_totals(*graph, is_truncated ? total : output(*graph, growing[0]).dim(2));
    graph = apply(*graph);
    // A step takes such an input as a vector, which cannot tell it a batch size of its own.
    for (const Port& port : graph->inputs()) {
      const auto varies = [&](const Dim& size) { return has_symbol(size, varying_); };
      if (std::ranges::any_of(port.value.shape(), varies)) tie(port.value.dim(0), input(*graph, growing[0]).dim(0));
    }
    return {after("settle_sizes", apply(*graph)), varying_};
  }

 private:
  static Expr input(const Graph& graph, const Carry& carry) { return graph.inputs()[carry.input].value; }
  static Expr output(const Graph& graph, const Carry& carry) { return graph.outputs()[carry.output].value; }

  [[nodiscard]] std::vector<Carry> find_growing(const Graph& graph) const {
    std::vector<Carry> growing;
    for (const Carry& carry : request_.carries) {
      if (output(graph, carry).rank() != 4) continue;
      const Dim& past = input(graph, carry).dim(2);
      const Dim& present = output(graph, carry).dim(2);
      const bool is_at_least_past =
          present.kind() == Dim::Kind::max && std::ranges::count(present.operands(), past) != 0;
      const bool is_longer = !present.is_constant() && present.evaluate(sizes_) > past.evaluate(sizes_);
      if (is_at_least_past || is_longer) growing.push_back(carry);
    }
    return growing;
  }

  void tie(const Dim& symbol, const Dim& size) {
    if (!symbol.is_symbol() || has_symbol(size, std::array{symbol.symbol_number()})) return;
    if (symbol.evaluate(sizes_) != size.evaluate(sizes_)) return;
    if (ties_.try_emplace(symbol.symbol_number(), size).second) guards_.push_back(equal(symbol, size));
  }

  /// An attention mask has a symbol of its own, and often nothing in the model says that it spans all keys.
  void tie_totals(const Graph& graph, const Dim& total) {
    std::vector<int> others;  // such as an encoder's length, which may be the same by chance
    total.collect_symbols(others);
    for (const Port& port : graph.inputs()) {
      if (port.value.rank() > 0) port.value.dim(0).collect_symbols(others);
      if (may_be_cache(port)) port.value.dim(2).collect_symbols(others);
    }
    for (const Port& port : graph.inputs()) {
      for (const Dim& size : port.value.shape()) {
        if (!size.is_symbol() || has_symbol(size, others)) continue;
        tie(size, total);
        if (!ties_.contains(size.symbol_number())) guards_.push_back(1 - equal(size, total));
      }
    }
  }

  /// The operand that a minimum, a maximum or a broadcast is now, and if possible in the next step too.
  [[nodiscard]] Dim choose(const Dim& atom) const {
    Shape next = sizes_;
    // A broadcast has no turning point, and one of its sizes may be a total length that is not tied yet.
    for (const int symbol : varying_) next[symbol] += atom.kind() == Dim::Kind::broadcast ? 0 : 1;
    const auto rank = [&](const Dim& operand) {
      return std::tuple(operand.evaluate(sizes_) == atom.evaluate(sizes_),
                        operand.evaluate(next) == atom.evaluate(next), !has_symbol(operand, varying_),
                        !operand.is_constant());
    };
    return *std::ranges::max_element(atom.operands(), {}, rank);
  }

  Dim decide(const Dim& atom) {
    if (atom.is_symbol()) return ties_.contains(atom.symbol_number()) ? ties_.at(atom.symbol_number()) : atom;
    const Dim::Kind kind = atom.kind();
    if (kind == Dim::Kind::floor_div || kind == Dim::Kind::select || !has_symbol(atom, varying_)) return atom;
    Dim chosen = kind == Dim::Kind::equal || kind == Dim::Kind::less ? Dim(atom.evaluate(sizes_)) : choose(atom);
    guards_.push_back(equal(atom, chosen));
    return chosen;
  }

  GraphPtr apply(const Graph& graph) {
    DimRewriter rewriter([&](const Dim& atom) { return decide(atom); });
    return rewrite(graph, {.dim = std::ref(rewriter)});
  }

  const StepRequest& request_;
  Dims& guards_;
  Shape sizes_;
  std::map<int, Dim> ties_;
  std::vector<int> varying_;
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

Settled settle_sizes(const Graph& graph, const StepRequest& request, Dims& guards) {
  return Settler(request, guards).run(graph);
}

}  // namespace propfan::passes
