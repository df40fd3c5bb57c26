// The nodes of Dims. Each exists once in the process, and notes what would otherwise take a walk over its operands.
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "core/dim_walk.h"
#include "core/hash.h"
#include "core/limits.h"

namespace propfan {
namespace {

using Kind = Dim::Kind;
using std::int64_t;

constexpr int64_t unbounded_below = std::numeric_limits<int64_t>::min();
constexpr int64_t unbounded_above = std::numeric_limits<int64_t>::max();

/// Bounds assume that arithmetic on sizes does not overflow.
struct Interval {
  int64_t lower;
  int64_t upper;
};

bool is_unbounded(int64_t bound) { return bound == unbounded_below || bound == unbounded_above; }

int64_t bound_product(int64_t a, int64_t b) {
  int64_t result = 0;
  if (a == 0 || b == 0) return 0;
  if (!is_unbounded(a) && !is_unbounded(b) && !__builtin_mul_overflow(a, b, &result)) return result;
  return (a < 0) == (b < 0) ? unbounded_above : unbounded_below;
}

int64_t bound_sum(int64_t a, int64_t b, int64_t unbounded) {
  int64_t result = 0;
  return a == unbounded || b == unbounded || __builtin_add_overflow(a, b, &result) ? unbounded : result;
}

Interval bounds_of_sum(const std::vector<Term>& sum) {
  Interval total{0, 0};
  for (const Term& term : sum) {
    Interval part{term.coefficient, term.coefficient};
    for (const Dim& factor : term.factors) {
      const std::array corners = {bound_product(part.lower, factor.lower()), bound_product(part.lower, factor.upper()),
                                  bound_product(part.upper, factor.lower()), bound_product(part.upper, factor.upper())};
      part = {std::ranges::min(corners), std::ranges::max(corners)};
    }
    total = {bound_sum(total.lower, part.lower, unbounded_below), bound_sum(total.upper, part.upper, unbounded_above)};
  }
  return total;
}

Interval bounds_of_quotient(const Dim& a, const Dim& b) {
  if (b.is_constant() && b.constant() > 0) {
    const auto divide = [&](int64_t bound) {
      return is_unbounded(bound) ? bound : floor_quotient(bound, b.constant());
    };
    return {divide(a.lower()), divide(a.upper())};
  }
  if (a.lower() >= 0 && b.lower() >= 0) return {0, a.upper()};
  return {unbounded_below, unbounded_above};
}

Interval hull(std::span<const Dim> dims) {
  Interval result{unbounded_above, unbounded_below};
  for (const Dim& dim : dims) result = {std::min(result.lower, dim.lower()), std::max(result.upper, dim.upper())};
  return result;
}

Interval bounds_of(const Dim::Terms& terms) {
  const Dims& operands = terms.operands;
  switch (terms.kind) {
    case Kind::polynomial:
      return bounds_of_sum(terms.sum);
    case Kind::size:
      // No tensor is this long, so "up to the end", written as a huge number, simplifies.
      return {0, limits::axis_size};
    case Kind::floor_div:
      return bounds_of_quotient(operands[0], operands[1]);
    case Kind::min:
      return {hull(operands).lower, std::min(operands[0].upper(), operands[1].upper())};
    case Kind::max:
      return {std::max(operands[0].lower(), operands[1].lower()), hull(operands).upper};
    case Kind::broadcast:
      return hull(operands);
    case Kind::equal:
    case Kind::less:
      return {0, 1};
    case Kind::select:
      return hull(std::span(operands).subspan(1));
    default:
      return {unbounded_below, unbounded_above};
  }
}

std::uint64_t hash_of(const Dim::Terms& terms) {
  auto hash = hash_combine(static_cast<std::uint64_t>(terms.kind) << 40U, static_cast<std::uint32_t>(terms.symbol));
  for (const Dim& operand : terms.operands) hash = hash_combine(hash, operand.hash());
  for (const Term& term : terms.sum) {
    hash = hash_combine(hash, static_cast<std::uint64_t>(term.coefficient));
    for (const Dim& factor : term.factors) hash = hash_combine(hash, factor.hash());
  }
  return hash;
}

/// A symbol is tried at 0, at 1, and at a small and a large number of its own.
Samples samples_of(const Dim::Terms& terms) {
  if (terms.symbol >= 0) {
    const auto own = static_cast<int64_t>(terms.hash % 1021);
    return {0, 1, (terms.kind == Kind::value ? -1 : 1) * (2 + own % 13), 1000 + own};
  }
  Samples samples;
  for (std::size_t i = 0; i < samples.size(); ++i) {
    bool wrapped = false;
    samples[i] = compute(terms, wrapped, [&](const Dim& operand) { return DimAccess::sample(operand, i); });
  }
  return samples;
}

void summarise_operands(Dim::Terms& terms) {
  terms.last_symbol = terms.symbol;
  terms.has_value_symbol = terms.kind == Kind::value;
  terms.has_select = terms.kind == Kind::select;
  if (terms.symbol >= 0) terms.symbols = {terms.symbol};
  bool lists_symbols = true;
  for_each_operand(terms, [&](const Dim& operand) {
    terms.parts = std::min(terms.parts + DimAccess::parts(operand), most_short_parts + 1);
    if (operand.is_constant()) return;
    // The written form has no brackets, so a sum that is a factor needs a name, as the parts of long formulas have.
    if (terms.kind == Kind::polynomial && operand.kind() == Kind::polynomial) terms.parts = most_short_parts + 1;
    const Dim::Terms& inner = DimAccess::inside(operand);
    terms.last_symbol = std::max(terms.last_symbol, inner.last_symbol);
    terms.has_value_symbol = terms.has_value_symbol || inner.has_value_symbol;
    terms.has_select = terms.has_select || inner.has_select;
    lists_symbols = lists_symbols && !inner.symbols.empty();
    if (lists_symbols) operand.collect_symbols(terms.symbols);
    lists_symbols = lists_symbols && terms.symbols.size() <= most_listed_symbols;
  });
  if (!lists_symbols) terms.symbols = std::vector<int>();
}

struct Node : Dim::Terms {
  explicit Node(Dim::Terms terms) : Dim::Terms(std::move(terms)) {}
  Node* next_to_delete = nullptr;
};

/// The nodes that are alive, by their hashes.
class Table {
 public:
  /// It is never destroyed, since static Dims may outlive it.
  static Table& instance() {
    static Table* const table = [] {
      auto* const made = new Table;
      // A child must not inherit the lock from a thread that it does not have.
      pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().mutex_.unlock(); });
      return made;
    }();
    return *table;
  }

