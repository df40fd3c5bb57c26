// Compares how the two operands of a subtraction were made. Each search has a bound, so that a graph costs linear time.
#include "passes/precision/differences.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "passes/match.h"
#include "passes/precision/magnitudes.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr std::size_t most_nodes = 1024;

bool is_sum(Expr x) { return x.is(Scalar::add) || x.is(Scalar::sub); }

/// With the partial sums, and `sum` itself.
std::unordered_set<const Node*> terms_of(Expr sum) {
  std::unordered_set<const Node*> terms;
  for (Exprs open = {sum}; !open.empty() && terms.size() < most_nodes;) {
    const Expr x = open.back();
    open.pop_back();
    if (is_weight(x) || !terms.insert(x.node).second) continue;
    if (is_sum(x) || x.is(Op::Reshape)) open.insert(open.end(), x->inputs.begin(), x->inputs.end());
  }
  return terms;
}

Expr without_shift(Expr x) {
  if (is_sum(x) && is_weight(x->input(1))) return x->input(0);
  return x.is(Scalar::add) && is_weight(x->input(0)) ? x->input(1) : x;
}

}  // namespace

bool share_a_term(Expr a, Expr b) {
  const std::unordered_set<const Node*> of_b = terms_of(b);
  return std::ranges::any_of(terms_of(a), [&](const Node* term) { return of_b.contains(term); });
}

bool are_neighbours(Expr a, Expr b) {
  if (!a.is(Op::Slice) || !b.is(Op::Slice) || a->input(0) != b->input(0)) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    const Dim shift = a->attributes.dims("starts")[axis] - b->attributes.dims("starts")[axis];
    if (shift == 0) continue;
    // Parts that do not overlap are other channels, or the phases of a wavelet.
    if (!shift.is_constant() || std::abs(shift.constant()) > 2 || a.dim(axis).upper() <= 2) return false;
    if (a->attributes.ints("steps")[axis] != 1) return false;
  }
  return true;
}

std::vector<const Node*> find_finite_difference(Expr a, Expr b) {
  std::vector<const Node*> between;
  std::set<std::pair<int, int>> seen;
  for (std::vector<std::pair<Expr, Expr>> open = {{a, b}}; !open.empty();) {
    const auto [left, right] = open.back();
    open.pop_back();
    if (left == right) continue;
    if (!left || !right || between.size() > most_nodes) return {};
    if (!seen.emplace(left->id, right->id).second) continue;
    between.insert(between.end(), {left.node, right.node});
    if (without_shift(left) == without_shift(right) || without_shift(left) == right || left == without_shift(right))
      continue;
    const bool are_twins = left->op == right->op && !left->inputs.empty() && !is_dynamic(left->op) &&
                           left->inputs.size() == right->inputs.size() && left->attributes == right->attributes;
    if (!are_twins) return {};
    for (std::size_t i = 0; i < left->inputs.size(); ++i) open.emplace_back(left->inputs[i], right->inputs[i]);
  }
  return between;
}

}  // namespace propfan::passes
