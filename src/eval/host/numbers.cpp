// The rare numeric operators that run on the host.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "eval/host/functions.h"
#include "eval/wide.h"

namespace propfan::eval::host {
namespace {

/// By Gaussian elimination with row pivoting, which overwrites the matrix.
double eliminate(Rows<double> matrix, std::int64_t size) {
  double result = 1;
  for (std::int64_t column = 0; column < size; ++column) {
    std::int64_t pivot = column;
    for (std::int64_t row = column + 1; row < size; ++row) {
      if (std::abs(matrix[row][column]) > std::abs(matrix[pivot][column])) pivot = row;
    }
    if (matrix[pivot][column] == 0) return 0;
    if (pivot != column) std::swap_ranges(matrix[pivot], matrix[pivot] + size, matrix[column]);
    result *= pivot != column ? -matrix[column][column] : matrix[column][column];
    for (std::int64_t row = column + 1; row < size; ++row) {
      const double factor = matrix[row][column] / matrix[column][column];
      for (std::int64_t rest = column; rest < size; ++rest) matrix[row][rest] -= factor * matrix[column][rest];
    }
  }
  return result;
}

/// The indices of equal rows, ascending in each group; the groups are in the order of their rows. NaN is largest.
template <class T>
std::vector<Shape> group_rows(const T* values, std::int64_t count, std::int64_t width) {
  const auto is_less = [&](std::int64_t first, std::int64_t second) {
    const T* a = values + first * width;
    const T* b = values + second * width;
    return std::lexicographical_compare(a, a + width, b, b + width, [](const T& left, const T& right) {
      if constexpr (std::is_floating_point_v<T>) {
        if (std::isnan(right)) return !std::isnan(left);
      }
      return left < right;
    });
  };
  Shape order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, is_less);
  std::vector<Shape> groups;
  for (const std::int64_t row : order) {
    if (groups.empty() || is_less(groups.back()[0], row)) groups.emplace_back();
    groups.back().push_back(row);
  }
  return groups;
}

}  // namespace

Results determinant(const Arguments& arguments) {
  const Tensor& x = arguments.tensor(0, 2);
  const std::int64_t size = x.shape().back();
  if (x.shape().end()[-2] != size)
    fail(ErrorCode::invalid_input, "the matrices of {} are not square", to_string(x.shape()));
  const Shape shape(x.shape().begin(), x.shape().end() - 2);
  std::vector<double> matrices = to_doubles(x);
  std::vector<double> results(element_count(shape));
  for (std::size_t index = 0; index < results.size(); ++index) {
    results[index] = eliminate({matrices.data() + index * size * size, size}, size);
  }
  return {make_tensor(x.type(), shape, results)};
}

Results unique(const Arguments& arguments) {
  const Tensor& x = arguments.tensor(0, 2);
  if (x.shape().size() != 2) fail(ErrorCode::invalid_input, "expected rows, but got {}", to_string(x.shape()));
  const std::int64_t count = x.shape()[0], width = x.shape()[1];
  std::vector<Shape> groups;
  if (x.type() == DataType::string) {
    groups = group_rows(x.data<std::string>(), count, width);
  } else {
    with_wide_type(
        x.type(), [&]<class T>(T) { groups = group_rows(load<T>(x.data(), x.type(), x.size()).data(), count, width); });
  }
  if (!arguments.attributes().flag("sorted")) std::ranges::sort(groups);

  Shape firsts, counts, group_of(count);
  for (const Shape& group : groups) {
    for (const std::int64_t row : group) group_of[row] = std::ssize(firsts);
    firsts.push_back(group[0]);
    counts.push_back(std::ssize(group));
  }
  const auto to_tensor = [](const Shape& list) { return make_integers(DataType::int64, {std::ssize(list)}, list); };
  return {to_tensor(firsts), to_tensor(group_of), to_tensor(counts)};
}

}  // namespace propfan::eval::host