  std::shared_ptr<const Dim::Terms> find(const Dim::Terms& terms) {
    const std::scoped_lock lock(mutex_);
    return find_locked(terms);
  }

  std::shared_ptr<const Dim::Terms> add(Dim::Terms terms) {
    const std::shared_ptr<Node> node(new Node(std::move(terms)), release);
    const std::scoped_lock lock(mutex_);
    if (auto made_meanwhile = find_locked(*node)) return made_meanwhile;
    node->serial = ++serials_;
    entries_.emplace(node->hash, Entry{node.get(), node});
    return node;
  }

 private:
  struct Entry {
    const Node* node;  // valid even while its last owner waits for the lock
    std::weak_ptr<const Node> owners;
  };

  std::shared_ptr<const Dim::Terms> find_locked(const Dim::Terms& terms) const {
    for (auto [entry, end] = entries_.equal_range(terms.hash); entry != end; ++entry) {
      const Node& node = *entry->second.node;
      if (node.kind != terms.kind || node.symbol != terms.symbol) continue;
      if (node.operands != terms.operands || node.sum != terms.sum) continue;
      if (auto owner = entry->second.owners.lock()) return owner;
    }
    return nullptr;
  }

  void remove(const Node* node) {
    const std::scoped_lock lock(mutex_);
    const auto [first, end] = entries_.equal_range(node->hash);
    const auto entry = std::find_if(first, end, [&](const auto& item) { return item.second.node == node; });
    if (entry != end) entries_.erase(entry);
  }

  /// The operands that a node's end sets free wait in a list, since a formula can be deeper than the stack.
  static void release(Node* node) {
    static thread_local Node* waiting = nullptr;
    static thread_local bool is_deleting = false;
    instance().remove(node);
    node->next_to_delete = std::exchange(waiting, node);
    if (std::exchange(is_deleting, true)) return;
    while (waiting != nullptr) delete std::exchange(waiting, waiting->next_to_delete);
    is_deleting = false;
  }

  std::mutex mutex_;
  std::unordered_multimap<std::uint64_t, Entry> entries_;
  std::uint64_t serials_ = 0;
};

/// The first handler to be registered is the last to run before a fork, so no other waits for a thread that needs a
/// Dim.
[[gnu::constructor]] void make_table_at_load() { Table::instance(); }

}  // namespace

Dim DimAccess::make(Dim::Terms terms) {
  terms.hash = hash_of(terms);
  Dim result;
  result.terms_ = Table::instance().find(terms);
  if (result.terms_) return result;
  const Interval bounds = bounds_of(terms);
  if (bounds.lower == bounds.upper && !is_unbounded(bounds.lower)) return bounds.lower;
  terms.lower = bounds.lower;
  terms.upper = bounds.upper;
  terms.samples = samples_of(terms);
  summarise_operands(terms);
  result.terms_ = Table::instance().add(std::move(terms));
  return result;
}

}  // namespace propfan
