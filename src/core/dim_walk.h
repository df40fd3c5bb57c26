// Passes over the graph of Dims that meet each node once, however many sizes share it and however deep it lies.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/dim_terms.h"

namespace propfan {

/// An atom's operands, or all factors of a polynomial.
template <class Function>
void for_each_operand(const Dim::Terms& terms, const Function& function) {
  for (const Dim& operand : terms.operands) function(operand);
  for (const Term& term : terms.sum) {
    for (const Dim& factor : term.factors) function(factor);
  }
}

/// Visits the nodes that are not done, from left to right and each after its operands. A visit must make it done.
template <class IsDone, class Visit>
void walk(const Dim& root, const IsDone& is_done, const Visit& visit) {
  std::vector<std::pair<const Dim*, bool>> stack = {{&root, false}};
  while (!stack.empty()) {
    const auto [dim, is_open] = stack.back();
    if (is_open || dim->is_constant() || is_done(*dim)) {
      stack.pop_back();
      if (is_open) visit(*dim);
      continue;
    }
    stack.back().second = true;
    const std::ptrdiff_t below = std::ssize(stack);
    for_each_operand(DimAccess::inside(*dim), [&](const Dim& operand) { stack.emplace_back(&operand, false); });
    std::reverse(stack.begin() + below, stack.end());
  }
}

/// The value of a node that is no symbol. `value` is asked only for the operands that matter.
template <class Value>
std::int64_t compute(const Dim::Terms& terms, bool& wrapped, const Value& value) {
  const auto operand = [&](std::size_t index) -> std::int64_t { return value(terms.operands[index]); };
  switch (terms.kind) {
    case Dim::Kind::floor_div:
      return floor_quotient(operand(0), operand(1));
    case Dim::Kind::min:
      return std::min(operand(0), operand(1));
    case Dim::Kind::max:
      return std::max(operand(0), operand(1));
    case Dim::Kind::broadcast:
      for (const Dim& size : terms.operands) {
        if (const std::int64_t number = value(size); number != 1) return number;
      }
      return 1;
    case Dim::Kind::equal:
      return static_cast<std::int64_t>(operand(0) == operand(1));
    case Dim::Kind::less:
      return static_cast<std::int64_t>(operand(0) < operand(1));
    case Dim::Kind::select:
      return operand(operand(0) != 0 ? 1 : 2);
    default: {
      std::int64_t total = 0;
      for (const Term& term : terms.sum) {
        std::int64_t part = term.coefficient;
        for (const Dim& factor : term.factors) {
          if (__builtin_mul_overflow(part, value(factor), &part)) wrapped = true;
        }
        if (__builtin_add_overflow(total, part, &total)) wrapped = true;
      }
      return total;
    }
  }
}

/// Evaluates many Dims for one set of values. `Dim::evaluate` has one for each thread; this is for work that goes back
/// and forth between several sets.
class DimEvaluator {
 public:
  explicit DimEvaluator(std::vector<std::int64_t> values = {}) : values_(std::move(values)) {}

  [[nodiscard]] const std::vector<std::int64_t>& values() const { return values_; }
  [[nodiscard]] std::size_t remembered() const { return results_.size(); }
  std::int64_t operator()(const Dim& dim, bool& wrapped);
  std::int64_t operator()(const Dim& dim) {
    bool wrapped = false;
    return (*this)(dim, wrapped);
  }

 private:
  struct Result {
    std::int64_t value = 0;
    bool wrapped = false;
  };
  std::vector<std::int64_t> values_;
  std::unordered_map<std::uint64_t, Result> results_;  // of long formulas, by serial
};

/// `Dim::transform` for many Dims. `replace` is asked once for each atom.
class DimRewriter {
 public:
  explicit DimRewriter(std::function<Dim(const Dim& atom)> replace) : replace_(std::move(replace)) {}
  Dim operator()(const Dim& dim);

 private:
  [[nodiscard]] Dim rebuild(const Dim& dim) const;
  [[nodiscard]] Dim result(const Dim& dim) const { return dim.is_constant() ? dim : results_.at(dim); }

  std::function<Dim(const Dim&)> replace_;
  std::unordered_map<Dim, Dim, DimHash> results_;
};

/// Reports each symbol of many Dims once. The Dims must outlive it.
class SymbolFinder {
 public:
  explicit SymbolFinder(std::function<void(int symbol)> found) : found_(std::move(found)) {}
  void search(const Dim& dim);

 private:
  std::function<void(int)> found_;
  std::vector<bool> is_found_;
  std::unordered_set<const Dim::Terms*> searched_;
};

/// For many Dims, the largest number that `of_symbol` gives for any of their symbols, or 0.
class LargestOverSymbols {
 public:
  explicit LargestOverSymbols(std::function<std::int64_t(int symbol)> of_symbol) : of_symbol_(std::move(of_symbol)) {}
  std::int64_t operator()(const Dim& dim);

 private:
  std::function<std::int64_t(int)> of_symbol_;
  std::unordered_map<Dim, std::int64_t, DimHash> results_;
};

}  // namespace propfan
