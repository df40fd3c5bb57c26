// Refusing inputs outside the ranges, or widening the ranges for them.
#include <algorithm>

#include "compile/ranges.h"
#include "core/log.h"
#include "core/types.h"

namespace propfan::compile {
namespace {

/// A decoder widens a range in every step, so after this many widenings they are no longer notices.
constexpr int noticed_widenings = 4;

bool is_outside(const ShapeRange& range, const Shape& shape, std::size_t axis) {
  return shape[axis] < range.min[axis] || shape[axis] > range.max[axis];
}

/// A single size is a default or an example, and promises nothing about others.
bool leaves_a_stated_range(const ShapeRange& range, const Shape& shape, std::size_t axis) {
  return range.min[axis] < range.max[axis] && is_outside(range, shape, axis);
}

}  // namespace

Ranges::Ranges(const ir::Graph& graph, Profiles profiles, ValueRanges values, bool strict)
    : graph_(graph),
      profiles_(std::move(profiles)),
      first_profiles_(profiles_),
      values_(std::move(values)),
      strict_(strict) {}

Profiles Ranges::profiles() const {
  const std::scoped_lock lock(mutex_);
  return profiles_;
}

ValueRanges Ranges::values() const {
  const std::scoped_lock lock(mutex_);
  return values_;
}

std::size_t Ranges::nearest(std::span<const runtime::Slot> inputs) const {
  if (profiles_.size() == 1) return 0;
  const auto distance = [&](const std::vector<ShapeRange>& ranges) {
    std::pair<double, double> total;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].kind != Value::Kind::tensor) continue;
      const auto [outside, away] = runtime::distance(inputs[i].shape, ranges[i].min, ranges[i].opt, ranges[i].max);
      total = {total.first + outside, total.second + away};
    }
    return total;
  };
  return std::ranges::min_element(profiles_, {}, distance) - profiles_.begin();
}

Severity Ranges::count_widening() {
  if (widenings_ == noticed_widenings) return Severity::info;
  ++widenings_;
  return Severity::notice;
}

void Ranges::admit_values(const std::string& input, const TensorView& tensor) {
  const Tensor dense = tensor.is_contiguous() ? Tensor() : Tensor::copy_of(tensor);
  const auto* data = static_cast<const std::byte*>(tensor.is_contiguous() ? tensor.data : dense.data());
  std::unique_lock lock(mutex_);
  ShapeRange& range = values_.at(input);
  bool widened = false;
  for (std::size_t i = 0; i < range.opt.size(); ++i) {
    std::int64_t value = 0;
    convert(data + (i * size_of(tensor.type)), tensor.type, &value, DataType::int64, 1);
    if (value >= range.min[i] && value <= range.max[i]) continue;
    if (strict_) {
      fail(ErrorCode::invalid_input,
           "element {} of input '{}' is {}, outside the range {} to {} that the engine is tuned for; build it with a "
           "wider range, or turn strict shapes off",
           i, input, value, range.min[i], range.max[i]);
    }
    range.min[i] = std::min(range.min[i], value);
    range.max[i] = std::max(range.max[i], value);
    widened = true;
  }
  if (!widened) return;
  const ShapeRange wider = range;
  const Severity severity = count_widening();
  lock.unlock();
  log_at(severity,
         "the values of input '{}' are outside the range that the engine is tuned for; widening it to {}:{}:{}", input,
         to_string(wider.min), to_string(wider.opt), to_string(wider.max));
}

void Ranges::check(std::span<const runtime::Slot> inputs) const {
  if (!strict_) return;
  // Strict ranges never change, so they need no lock.
  const std::vector<ShapeRange>& ranges = profiles_[nearest(inputs)];
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ShapeRange& range = ranges[i];
    for (std::size_t axis = 0; inputs[i].kind == Value::Kind::tensor && axis < range.opt.size(); ++axis) {
      if (!is_outside(range, inputs[i].shape, axis)) continue;
      fail(ErrorCode::invalid_input,
           "input '{}' of shape {} has size {} on axis {}, outside the range {} to {} that the engine is tuned for; "
           "build it with a wider range, or turn strict shapes off",
           graph_.inputs()[i].name, to_string(inputs[i].shape), inputs[i].shape[axis], axis, range.min[axis],
           range.max[axis]);
    }
  }
}

void Ranges::widen(std::span<const runtime::Slot> inputs) {
  if (strict_) return;
  std::string first;
  std::size_t others = 0;
  Severity severity = Severity::info;
  {
    const std::scoped_lock lock(mutex_);
    const std::size_t profile = nearest(inputs);
    bool is_news = false;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      ShapeRange& range = profiles_[profile][i];
      bool widened = false;
      for (std::size_t axis = 0; inputs[i].kind == Value::Kind::tensor && axis < range.opt.size(); ++axis) {
        if (!is_outside(range, inputs[i].shape, axis)) continue;
        widened = true;
        is_news = is_news || leaves_a_stated_range(first_profiles_[profile][i], inputs[i].shape, axis);
        range.min[axis] = std::min(range.min[axis], inputs[i].shape[axis]);
        range.max[axis] = std::max(range.max[axis], inputs[i].shape[axis]);
      }
      if (widened && !first.empty()) ++others;
      if (!widened || !first.empty()) continue;
      first = text("input '{}' of shape {} is outside the range that the engine is tuned for; widening it to {}:{}:{}",
                   graph_.inputs()[i].name, to_string(inputs[i].shape), to_string(range.min), to_string(range.opt),
                   to_string(range.max));
    }
    if (first.empty()) return;
    if (is_news) severity = count_widening();
  }
  // Outside the lock, since a logger may ask the engine for its ranges.
  log_at(severity, "{}{}", first, others == 0 ? "" : text(", and likewise for {} more", others));
}

}  // namespace propfan::compile
