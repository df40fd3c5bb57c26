// Simplifies a graph's sizes under assumptions, and returns those as guards.
//
// A guard that fails costs a second compile, so an assumption has to be more than true at the typical sizes. Two axes
// are taken to be equal only if they share a name or meet in a broadcast or a requirement. A choice such as min(s, 512)
// is decided only if it falls the same way at every probe: other sizes, large and small, that the model accepts.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/dim_walk.h"
#include "ir/float_sizes.h"
#include "ir/rewrite.h"
#include "passes/pass_list.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Each probe is a pass over all sizes, so more free symbols than this are varied in as many groups.
constexpr std::size_t most_probed_groups = 32;

class Specialiser {
 public:
  Specialiser(const Graph& graph, SymbolValues typical) : graph_(graph), typical_(typical.begin(), typical.end()) {
    typical_.resize(graph.symbol_count());
    for (int symbol = 0; symbol < graph.symbol_count(); ++symbol) {
      const Node* definer = graph.definer(symbol);
      from_input_.push_back(symbol < std::ssize(typical) && definer && definer->op == Op::Input);
    }
    for (const Requirement& requirement : graph.requirements()) {
      if (is_guardable(requirement.condition)) conditions_.push_back(requirement.condition);
    }
  }

  Specialised run() {
    // The default sizes to tune for can be more than a model takes.
    while (!is_valid(typical_) && std::ranges::any_of(typical_, [](std::int64_t size) { return size > 1; })) {
      for (std::int64_t& size : typical_) size -= size / 2;
    }
    if (!is_valid(typical_)) return {rewrite(graph_, {}), {}};
    unify_by_name();
    do {
      changed_ = false;
      simplify_ = DimRewriter([&](const Dim& atom) { return verdicts_[atom] = decide(atom); });
      verdicts_.clear();
      decisions_.clear();
      decided_.clear();
      make_probes();
      survey();
    } while (changed_);
    DimRewriter apply_verdicts(
        [&](const Dim& atom) { return verdicts_.contains(atom) ? verdicts_.at(atom) : representative(atom); });
    Specialised result{rewrite(graph_, {.dim = std::ref(apply_verdicts)}), equalities_};
    result.guards.insert(result.guards.end(), decisions_.begin(), decisions_.end());
    return result;
  }

 private:
  bool is_guardable(const Dim& dim) { return is_late_(dim) == 0; }

  [[nodiscard]] bool is_valid(const Shape& values) const {
    return std::ranges::all_of(conditions_, [&](const Dim& condition) { return condition.evaluate(values) != 0; });
  }

  [[nodiscard]] Dim representative(Dim dim) const {
    while (dim.is_symbol() && replacements_.contains(dim.symbol_number())) dim = replacements_.at(dim.symbol_number());
    return dim;
  }

  /// Takes two sizes to be equal from now on, if they are symbols or constants and typically are.
  void unify(Dim a, Dim b) {
    a = representative(a);
    b = representative(b);
    if (a.is_constant() || (b.is_symbol() && a.is_symbol() && a.symbol_number() < b.symbol_number())) std::swap(a, b);
    if (a == b || !a.is_symbol() || !(b.is_symbol() || b.is_constant())) return;
    if (!is_guardable(a) || !is_guardable(b) || a.evaluate(typical_) != b.evaluate(typical_)) return;
    replacements_[a.symbol_number()] = b;
    equalities_.push_back(equal(a, b));
    changed_ = true;
  }

  void unify_by_name() {
    std::map<std::string, Dim> first;
    for (const Port& input : graph_.inputs()) {
      if (!input.value.type().is_tensor()) continue;
      for (std::size_t axis = 0; axis < std::min(input.dim_names.size(), input.value.shape().size()); ++axis) {
        const std::string& name = input.dim_names[axis];
        const Dim& size = input.value.shape()[axis];
        // These are what exporters write for an axis with no name.
        if (!size.is_symbol() || name.empty() || name == "?" || name == "None" || name == "-1") continue;
        unify(first.try_emplace(name, size).first->second, size);
      }
    }
  }

  /// Varies each free symbol alone, then all together.
  void make_probes() {
    probes_.clear();
    std::vector<int> free;
    for (int symbol = 0; symbol < graph_.symbol_count(); ++symbol) {
      if (from_input_[symbol] && !replacements_.contains(symbol)) free.push_back(symbol);
    }
    const auto probe = [&](std::span<const int> varied, std::int64_t times, std::int64_t plus) {
      Shape values = typical_;
      for (const int symbol : varied) values[symbol] = values[symbol] * times + plus;
      for (const auto& [symbol, replacement] : replacements_)
        values[symbol] = representative(replacement).evaluate(values);
      if (is_valid(values)) probes_.emplace_back(std::move(values));
    };
    std::vector<std::vector<int>> groups(std::min(free.size(), most_probed_groups));
    for (std::size_t i = 0; i < free.size(); ++i) groups[i % groups.size()].push_back(free[i]);
    for (const auto& [times, plus] : {std::pair{0, 1}, {0, 2}, {1, 1}, {2, 0}, {3, 2}, {8, 0}, {64, 0}, {4096, 0}}) {
      for (const std::vector<int>& group : groups) probe(group, times, plus);
      if (free.size() > 1 && times <= 64) probe(free, times, plus);
    }
  }

