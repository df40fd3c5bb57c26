// Judging an output against the value that was expected.
#pragma once

#include <propfan/value.h>

#include <optional>
#include <string>

namespace propfan::cli {

/// A floating-point element matches if |actual - expected| <= absolute + relative * |expected|. Others must be equal.
struct Tolerance {
  double relative = 0;
  /// If absent, `relative` times the median size of the expected values that are not zero: elements near zero carry
  /// the rounding errors of their larger neighbours. The median keeps a few huge values from excusing everything.
  std::optional<double> absolute;
};

struct Verdict {
  bool matches = false;
  std::string detail;
};

Verdict compare(const Value& actual, const Value& expected, const Tolerance& tolerance);

}  // namespace propfan::cli
