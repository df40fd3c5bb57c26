// A greedy search whose variables are the names of the axes.
#include "compile/default_sizes.h"

#include <algorithm>
#include <map>

#include "compile/axis_formula.h"

namespace propfan::compile {
namespace {

constexpr std::int64_t longest_scanned = 2048;
constexpr std::int64_t longest_tried = 1 << 20;

/// Free axes that change together.
using Group = std::vector<const NamedAxis*>;

class Search {
 public:
  Search(const runtime::Requirements& requirements, std::span<const NamedAxis> axes, std::span<std::int64_t> symbols)
      : requirements_(requirements), symbols_(symbols) {
    for (const NamedAxis& axis : axes) symbol_of_name_.emplace(axis.name, axis.symbol);
    std::map<std::string_view, std::size_t> group_of_name;
    for (const NamedAxis& axis : axes) {
      if (!axis.is_free) continue;
      if (by_formula(axis)) {
        followers_.push_back(&axis);
        continue;
      }
      const auto [entry, is_new] = group_of_name.emplace(axis.name, groups_.size());
      if (is_new || axis.name.empty()) groups_.emplace_back();
      group_of_symbol_[axis.symbol] = axis.name.empty() ? groups_.size() - 1 : entry->second;
      groups_[group_of_symbol_[axis.symbol]].push_back(&axis);
    }
    set({}, 0);
  }

  bool run() {
    while (const ir::Requirement* unmet = runtime::first_unmet(requirements_, symbols_)) {
      if (!improve(*unmet)) return false;
    }
    // The shortest signal that works leaves one frame, and tuning for 1 would hide that a size is not a broadcast.
    for (const Group& group : groups_) {
      const std::int64_t size = symbols_[group[0]->symbol];
      if (size <= 256 || !std::ranges::all_of(group, &NamedAxis::is_only_length)) continue;
      set(group, 4 * size);
      if (runtime::first_unmet(requirements_, symbols_) != nullptr) set(group, size);
    }
    return true;
  }

 private:
  [[nodiscard]] std::optional<std::int64_t> by_formula(const NamedAxis& axis) const {
    return evaluate_axis_formula(axis.name, [&](std::string_view name) {
      const auto found = symbol_of_name_.find(name);
      return found == symbol_of_name_.end() ? std::nullopt : std::optional(symbols_[found->second]);
    });
  }

  void set(const Group& group, std::int64_t size) {
    for (const NamedAxis* axis : group) symbols_[axis->symbol] = size;
    for (const NamedAxis* axis : followers_) symbols_[axis->symbol] = by_formula(*axis).value_or(1);
  }

  [[nodiscard]] bool holds(const ir::Requirement& requirement) const {
    return requirement.condition.evaluate(symbols_) != 0;
  }

  [[nodiscard]] std::ptrdiff_t count_met() const {
    return std::ranges::count_if(requirements_, [&](const ir::Requirement* each) { return holds(*each); });
  }

  /// Each group that the requirement depends on, and then those that are no first axis together, as for a square image.
  [[nodiscard]] std::vector<Group> moves_for(const std::vector<int>& involved) const {
    std::vector<Group> moves;
    Group together;
    for (const int symbol : involved) {
      const auto found = group_of_symbol_.find(symbol);
      if (found == group_of_symbol_.end() || std::ranges::count(moves, groups_[found->second]) != 0) continue;
      const Group& group = moves.emplace_back(groups_[found->second]);
      if (symbols_[symbol] != 1) together.insert(together.end(), group.begin(), group.end());
    }
    if (moves.size() > 1) moves.push_back(together);
    return moves;
  }

  /// The sizes that the requirement speaks of, then usual ones, then ever longer ones, and then all short ones.
  [[nodiscard]] Shape candidates_for(const ir::Requirement& unmet, const std::vector<int>& involved) const {
    Shape sizes = evaluate(unmet.arguments, symbols_);
    for (const int symbol : involved) sizes.push_back(symbols_[symbol]);
    std::erase_if(sizes, [](std::int64_t size) { return size <= 1 || size > longest_tried; });
    sizes.insert(sizes.end(), {64, 32, 16, 8, 4, 3, 2, 1, 224});
    for (std::int64_t size = 256; size <= longest_tried; size *= 2) sizes.push_back(size);
    for (std::int64_t step = 1; step <= longest_scanned - 128; ++step) {
      sizes.push_back(128 + step);
      if (step < 128) sizes.push_back(128 - step);
    }
    return sizes;
  }

  /// Makes one change that leaves fewer requirements unmet.
  bool improve(const ir::Requirement& unmet) {
    std::vector<int> involved;
    unmet.condition.collect_symbols(involved);
    const std::vector<Group> moves = moves_for(involved);
    const std::ptrdiff_t before = count_met();
    Shape old;
    for (const std::int64_t size : candidates_for(unmet, involved)) {
      for (const Group& group : moves) {
        old.clear();
        for (const NamedAxis* axis : group) old.push_back(symbols_[axis->symbol]);
        set(group, size);
        if (holds(unmet) && count_met() > before) return true;
        for (std::size_t i = 0; i < group.size(); ++i) symbols_[group[i]->symbol] = old[i];
      }
    }
    set({}, 0);
    return false;
  }

  const runtime::Requirements& requirements_;
  std::span<std::int64_t> symbols_;
  std::map<std::string_view, int> symbol_of_name_;
  std::vector<Group> groups_;
  std::map<int, std::size_t> group_of_symbol_;
  Group followers_;  // the free axes that are named by a formula
};

}  // namespace

bool find_sizes(const runtime::Requirements& requirements, std::span<const NamedAxis> axes,
                std::span<std::int64_t> symbols) {
  if (Search(requirements, axes, symbols).run()) return true;
  // Names are only hints.
  std::vector<NamedAxis> unnamed(axes.begin(), axes.end());
  for (NamedAxis& axis : unnamed) axis.name.clear();
  return Search(requirements, unnamed, symbols).run();
}

}  // namespace propfan::compile
