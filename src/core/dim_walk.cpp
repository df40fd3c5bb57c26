// Evaluating Dims, replacing their atoms and listing their symbols.
#include "core/dim_walk.h"

#include "core/error.h"

namespace propfan {
namespace {

using std::int64_t;

/// A thread's results may be for Dims that are gone, so it starts afresh when it has this many.
constexpr std::size_t most_remembered = 1 << 18;

int64_t evaluate_short(const Dim& dim, SymbolValues values, bool& wrapped) {
  if (dim.is_constant()) return dim.evaluate(values);
  const Dim::Terms& terms = DimAccess::inside(dim);
  if (terms.symbol < 0) {
    return compute(terms, wrapped, [&](const Dim& operand) { return evaluate_short(operand, values, wrapped); });
  }
  PROPFAN_ASSERT(terms.symbol < std::ssize(values));
  return values[static_cast<std::size_t>(terms.symbol)];
}

}  // namespace

int64_t DimEvaluator::operator()(const Dim& dim, bool& wrapped) {
  const auto serial = [](const Dim& part) { return DimAccess::inside(part).serial; };
  const auto is_done = [&](const Dim& part) { return DimAccess::is_short(part) || results_.contains(serial(part)); };
  const auto known = [&](const Dim& part, bool& has_wrapped) {
    if (DimAccess::is_short(part)) return evaluate_short(part, values_, has_wrapped);
    const Result& result = results_.at(serial(part));
    has_wrapped = has_wrapped || result.wrapped;
    return result.value;
  };
  if (is_done(dim)) return known(dim, wrapped);
  walk(dim, is_done, [&](const Dim& part) {
    Result result;
    result.value = compute(DimAccess::inside(part), result.wrapped,
                           [&](const Dim& operand) { return known(operand, result.wrapped); });
    results_.emplace(serial(part), result);
  });
  return known(dim, wrapped);
}

int64_t DimAccess::evaluate(const Dim& dim, SymbolValues values, bool& wrapped) {
  if (is_short(dim)) return evaluate_short(dim, values, wrapped);
  static thread_local DimEvaluator evaluator;
  const std::size_t needed = static_cast<std::size_t>(inside(dim).last_symbol) + 1;
  PROPFAN_ASSERT(needed <= values.size());
  const SymbolValues earlier = evaluator.values();
  if (earlier.size() < needed || !std::equal(values.data(), values.data() + needed, earlier.data()) ||
      evaluator.remembered() > most_remembered) {
    evaluator = DimEvaluator({values.begin(), values.end()});
  }
  return evaluator(dim, wrapped);
}

int64_t Dim::evaluate_terms(SymbolValues values) const {
  bool wrapped = false;
  return DimAccess::evaluate(*this, values, wrapped);
}

Dim DimRewriter::rebuild(const Dim& dim) const {
  const Dim::Terms& terms = DimAccess::inside(dim);
  bool is_same = true;
  for_each_operand(terms, [&](const Dim& operand) { is_same = is_same && result(operand) == operand; });
  if (dim.kind() == Dim::Kind::polynomial) {
    if (is_same) return dim;
    std::vector<Term> sum;
    for (const Term& term : terms.sum) {
      Dim part = term.coefficient;
      for (const Dim& factor : term.factors) part = part * result(factor);
      std::ranges::move(DimAccess::terms_of(part), std::back_inserter(sum));
    }
    return DimAccess::from_terms(std::move(sum));
  }
  if (is_same) return replace_(dim);
  Dims operands;
  for (const Dim& operand : terms.operands) operands.push_back(result(operand));
  Dim rebuilt = DimAccess::apply(dim.kind(), operands);
  // Simplification may leave an operand, which is done, or a sum around a new atom of this kind.
  if (std::ranges::find(operands, rebuilt) != operands.end()) return rebuilt;
  return rebuilt.kind() == dim.kind() ? replace_(rebuilt) : rebuilt;
}

Dim DimRewriter::operator()(const Dim& dim) {
  if (dim.is_constant()) return dim;
  walk(
      dim, [&](const Dim& part) { return results_.contains(part); },
      [&](const Dim& part) { results_.emplace(part, rebuild(part)); });
  return result(dim);
}

Dim Dim::transform(const std::function<Dim(const Dim&)>& replace) const {
  if (is_constant()) return *this;
  return is_symbol() ? replace(*this) : DimRewriter(std::cref(replace))(*this);
}

int64_t LargestOverSymbols::operator()(const Dim& dim) {
  if (dim.is_constant()) return 0;
  const auto visit = [&](const Dim& part) {
    int64_t largest = part.is_symbol() ? of_symbol_(part.symbol_number()) : 0;
    for_each_operand(DimAccess::inside(part), [&](const Dim& operand) {
      if (!operand.is_constant()) largest = std::max(largest, results_.at(operand));
    });
    results_.emplace(part, largest);
  };
  walk(dim, [&](const Dim& part) { return results_.contains(part); }, visit);
  return results_.at(dim);
}

void SymbolFinder::search(const Dim& dim) {
  // A node with a list of its own is done at once.
  const auto is_done = [&](const Dim& part) {
    const Dim::Terms& terms = DimAccess::inside(part);
    if (terms.symbols.empty()) return searched_.contains(&terms);
    for (const int symbol : terms.symbols) {
      const auto place = static_cast<std::size_t>(symbol);
      if (place >= is_found_.size()) is_found_.resize(place + 1);
      if (!is_found_[place]) found_(symbol);
      is_found_[place] = true;
    }
    return true;
  };
  if (dim.is_constant() || is_done(dim)) return;
  walk(dim, is_done, [&](const Dim& part) { searched_.insert(&DimAccess::inside(part)); });
}

void Dim::collect_symbols(std::vector<int>& numbers) const {
  if (is_constant()) return;
  const std::ptrdiff_t earlier = std::ssize(numbers);
  const auto add = [&](int symbol) {
    const auto end = numbers.begin() + earlier;
    if (std::find(numbers.begin(), end, symbol) == end) numbers.push_back(symbol);
  };
  if (terms_->symbols.empty()) return SymbolFinder(add).search(*this);
  std::ranges::for_each(terms_->symbols, add);
}

}  // namespace propfan
