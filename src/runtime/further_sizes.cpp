// Walks from the typical sizes towards each end of their range.
#include "runtime/further_sizes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace propfan::runtime {
namespace {

using Sizes = std::vector<std::int64_t>;

constexpr double step = 3;
constexpr int most_steps_down = 6;
constexpr int most_steps_up = 4;
constexpr int parts_of_a_step = 5;

/// The logarithm of the factor between two sizes of the input that changes most.
double growth(const ir::Graph& graph, const Sizes& from, const Sizes& to) {
  double most = 0;
  for (const ir::Port& port : graph.inputs()) {
    double sum = 0;
    for (const Dim& size : port.value.shape()) {
      const auto at = [&](const Sizes& sizes) {
        return static_cast<double>(std::max<std::int64_t>(size.evaluate(sizes), 1));
      };
      sum += std::abs(std::log(at(to) / at(from)));
    }
    most = std::max(most, sum);
  }
  return most;
}

/// Geometrically. What divides both ends, as a model's stride does, divides the result too.
Sizes between(Sizes from, const Sizes& to, double fraction, bool rounds_up = false) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (from[i] == to[i] || from[i] <= 0) continue;
    const auto unit = static_cast<double>(std::gcd(from[i], to[i]));
    const auto start = static_cast<double>(from[i]);
    const double size = start * std::pow(static_cast<double>(to[i]) / start, std::min(fraction, 1.0));
    from[i] = std::llround((rounds_up ? std::ceil((size / unit) - 0.01) : std::round(size / unit)) * unit);
  }
  return from;
}

/// `sizes`, with the symbols that are whole axes of the inputs at their `bound`: those of the first axes, or the
/// others.
Sizes moved_to(const ir::Graph& graph, Sizes sizes, const Sizes& bound, bool first_axes) {
  std::vector<bool> is_first(sizes.size());
  std::vector<std::size_t> symbols;
  for (const ir::Port& port : graph.inputs()) {
    for (const Dim& size : port.value.shape()) {
      if (!size.is_symbol()) continue;
      symbols.push_back(static_cast<std::size_t>(size.symbol_number()));
      if (&size == &port.value.shape().front()) is_first[symbols.back()] = true;
    }
  }
  for (const std::size_t symbol : symbols) {
    if (is_first[symbol] == first_axes && bound[symbol] >= 0 && sizes[symbol] != 0)
      sizes[symbol] = std::max<std::int64_t>(bound[symbol], 1);
  }
  return sizes;
}

/// As `between`, but what the rounding adds is taken from the other axes than the first.
Sizes finely_between(const ir::Graph& graph, const Sizes& from, const Sizes& to, double fraction, const Sizes& low) {
  const Sizes rounded = between(from, to, fraction, true);
  const double excess = std::abs(growth(graph, from, rounded) - (fraction * growth(graph, from, to)));
  const Sizes least = moved_to(graph, rounded, low, false);
  return least == rounded ? least : between(rounded, least, excess / growth(graph, rounded, least));
}

}  // namespace

std::vector<FurtherSize> further_sizes(const ir::Graph& graph, const TunedSizes& sizes) {
  if (!sizes.typical || sizes.low.empty()) return {};
  const Sizes& typical = *sizes.typical;
  const Requirements requirements = input_requirements(graph);
  std::vector<FurtherSize> all;
  const auto add = [&](Sizes values, bool is_between) {
    const bool is_new = values != typical && std::ranges::count(all, values, &FurtherSize::values) == 0;
    if ((is_new || !is_between) && first_unmet(requirements, values) == nullptr)
      all.emplace_back(std::move(values), is_between);
  };
  for (const Sizes* bound : {&sizes.low, &sizes.high}) {
    const Sizes corner = moved_to(graph, typical, *bound, true);
    const Sizes end = moved_to(graph, corner, *bound, false);
    int steps_left = bound == &sizes.low ? most_steps_down : most_steps_up;
    for (const auto& [from, to] : {std::pair<const Sizes&, const Sizes&>(typical, corner), {corner, end}}) {
      const double steps = growth(graph, from, to) / std::log(step);
      const auto count = static_cast<int>(std::round(steps));
      for (int i = 1; i <= count && steps_left-- > 0; ++i) {
        add(between(from, to, static_cast<double>(i) / count), false);
        for (int part = 1; part < parts_of_a_step; ++part) {
          const double fraction = (i - 1 + (static_cast<double>(part) / parts_of_a_step)) / count;
          add(finely_between(graph, from, to, fraction, sizes.low), true);
        }
      }
    }
  }
  return all;
}

}  // namespace propfan::runtime
