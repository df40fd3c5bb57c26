// The primitives and composites that work along axes. Each moves those axes last, and then loops over rows.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "eval/copy.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

/// The first input, with some axes moved to the end and merged.
template <class T>
class AxesLast {
 public:
  AxesLast(const Call& call, const ir::Ints& axes) : call_(call), values_(load<T>(call, 0)) {
    const Shape shape = call.input_shape(0);
    Shape order;
    for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const bool moves = std::ranges::find(axes, axis) != axes.end();
      (moves ? length_ : count_) *= shape[axis];
      if (!moves) order.push_back(axis);
    }
    order.insert(order.end(), axes.begin(), axes.end());
    way_back_.resize(order.size());
    for (std::int64_t axis = 0; axis < std::ssize(order); ++axis) {
      way_back_[order[axis]] = axis;
      shape_.push_back(shape[order[axis]]);
    }
    permute(shape, order);
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  std::span<T> operator[](std::int64_t row) { return std::span(values_).subspan(row * length_, length_); }

  /// Writes the rows to the output, with the axes where they were.
  void store_back() {
    permute(shape_, way_back_);
    store(call_, values_);
  }

 private:
  void permute(const Shape& shape, const Shape& order) {
    if (std::ranges::is_sorted(order)) return;
    std::vector<T> moved(values_.size());
    copy_transposed(type_of<T>, shape, order, values_.data(), moved.data());
    values_ = std::move(moved);
  }

  const Call& call_;
  std::vector<T> values_;
  Shape shape_;
  Shape way_back_;
  std::int64_t count_ = 1;
  std::int64_t length_ = 1;
};

}  // namespace

void reduce(const Call& call) {
  with_wide_type(call.input_type(0), [&]<class T>(T) {
    const Combiner<T> combiner(call);
    AxesLast<T> rows(call, call.attributes().ints("axes"));
    std::vector<T> result(rows.count());
    for (std::int64_t index = 0; index < rows.count(); ++index) {
      const std::span<T> row = rows[index];
      const T total = std::accumulate(row.begin(), row.end(), combiner.identity, combiner.combine);
      result[index] = combiner.finish(total, std::ssize(row));
    }
    store(call, result);
  });
}

void arg_reduce(const Call& call) {
  const bool largest = call.attributes().text("op") == "max";
  const bool last = call.attributes().flag("last");
  with_wide_type(call.input_type(0), [&]<class T>(T) {
    const auto beats = [&](T a, T b) { return (largest ? a > b : a < b) || (scalar::is_nan(a) && !scalar::is_nan(b)); };
    AxesLast<T> rows(call, {call.attributes().integer("axis")});
    for (std::int64_t index = 0; index < rows.count(); ++index) {
      const std::span<T> row = rows[index];
      std::int64_t best = 0;
      for (std::int64_t place = 1; place < std::ssize(row); ++place) {
        if (last ? !beats(row[best], row[place]) : beats(row[place], row[best])) best = place;
      }
      static_cast<std::int64_t*>(call.outputs[0])[index] = best;
    }
  });
}

void prefix_scan(const Call& call) {
  with_wide_type(call.input_type(0), [&]<class T>(T) {
    const Combiner<T> combiner(call);
    AxesLast<T> rows(call, {call.attributes().integer("axis")});
    for (std::int64_t index = 0; index < rows.count(); ++index) {
      const std::span<T> row = rows[index];
      std::partial_sum(row.begin(), row.end(), row.begin(), combiner.combine);
    }
    rows.store_back();
  });
}

void norm(const Call& call) {
  const std::vector<double> scale = load<double>(call, 1);
  const std::vector<double> bias = load<double>(call, 2);
  const double epsilon = call.attributes().real("epsilon");
  const bool centre = call.attributes().flag("centre");
  AxesLast<double> rows(call, {call.node.inputs[0].rank() - 1});
  for (std::int64_t index = 0; index < rows.count(); ++index) {
    const std::span<double> row = rows[index];
    const auto length = static_cast<double>(row.size());
    const double mean = centre ? std::accumulate(row.begin(), row.end(), 0.0) / length : 0;
    for (double& value : row) value -= mean;
    const double deviation = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / length + epsilon);
    for (std::size_t place = 0; place < row.size(); ++place) {
      row[place] = row[place] / deviation * (scale.empty() ? 1 : scale[place]) + (bias.empty() ? 0 : bias[place]);
    }
  }
  rows.store_back();
}

void softmax_row(std::span<double> row, bool log) {
  const double largest = std::accumulate(row.begin(), row.end(), -HUGE_VAL, scalar::max<double>);
  double total = 0;
  for (double& value : row) {
    const double power = std::exp(value - largest);
    total += power;
    value = log ? value - largest : power;
  }
  const double log_total = std::log(total);
  for (double& value : row) value = log ? value - log_total : value / total;
}

void softmax(const Call& call) {
  const bool log = call.attributes().flag("log");
  AxesLast<double> rows(call, {call.attributes().integer("axis")});
  for (std::int64_t index = 0; index < rows.count(); ++index) softmax_row(rows[index], log);
  rows.store_back();
}

}  // namespace propfan::eval
