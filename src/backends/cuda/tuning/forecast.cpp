// A tactic's time rises in steps, where its tiles need one more wave. So its likest sample is scaled by its effort.
#include "backends/cuda/tuning/forecast.h"

#include <algorithm>
#include <cmath>

namespace propfan::cuda {

void Forecast::add(const std::string& name, std::size_t tactic, const Sample& sample) {
  const auto found = std::ranges::find(curves_, name, &Curve::name);
  (found != curves_.end() ? *found : curves_.emplace_back(name)).points.push_back({sample, tactic});
}

std::vector<Forecast::Prediction> Forecast::at(double work, const std::function<double(std::size_t)>& effort) const {
  std::vector<Prediction> all;
  for (const Curve& curve : curves_) {
    const double own = effort(curve.points[0].tactic);
    const auto& [sample, tactic] = *std::ranges::min_element(curve.points, {}, [&](const Point& point) {
      return std::abs(work - point.sample.work) + std::abs(std::log(own / point.sample.effort));
    });
    const double fixed = std::min(2.0, 0.8 * sample.microseconds);
    const double time = fixed + ((sample.microseconds - fixed) * own / sample.effort);
    // The further, the less certain, and more so upwards, where memory's bandwidth becomes the limit.
    const double distance = work - sample.work;
    all.push_back({time * (1 + ((distance > 0 ? 0.25 : 0.1) * distance * distance)), tactic});
  }
  std::ranges::stable_sort(all, {}, &Prediction::microseconds);
  return all;
}

}  // namespace propfan::cuda
