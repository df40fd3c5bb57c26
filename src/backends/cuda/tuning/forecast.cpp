// A tactic's time rises in steps, where its tiles need one more wave. So its likest sample is scaled by its effort.
// The least of many rough predictions is mostly one that errs, so those that rest on less count as longer.
#include "backends/cuda/tuning/forecast.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace propfan::cuda {
namespace {

using std::size_t;

constexpr double most_doubt = 1.25;

bool is_chained_nearby(const Sample& sample, double work) {
  return sample.is_chained && std::abs(work - sample.work) < 0.15;
}

double doubt_of(const Sample& sample, double work, double effort) {
  if (sample.is_chained && effort == sample.effort && std::abs(work - sample.work) < 0.7) return 1;  // as many tiles
  return is_chained_nearby(sample, work) ? 1.08 : most_doubt;
}

}  // namespace

void Forecast::add_tactic(const std::string& name, double work, std::span<const Sample> samples) {
  const auto curve = static_cast<size_t>(std::ranges::find(curves_, name, &Curve::name) - curves_.begin());
  if (curve == curves_.size()) curves_.emplace_back(name);
  offers_.push_back({.work = work, .curve = curve, .is_timed = !samples.empty()});
  for (const Sample& sample : samples) add_sample(offers_.size() - 1, sample);
}

void Forecast::add_sample(size_t tactic, const Sample& sample) {
  curves_[offers_[tactic].curve].points.push_back({sample, tactic});
}

size_t Forecast::nearest(double work) const {
  const auto found = std::ranges::min_element(offers_, {}, [&](const Offer& one) { return std::abs(one.work - work); });
  return static_cast<size_t>(found - offers_.begin());
}

std::vector<Forecast::Prediction> Forecast::at(double work, const Effort& effort) const {
  if (work == 0 || !offers_[nearest(work)].is_timed) return {};
  std::vector<Prediction> all;
  for (const Curve& curve : curves_) {
    if (curve.points.empty()) continue;
    const double own = effort(curve.points[0].tactic);
    const auto& [sample, tactic] = *std::ranges::min_element(curve.points, {}, [&](const Point& point) {
      return std::pair(doubt_of(point.sample, work, own),
                       std::abs(work - point.sample.work) + std::abs(std::log(own / point.sample.effort)));
    });
    const double fixed = std::min(2.0, 0.8 * sample.microseconds);
    const double time = fixed + ((sample.microseconds - fixed) * own / sample.effort);
    // The further, the less certain, and more so upwards, where memory's bandwidth becomes the limit.
    const double distance = work - sample.work;
    all.push_back({time * (1 + ((distance > 0 ? 0.25 : 0.1) * distance * distance)), tactic, sample,
                   doubt_of(sample, work, own)});
  }
  std::ranges::stable_sort(all, {}, &Prediction::microseconds);
  return all;
}

size_t Forecast::pick(double work, const Effort& effort) const {
  if (work == offers_[0].work) return 0;
  const size_t winner = nearest(work);
  const std::vector<Prediction> all = at(work, effort);
  if (all.empty()) return winner;
  const Prediction best = std::ranges::min(all, {}, [](const Prediction& one) { return one.microseconds * one.doubt; });
  return work == offers_[winner].work && !is_chained_nearby(best.basis, work) ? winner : best.tactic;
}

}  // namespace propfan::cuda
