// The primitives and composites that work along axes. Each moves those axes last, and then loops over rows.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "eval/copy.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

/// The first input as rows, with some axes moved to the end and merged. Rows are widened a few at a time, since all
/// of them could take eight times the tensor's memory.
class AxesLast {
 public:
  AxesLast(const Call& call, const ir::Ints& axes) : call_(call), type_(call.input_type(0)), data_(call.inputs[0]) {
    const Shape shape = call.input_shape(0);
    Shape order;
    for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const bool moves = std::ranges::find(axes, axis) != axes.end();
      (moves ? length_ : count_) *= shape[axis];
      if (!moves) order.push_back(axis);
    }
    order.insert(order.end(), axes.begin(), axes.end());
    if (std::ranges::is_sorted(order)) return;
    Shape moved_shape;
    way_back_.resize(order.size());
    for (std::int64_t axis = 0; axis < std::ssize(order); ++axis) {
      way_back_[order[axis]] = axis;
      moved_shape.push_back(shape[order[axis]]);
    }
    moved_ = Tensor(type_, moved_shape);
    copy_transposed(type_, shape, order, data_, moved_.data());
    data_ = moved_.data();
  }

  /// Calls `visit(index, row)` for each row, and writes what that leaves in them to `to` unless it is null.
  template <class T, class Visit>
  void each(const Visit& visit, void* to = nullptr) const {
    const std::int64_t together = std::max<std::int64_t>(4096 / std::max<std::int64_t>(length_, 1), 1);
    for (std::int64_t first = 0; first < count_; first += together) {
      const std::int64_t rows = std::min(together, count_ - first);
      std::vector<T> values = load<T>(element_at(data_, type_, first * length_), type_, rows * length_);
      for (std::int64_t row = 0; row < rows; ++row)
        visit(first + row, std::span(values).subspan(row * length_, length_));
      if (to == nullptr) continue;
      convert(values.data(), type_of<T>, element_at(to, type_, first * length_), type_, std::ssize(values), false);
    }
  }

  /// Lets `change(row)` make each row of the output, which has the axes where they were.
  template <class T, class Change>
  void transform(const Change& change) const {
    void* const output = call_.outputs[0];
    each<T>([&](std::int64_t, std::span<T> row) { change(row); }, way_back_.empty() ? output : moved_.data());
    if (!way_back_.empty()) copy_transposed(type_, moved_.shape(), way_back_, moved_.data(), output);
  }

 private:
  const Call& call_;
  DataType type_;
  const void* data_;
  Tensor moved_;
  Shape way_back_;  // empty if no axis moves
  std::int64_t count_ = 1;
  std::int64_t length_ = 1;
};

}  // namespace

void reduce(const Call& call) {
  with_wide_type(call.input_type(0), [&]<class T>(T) {
    const Combiner<T> combiner(call);
    std::vector<T> result(element_count(call.output_shape()));
    AxesLast(call, call.attributes().ints("axes")).each<T>([&](std::int64_t index, std::span<T> row) {
      const T total = std::accumulate(row.begin(), row.end(), combiner.identity, combiner.combine);
      result[index] = combiner.finish(total, std::ssize(row));
    });
    store(call, result);
  });
}

void arg_reduce(const Call& call) {
  const bool largest = call.attributes().text("op") == "max";
  const bool last = call.attributes().flag("last");
  with_wide_type(call.input_type(0), [&]<class T>(T) {
    const auto beats = [&](T a, T b) { return (largest ? a > b : a < b) || (scalar::is_nan(a) && !scalar::is_nan(b)); };
    AxesLast(call, {call.attributes().integer("axis")}).each<T>([&](std::int64_t index, std::span<T> row) {
      std::int64_t best = 0;
      for (std::int64_t place = 1; place < std::ssize(row); ++place) {
        if (last ? !beats(row[best], row[place]) : beats(row[place], row[best])) best = place;
      }
      static_cast<std::int64_t*>(call.outputs[0])[index] = best;
    });
  });
}

void prefix_scan(const Call& call) {
  with_wide_type(call.input_type(0), [&]<class T>(T) {
    const Combiner<T> combiner(call);
    AxesLast(call, {call.attributes().integer("axis")}).transform<T>([&](std::span<T> row) {
      std::partial_sum(row.begin(), row.end(), row.begin(), combiner.combine);
    });
  });
}

void norm(const Call& call) {
  const std::vector<double> scale = load<double>(call, 1);
  const std::vector<double> bias = load<double>(call, 2);
  const double epsilon = call.attributes().real("epsilon");
  const bool centre = call.attributes().flag("centre");
  AxesLast(call, {call.node.inputs[0].rank() - 1}).transform<double>([&](std::span<double> row) {
    const auto length = static_cast<double>(row.size());
    const double mean = centre ? std::accumulate(row.begin(), row.end(), 0.0) / length : 0;
    for (double& value : row) value -= mean;
    const double deviation = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / length + epsilon);
    for (std::size_t place = 0; place < row.size(); ++place) {
      row[place] = row[place] / deviation * (scale.empty() ? 1 : scale[place]) + (bias.empty() ? 0 : bias[place]);
    }
  });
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
  AxesLast(call, {call.attributes().integer("axis")}).transform<double>([&](std::span<double> row) {
    softmax_row(row, log);
  });
}

}  // namespace propfan::eval