  void survey() {
    for (const Requirement& requirement : graph_.requirements()) {
      const Dim& condition = requirement.condition;
      if (condition.kind() == Dim::Kind::equal)
        unify(simplify(condition.operands()[0]), simplify(condition.operands()[1]));
    }
    for (const Node* node : graph_.nodes()) {
      for (const auto& [name, attribute] : node->attributes.items()) {
        if (const auto* dims = std::get_if<Dims>(&attribute)) {
          for (const Dim& dim : *dims) simplify(dim);
        }
      }
      if (node->op != Op::Broadcast) continue;
      for (int axis = 0; axis < node->result().rank(); ++axis) {
        const Dim& from = node->input(0).dim(axis);
        if (!from.is_constant() && node->result().dim(axis).is_constant())
          unify(simplify(from), node->result().dim(axis));
      }
    }
  }

  Dim simplify(const Dim& dim) { return simplify_(dim); }

  /// Adds the guard if the condition is true at the typical sizes and, unless `likely`, at every probe.
  bool assume(const Dim& condition, bool likely = false) {
    const auto holds = [&](DimEvaluator& probe) { return probe(condition) != 0; };
    if (!is_guardable(condition) || condition.evaluate(typical_) == 0) return false;
    if (!likely && !std::ranges::all_of(probes_, holds)) return false;
    if (!condition.is_constant() && decided_.insert(condition).second) decisions_.push_back(condition);
    return true;
  }

  Dim decide(const Dim& atom) {
    if (atom.is_symbol()) return representative(atom);
    const Dims& operands = atom.operands();
    switch (atom.kind()) {
      case Dim::Kind::min:
      case Dim::Kind::max: {
        const bool is_min = atom.kind() == Dim::Kind::min;
        if (assume(less_equal(operands[0], operands[1]))) return operands[is_min ? 0 : 1];
        return assume(less_equal(operands[1], operands[0])) ? operands[is_min ? 1 : 0] : atom;
      }
      case Dim::Kind::less:
        // Probes go far beyond the sizes that are likely.
        return assume(atom, operands[1] == exact_in_float32) ? 1 : assume(1 - atom) ? 0 : atom;
      case Dim::Kind::equal: {
        // Probes cannot show that a size is never one particular number, but sizes are rarely 0.
        const auto is_unusual = [](const Dim& side) { return side.upper() <= 0; };
        return std::ranges::any_of(operands, is_unusual) && assume(1 - atom) ? 0 : atom;
      }
      case Dim::Kind::broadcast:
        return decide_broadcast(atom);
      default:
        return atom;
    }
  }

  Dim decide_broadcast(const Dim& atom) {
    if (!is_guardable(atom)) return atom;
    const Dims& sizes = atom.operands();
    const auto symbol = std::ranges::find_if(sizes, &Dim::is_symbol);
    const Dim& chosen = symbol != sizes.end() ? *symbol : sizes[0];
    Dim result = chosen;
    for (const Dim& size : sizes) {
      unify(chosen, size);
      const bool same = size.is_symbol() && representative(size) == representative(chosen);
      if (!same && !assume(equal(chosen, size), chosen.evaluate(typical_) > 1)) result = broadcast(result, size);
    }
    return result;
  }

  const Graph& graph_;
  Shape typical_;
  std::vector<bool> from_input_;
  std::map<int, Dim> replacements_;
  LargestOverSymbols is_late_{[this](int symbol) { return from_input_[symbol] ? 0 : 1; }};
  std::vector<DimEvaluator> probes_;
  DimRewriter simplify_{nullptr};                   // anew in each round
  std::unordered_map<Dim, Dim, DimHash> verdicts_;  // by atom; those that only requirements have are left undecided
  Dims conditions_;
  Dims equalities_;
  Dims decisions_;
  std::unordered_set<Dim, DimHash> decided_;
  bool changed_ = false;
};

}  // namespace

Specialised specialise(const Graph& graph, SymbolValues typical) {
  Specialised result = Specialiser(graph, typical).run();
  result.graph = after("specialise", std::move(result.graph));
  return result;
}

}  // namespace propfan::passes
