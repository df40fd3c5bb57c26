// Comparison of tensors and sequences, element by element.
#include "cli/compare.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cli/console.h"
#include "cli/numbers.h"

namespace propfan::cli {
namespace {

Verdict different(const Value& actual, const Value& expected) {
  return {false, fmt::format("expected {}, got {}", describe(expected), describe(actual))};
}

Verdict mismatch(const Tensor& actual, const Tensor& expected, std::int64_t count, std::int64_t example) {
  return {false, fmt::format("{} of {} elements differ; at {} expected {}, got {}", count, actual.size(),
                             index_text(actual.shape(), example), element_text(expected, example),
                             element_text(actual, example))};
}

double median_size(std::span<const double> values) {
  std::vector<double> sizes;
  for (const double value : values) {
    if (value != 0 && std::isfinite(value)) sizes.push_back(std::abs(value));
  }
  // With only zeros expected there is no scale; take that of ordinary activations.
  if (sizes.empty()) return 1;
  const auto middle = sizes.begin() + ((std::ssize(sizes) - 1) / 2);
  std::ranges::nth_element(sizes, middle);
  return *middle;
}

Verdict compare_floats(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance) {
  const Tensor wide_actual = actual.converted(DataType::float64);
  const Tensor wide_expected = expected.converted(DataType::float64);
  const std::span<const double> wanted(wide_expected.data<double>(), static_cast<std::size_t>(expected.size()));
  const double absolute =
      tolerance.absolute ? *tolerance.absolute : tolerance.relative.value_or(0) * median_size(wanted);
  std::int64_t count = 0;
  std::int64_t worst = 0;
  double worst_excess = 0;
  double largest_error = 0;
  double error_squares = 0;
  double expected_squares = 0;
  double actual_squares = 0;
  double products = 0;
  for (std::int64_t i = 0; i < actual.size(); ++i) {
    const double got = wide_actual.data<double>()[i];
    const double value = wanted[static_cast<std::size_t>(i)];
    double excess = std::numeric_limits<double>::infinity();
    if (std::isfinite(got) && std::isfinite(value)) {
      const double error = std::abs(got - value);
      excess = tolerance.relative ? error - absolute - (*tolerance.relative * std::abs(value)) : 0;
      largest_error = std::max(largest_error, error);
      error_squares += error * error;
      expected_squares += value * value;
      actual_squares += got * got;
      products += got * value;
    } else if (got == value || (std::isnan(got) && std::isnan(value))) {
      continue;
    }
    if (excess > 0) ++count;
    if (excess > worst_excess) {
      worst_excess = excess;
      worst = i;
    }
  }
  const double relative = error_squares == 0 ? 0 : std::sqrt(error_squares / expected_squares);
  const double norms = std::sqrt(actual_squares) * std::sqrt(expected_squares);
  const double cosine = error_squares == 0 ? 1 : norms == 0 ? 0 : products / norms;
  std::string errors = fmt::format("largest error {:.2g}, relative L2 error {:.2g}", largest_error, relative);
  if (tolerance.max_l2 || tolerance.min_cosine) errors += fmt::format(", cosine {:.5f}", cosine);
  const bool is_near = (!tolerance.max_l2 || relative <= *tolerance.max_l2) &&
                       (!tolerance.min_cosine || cosine >= *tolerance.min_cosine);
  if (count == 0) return {is_near, errors};
  return {false, fmt::format("{}; {}", mismatch(actual, expected, count, worst).detail, errors)};
}

Verdict compare_tensors(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance) {
  if (actual.shape() != expected.shape()) return different(actual, expected);
  if (is_floating(actual.type()) && is_floating(expected.type())) return compare_floats(actual, expected, tolerance);
  if (actual.type() != expected.type()) return different(actual, expected);
  std::int64_t count = 0;
  std::int64_t first = 0;
  for (std::int64_t i = 0; i < actual.size(); ++i) {
    if (!same_element(actual, expected, i) && count++ == 0) first = i;
  }
  return count == 0 ? Verdict{true, "equal"} : mismatch(actual, expected, count, first);
}

}  // namespace

Verdict compare(const Value& actual, const Value& expected, const Tolerance& tolerance) {
  if (actual.kind() != expected.kind()) return different(actual, expected);
  if (actual.kind() == Value::Kind::tensor) return compare_tensors(actual.tensor(), expected.tensor(), tolerance);
  if (actual.kind() == Value::Kind::sequence) {
    if (actual.sequence().size() != expected.sequence().size()) return different(actual, expected);
    for (std::size_t i = 0; i < actual.sequence().size(); ++i) {
      const Verdict verdict = compare_tensors(actual.sequence()[i], expected.sequence()[i], tolerance);
      if (!verdict.matches) return {false, fmt::format("tensor {}: {}", i, verdict.detail)};
    }
  }
  return {true, describe(actual)};
}

}  // namespace propfan::cli
