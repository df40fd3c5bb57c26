// Judging an output against the value that was expected.
#pragma once

#include <propfan/value.h>

#include <optional>
#include <string>

namespace propfan::cli {

/// For floating-point tensors, which must meet each limit that is there. Others must be equal.
struct Tolerance {
  /// An element matches if |actual - expected| <= absolute + relative * |expected|.
  std::optional<double> relative;
  /// If absent, `relative` times the median size of the expected values that are not zero: elements near zero carry
  /// the rounding errors of their larger neighbours. The median keeps a few huge values from excusing everything.
  std::optional<double> absolute;
  // Of a whole tensor's finite elements.
  std::optional<double> max_l2;
  std::optional<double> min_cosine;
};

struct Verdict {
  bool matches = false;
  std::string detail;
};

Verdict compare(const Value& actual, const Value& expected, const Tolerance& tolerance);

}  // namespace propfan::cli
