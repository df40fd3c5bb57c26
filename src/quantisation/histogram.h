// The statistics of one tensor over any number of runs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "propfan/calibration.h"

namespace propfan::quantisation {

class Histogram {
 public:
  /// With `channels` above 0, the numbers are rows of that length, and each column's largest magnitude is kept too.
  void add(std::span<const float> numbers, std::size_t channels);

  /// Whether it has seen no finite number.
  [[nodiscard]] bool empty() const { return low_ > high_; }
  [[nodiscard]] TensorRange range(CalibrationMethod method) const;

 private:
  void cover(double magnitude);
  [[nodiscard]] double percentile_limit() const;
  [[nodiscard]] double entropy_limit() const;

  float low_ = 1;
  float high_ = 0;
  std::vector<float> channels_;
  /// Of the magnitudes other than 0, which every scale gets right. Bin i starts at i * width_.
  std::vector<std::uint64_t> counts_;
  double width_ = 0;
};

}  // namespace propfan::quantisation
