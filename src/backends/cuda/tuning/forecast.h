// Predicts the times of a layer's tactics at any sizes, from the times that were measured at a few.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace propfan::cuda {

/// A tactic's time at some sizes, with the layer's `work_of` and the tactic's `effort` there.
struct Sample {
  double microseconds = 0;
  double work = 0;
  double effort = 0;
  bool is_chained = false;  // it was timed among its neighbours, or had no rival to be timed against
};

class Forecast {
 public:
  /// Of a tactic, at the sizes in question.
  using Effort = std::function<double(std::size_t)>;

  struct Prediction {
    double microseconds = 0;
    std::size_t tactic = 0;
    Sample basis = {};
    double doubt = 1;  // the factor by which it may well take longer
  };

  /// Tactics are numbered as they are added. `work` is that for which it was offered. A winner comes before its
  /// runners-up, and the typical sizes come first. Those of one name share their samples.
  void add_tactic(const std::string& name, double work, std::span<const Sample> samples);
  void add_sample(std::size_t tactic, const Sample& sample);

  /// The winner for the nearest work.
  [[nodiscard]] std::size_t nearest(double work) const;
  /// One for each name, fastest first, with the tactic whose sample suits best. None if that winner has no samples.
  [[nodiscard]] std::vector<Prediction> at(double work, const Effort& effort) const;
  /// The tactic to run.
  [[nodiscard]] std::size_t pick(double work, const Effort& effort) const;

 private:
  struct Point {
    Sample sample;
    std::size_t tactic = 0;
  };
  struct Curve {
    std::string name;
    std::vector<Point> points = {};
  };
  struct Offer {
    double work = 0;
    std::size_t curve = 0;
    bool is_timed = false;
  };

  std::vector<Curve> curves_;
  std::vector<Offer> offers_;  // by tactic
};

}  // namespace propfan::cuda
