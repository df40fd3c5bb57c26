// Counts magnitudes in bins that double in width as larger values come, and chooses where to clip.
#include "quantisation/histogram.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace propfan::quantisation {
namespace {

/// At least half of them are in use.
constexpr std::size_t bins = 4096;
constexpr std::size_t levels = 128;
constexpr double kept_share = 0.9999;

/// The Kullback-Leibler divergence between the counts, with the `clipped` rest added to the last, and the same
/// counts spread evenly over the bins of each level that are not empty.
double divergence(std::span<const std::uint64_t> counts, double kept, double clipped) {
  double sum = 0;
  for (std::size_t level = 0; level < levels; ++level) {
    const std::size_t first = level * counts.size() / levels;
    const std::size_t end = (level + 1) * counts.size() / levels;
    const auto actual = [&](std::size_t bin) {
      return static_cast<double>(counts[bin]) + (bin + 1 == counts.size() ? clipped : 0);
    };
    double mass = 0;
    double filled = 0;
    for (std::size_t bin = first; bin < end; ++bin) {
      mass += static_cast<double>(counts[bin]);
      filled += actual(bin) > 0 ? 1 : 0;
    }
    if (filled > 0 && mass == 0) return HUGE_VAL;
    for (std::size_t bin = first; bin < end; ++bin) {
      const double share = actual(bin) / (kept + clipped);
      if (share > 0) sum += share * std::log(share / (mass / filled / kept));
    }
  }
  return sum;
}

}  // namespace

void Histogram::cover(double magnitude) {
  if (width_ == 0) {
    counts_.resize(bins);
    width_ = magnitude / (bins / 2.0);
  }
  for (; magnitude >= width_ * bins; width_ *= 2) {
    for (std::size_t bin = 0; bin < bins; ++bin) {
      counts_[bin] = bin < bins / 2 ? counts_[2 * bin] + counts_[2 * bin + 1] : 0;
    }
  }
}

void Histogram::add(std::span<const float> numbers, std::size_t channels) {
  constexpr float largest_float = std::numeric_limits<float>::max();
  float low = empty() ? HUGE_VALF : low_;
  float high = empty() ? -HUGE_VALF : high_;
  for (const float number : numbers) {
    if (!(std::abs(number) <= largest_float)) continue;
    low = std::min(low, number);
    high = std::max(high, number);
  }
  low_ = low;
  high_ = high;
  if (empty() || std::max(-low, high) == 0) return;

  cover(std::max(-low, high));
  const double per_width = 1 / width_;
  for (const float number : numbers) {
    const float magnitude = std::abs(number);
    if (!(magnitude <= largest_float)) continue;
    counts_[std::min(static_cast<std::size_t>(static_cast<int>(magnitude * per_width)), bins - 1)] += magnitude > 0;
  }
  channels_.resize(channels);
  for (std::size_t start = 0; channels > 0 && start < numbers.size(); start += channels) {
    for (std::size_t channel = 0; channel < channels; ++channel) {
      const float magnitude = std::abs(numbers[start + channel]);
      if (magnitude > channels_[channel] && magnitude <= largest_float) channels_[channel] = magnitude;
    }
  }
}

double Histogram::percentile_limit() const {
  const double total = std::accumulate(counts_.begin(), counts_.end(), 0.0);
  double seen = 0;
  std::size_t end = 0;
  while (seen < kept_share * total) seen += static_cast<double>(counts_[end++]);
  return static_cast<double>(end) * width_;
}

double Histogram::entropy_limit() const {
  std::vector<std::uint64_t> counts = counts_;
  while (counts.back() == 0) counts.pop_back();
  // Values that are all but 0 would otherwise outweigh the shape of the rest.
  counts[0] = std::min(counts[0], counts[1]);
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  constexpr std::size_t stride = 16;
  std::size_t best = counts.size();
  double least = HUGE_VAL;
  for (std::size_t end = counts.size(); end >= std::max(levels, counts.size() / 16); end -= stride) {
    const auto kept = std::span(counts).first(end);
    const double mass = std::accumulate(kept.begin(), kept.end(), 0.0);
    if (const double loss = divergence(kept, mass, total - mass); loss < least) {
      least = loss;
      best = end;
    }
  }
  return static_cast<double>(best) * width_;
}

TensorRange Histogram::range(CalibrationMethod method) const {
  if (method == CalibrationMethod::min_max || counts_.empty()) return {low_, high_, channels_};
  const double limit = method == CalibrationMethod::percentile ? percentile_limit() : entropy_limit();
  const auto clip = [&](double number) { return static_cast<float>(std::clamp(number, -limit, limit)); };
  return {clip(low_), clip(high_), channels_};
}

}  // namespace propfan::quantisation
