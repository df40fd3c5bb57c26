// For each point of the result, lists the rows that are used, and then sums them a band of columns at a time.
#include "backends/cpu/gather_sum.h"

#include <array>
#include <cmath>

#include "backends/cpu/strided.h"
#include "ir/scalar_math.h"

namespace propfan::cpu {
namespace {

constexpr std::size_t factor_count = 6;
/// A position in each factor.
using Offsets = std::array<Index, factor_count>;

struct Tap {
  const float* row;
  float weight;
};

/// Combines the taps into `y`, from `column` on, for as long as whole bands are left. Returns where it stopped.
template <bool Max, Index Band>
Index combine_bands(std::span<const Tap> taps, Index column, Index columns, float* y) {
  const auto combine = [](float a, float b) { return Max ? (a > b || a != a ? a : b) : a + b; };
  for (; column + Band <= columns; column += Band) {
    std::array<float, Band> totals;
    totals.fill(Max ? -HUGE_VALF : 0);
    for (const Tap& tap : taps) {
#pragma GCC unroll 32
      for (Index i = 0; i < Band; ++i) totals[i] = combine(totals[i], tap.row[column + i] * tap.weight);
    }
    for (Index i = 0; i < Band; ++i) y[column + i] = combine(y[column + i], totals[i]);
  }
  return column;
}

template <bool Max>
void combine_taps(std::span<const Tap> taps, Index columns, float* y) {
  const Index done = combine_bands<Max, 4>(taps, combine_bands<Max, 32>(taps, 0, columns, y), columns, y);
  combine_bands<Max, 1>(taps, done, columns, y);
}

class GatherSum {
 public:
  GatherSum(const ir::Node& node, SymbolValues symbols) : node_(node), table_(shape_of(node.input(0), symbols)) {
    const ir::Node& reduce = *node.graphs[0]->outputs()[0].value.node;
    const Shape shape = shape_of(reduce.input(0), symbols);
    const auto first = static_cast<std::size_t>(reduce.attributes.ints("axes").front());
    is_max_ = reduce.attributes.text("op") == "max";
    points_.assign(shape.begin(), shape.begin() + static_cast<Index>(first));
    point_strides_.resize(first);
    samples_ = shape[first];
    neighbours_.resize(count_of(shape, first + 1, shape.size() - 1));
    for (std::size_t factor = 0; factor < factor_count; ++factor) {
      const Shape own = shape_of(node.input(1 + factor), symbols);
      Shape strides = strides_of(node.input(1 + factor), symbols);
      for (std::size_t axis = 0; axis < own.size(); ++axis) strides[axis] *= own[axis] == 1 ? 0 : 1;
      for (std::size_t axis = 0; axis < first; ++axis) point_strides_[axis][factor] = strides[axis];
      sample_stride_[factor] = strides[first];
      Axes inner = make_axes(shape, strides, strides.size());
      inner.erase(inner.begin(), inner.begin() + static_cast<Index>(first) + 1);
      for (Index i = 0; i < std::ssize(neighbours_); ++i) neighbours_[i][factor] = offset_of(inner, i);
    }
  }

  [[nodiscard]] Split split(const Resources& resources) const {
    const auto taps = static_cast<double>(samples_ * std::ssize(neighbours_));
    return {resources, element_count(points_), 20 + taps * (2 + 0.06 * static_cast<double>(table_[1]))};
  }

  void run(const Arguments& arguments, Index point) const {
    const Index size = table_[0], columns = table_[1];
    const float* table = floats(arguments, 0);
    const auto rows = factors<Index>(arguments, 1);
    const auto weights = factors<float>(arguments, 3);
    const auto used = factors<std::uint8_t>(arguments, 5);
    float* y = result_floats(arguments) + point * columns;
    std::fill_n(y, columns, is_max_ ? -HUGE_VALF : 0);
    const auto combine = is_max_ ? combine_taps<true> : combine_taps<false>;

    std::array<Tap, 64> taps;
    std::size_t count = 0;
    bool has_unused = false;
    Offsets at = start_of(point);
    for (Index sample = 0; sample < samples_; ++sample) {
      for (const Offsets& next : neighbours_) {
        if ((used[0][at[4] + next[4]] & used[1][at[5] + next[5]]) == 0) {
          has_unused = true;
          continue;
        }
        const Index row = scalar::add(rows[0][at[0] + next[0]], rows[1][at[1] + next[1]]);
        if (row < -size || row >= size) fail_index(node_, row, size);
        taps[count++] = {table + (row < 0 ? row + size : row) * columns,
                         weights[0][at[2] + next[2]] * weights[1][at[3] + next[3]]};
        if (count == taps.size()) combine({taps.data(), std::exchange(count, 0)}, columns, y);
      }
      for (std::size_t factor = 0; factor < factor_count; ++factor) at[factor] += sample_stride_[factor];
    }
    if (count > 0) combine({taps.data(), count}, columns, y);
    if (is_max_ && has_unused) std::transform(y, y + columns, y, [](float x) { return x < 0 ? 0 : x; });
  }

 private:
  template <class T>
  static std::array<const T*, 2> factors(const Arguments& arguments, std::size_t first) {
    return {static_cast<const T*>(arguments.inputs[first]), static_cast<const T*>(arguments.inputs[first + 1])};
  }

  [[nodiscard]] Offsets start_of(Index point) const {
    Offsets start{};
    for (std::size_t axis = points_.size(); axis-- > 0; point /= points_[axis]) {
      const Index position = point % points_[axis];
      for (std::size_t factor = 0; factor < factor_count; ++factor)
        start[factor] += position * point_strides_[axis][factor];
    }
    return start;
  }

  const ir::Node& node_;
  Shape table_;
  bool is_max_ = false;
  Shape points_;  // the axes that stay
  std::vector<Offsets> point_strides_;
  Index samples_ = 0;  // the first axis that is reduced, which may be long
  Offsets sample_stride_{};
  std::vector<Offsets> neighbours_;  // every position on the others
};

}  // namespace

KernelPtr make_gather_sum(const Resources& resources, const ir::Node& node) {
  return make_kernel("gather sum", [&](SymbolValues symbols) {
    const GatherSum sum(node, symbols);
    return make_launch([sum, split = sum.split(resources)](const Arguments& arguments) {
      split.run([&](Index begin, Index end, int /*slot*/) {
        for (Index point = begin; point < end; ++point) sum.run(arguments, point);
      });
    });
  });
}

}  // namespace propfan::cpu
