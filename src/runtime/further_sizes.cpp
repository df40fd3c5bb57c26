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

/// The logarithm of the factor between two sizes of the input that changes most.
double growth(const ir::Graph& graph, const Sizes& from, const Sizes& to) {
  double most = 0;
  for (const ir::Port& port : graph.inputs()) {
    double sum = 0;
    for (const Dim& size : port.value.shape()) {
      const auto at = [&](const Sizes& sizes) { return static_cast<double>(std::max<std::int64_t>(size.evaluate(sizes), 1)); };
      sum += std::abs(std::log(at(to) / at(from)));
    }
    most = std::max(most, sum);
  }
  return most;
}

/// Geometrically. What divides both ends, as a model's stride does, divides the result too.
Sizes between(Sizes from, const Sizes& to, double fraction) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (from[i] == to[i] || from[i] <= 0) continue;
    const auto unit = static_cast<double>(std::gcd(from[i], to[i]));
    const auto start = static_cast<double>(from[i]);
    const double size = start * std::pow(static_cast<double>(to[i]) / start, std::min(fraction, 1.0));
    from[i] = std::llround(std::round(size / unit) * unit);
  }
  return from;
}

}  // namespace

std::vector<Sizes> further_sizes(const ir::Graph& graph, const TunedSizes& sizes) {
  if (!sizes.typical || sizes.low.empty()) return {};
  const Sizes& typical = *sizes.typical;
  const Requirements requirements = input_requirements(graph);
  std::vector<Sizes> all;
  for (const Sizes* bound : {&sizes.low, &sizes.high}) {
    Sizes end = typical;
    Sizes corner = typical;  // only the first axes are at the end
    for (const ir::Port& port : graph.inputs()) {
      for (const Dim& size : port.value.shape()) {
        const auto symbol = size.is_symbol() ? static_cast<std::size_t>(size.symbol_number()) : typical.size();
        if (symbol == typical.size() || (*bound)[symbol] < 0 || typical[symbol] == 0) continue;
        end[symbol] = std::max<std::int64_t>((*bound)[symbol], 1);
        if (&size == &port.value.shape().front()) corner[symbol] = end[symbol];
      }
    }
    int steps_left = bound == &sizes.low ? most_steps_down : most_steps_up;
    for (const auto& [from, to] : {std::pair<const Sizes&, const Sizes&>(typical, corner), {corner, end}}) {
      const double steps = growth(graph, from, to) / std::log(step);
      const auto count = static_cast<int>(std::round(steps));
      for (int i = 1; i <= count && steps_left-- > 0; ++i) {
        Sizes next = between(from, to, static_cast<double>(i) / count);
        if (first_unmet(requirements, next) == nullptr) all.push_back(std::move(next));
      }
    }
  }
  return all;
}

}  // namespace propfan::runtime
