// Predicts the times of a layer's tactics at any sizes, from the times that were measured at a few.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace propfan::cuda {

/// A tactic's time at some sizes, with the layer's `work_of` and the tactic's `effort` there.
struct Sample {
  double microseconds = 0;
  double work = 0;
  double effort = 0;
};

class Forecast {
 public:
  struct Prediction {
    double microseconds = 0;
    std::size_t tactic = 0;
  };

  /// `tactic` is the caller's number for it. Those of one name, which were offered at different sizes, share samples.
  void add(const std::string& name, std::size_t tactic, const Sample& sample);

  /// One for each name, fastest first, with the tactic whose sample suits best. `effort` gives a tactic's at the sizes.
  [[nodiscard]] std::vector<Prediction> at(double work, const std::function<double(std::size_t)>& effort) const;

 private:
  struct Point {
    Sample sample;
    std::size_t tactic = 0;
  };
  struct Curve {
    std::string name;
    std::vector<Point> points = {};
  };

  std::vector<Curve> curves_;
};

}  // namespace propfan::cuda
