// Shape ranges.
#include "api/ranges.h"

#include <algorithm>
#include <set>

#include "api/guard.h"
#include "core/log.h"
#include "runtime/typical.h"

namespace propfan::api {
namespace {

constexpr std::int64_t default_first_size = 1;
constexpr std::int64_t default_other_size = 128;
/// A decoder widens a range in every step, so after this many widenings they are no longer notices.
constexpr int noticed_widenings = 4;

/// A dynamic axis of an input.
struct Axis {
  std::size_t input = 0;
  std::size_t index = 0;
  int symbol = 0;
  std::string name;
  std::optional<DimRange> range = {};
};

std::vector<Axis> dynamic_axes(const ir::Graph& graph) {
  std::vector<Axis> axes;
  for (std::size_t input = 0; input < graph.inputs().size(); ++input) {
    const ir::Port& port = graph.inputs()[input];
    for (std::size_t index = 0; index < port.value.shape().size(); ++index) {
      const Dim& dim = port.value.shape()[index];
      if (dim.is_constant()) continue;
      axes.push_back({input, index, dim.symbol_number(), index < port.dim_names.size() ? port.dim_names[index] : ""});
    }
  }
  return axes;
}

void check_order(const DimRange& range, const std::string& subject) {
  if (range.min >= 0 && range.min <= range.opt && range.opt <= range.max) return;
  fail(ErrorCode::invalid_argument, "the range of {} must have 0 <= min <= opt <= max, but it is {}:{}:{}", subject,
       range.min, range.opt, range.max);
}

void apply_shape(const ir::Graph& graph, const std::string& name, ShapeRange given, std::vector<Axis>& axes) {
  const std::size_t input = find_port(graph.inputs(), name, "input", ErrorCode::invalid_argument);
  const ir::Type& type = graph.inputs()[input].value.type();
  if (type.kind != ir::Type::Kind::tensor) return;
  if (given.min.empty()) given.min = given.opt;
  if (given.max.empty()) given.max = given.opt;
  for (const Shape* shape : {&given.min, &given.opt, &given.max}) {
    if (shape->size() != type.shape.size()) {
      fail(ErrorCode::invalid_argument, "input '{}' has rank {}, but the shape {} was given for it", name,
           type.shape.size(), to_string(*shape));
    }
    for (std::size_t index = 0; index < shape->size(); ++index) {
      if (!type.shape[index].is_constant() || type.shape[index].constant() == (*shape)[index]) continue;
      fail(ErrorCode::invalid_argument, "axis {} of input '{}' is always {}, but the shape {} was given for it", index,
           name, type.shape[index].constant(), to_string(*shape));
    }
  }
  for (Axis& axis : axes) {
    if (axis.input != input) continue;
    axis.range = {given.min[axis.index], given.opt[axis.index], given.max[axis.index]};
    check_order(*axis.range, text("axis {} of input '{}'", axis.index, name));
  }
}

void apply_dim(const std::string& name, const DimRange& range, std::vector<Axis>& axes) {
  if (name.empty() || std::ranges::count(axes, name, &Axis::name) == 0) {
    std::set<std::string> names;
    for (const Axis& axis : axes) {
      if (!axis.name.empty()) names.insert(text("'{}'", axis.name));
    }
    fail(ErrorCode::invalid_argument, "the model's inputs have no dynamic dimension named '{}'; {}", name,
         names.empty() ? "they name none" : "they have: " + join({names.begin(), names.end()}));
  }
  check_order(range, text("dimension '{}'", name));
  for (Axis& axis : axes) {
    if (axis.name == name && !axis.range) axis.range = range;
  }
}

/// Axes of one name are most likely equal.
void spread_by_name(std::vector<Axis>& axes) {
  for (Axis& axis : axes) {
    for (const Axis& other : axes) {
      if (!axis.range && !axis.name.empty() && other.name == axis.name) axis.range = other.range;
    }
  }
}

void fill_first_axes(std::vector<Axis>& axes, const DimRange& range) {
  for (Axis& axis : axes) {
    if (axis.index == 0 && !axis.range) axis.range = range;
  }
  spread_by_name(axes);
}

bool is_outside(const ShapeRange& range, const Shape& shape, std::size_t axis) {
  return shape[axis] < range.min[axis] || shape[axis] > range.max[axis];
}

}  // namespace

std::vector<ShapeRange> choose_ranges(const ir::Graph& graph, const BuildOptions& options) {
  if (options.max_batch_size < 0) {
    fail(ErrorCode::invalid_argument, "the maximum batch size must be positive, but it is {}", options.max_batch_size);
  }
  std::vector<Axis> axes = dynamic_axes(graph);
  for (const auto& [name, range] : options.shapes) apply_shape(graph, name, range, axes);
  for (const auto& [name, range] : options.dims) apply_dim(name, range, axes);
  spread_by_name(axes);
  if (options.max_batch_size > 0) fill_first_axes(axes, {1, options.max_batch_size, options.max_batch_size});

  std::vector<int> guessed;
  std::set<std::size_t> guessed_inputs;
  for (const Axis& axis : axes) {
    if (axis.range) continue;
    guessed.push_back(axis.symbol);
    guessed_inputs.insert(axis.input);
  }
  fill_first_axes(axes, {default_first_size, default_first_size, default_first_size});
  std::vector<std::int64_t> symbols(graph.symbol_count(), 1);
  for (const Axis& axis : axes) symbols[axis.symbol] = axis.range ? axis.range->opt : default_other_size;
  const runtime::Requirements requirements = runtime::input_requirements(graph);
  if (!runtime::satisfy(requirements, guessed, symbols) && guessed.empty()) {
    log_at(Severity::warning, "the model cannot take the shapes to tune for, so others are used: {}",
           runtime::first_unmet(requirements, symbols)->explain(symbols));
  }

  std::vector<ShapeRange> ranges;
  for (const ir::Port& port : graph.inputs()) {
    const Shape shape = evaluate(port.value.shape(), symbols);
    ranges.push_back({shape, shape, shape});
  }
  for (const Axis& axis : axes) {
    if (std::ranges::count(guessed, axis.symbol) != 0) continue;
    ranges[axis.input].min[axis.index] = axis.range->min;
    ranges[axis.input].max[axis.index] = axis.range->max;
  }

  std::vector<std::string> choices;
  for (const std::size_t input : guessed_inputs) {
    choices.push_back(text("{}={}", graph.inputs()[input].name, to_string(ranges[input].opt)));
  }
  constexpr std::size_t most_listed = 6;
  if (choices.size() > most_listed) {
    choices[most_listed - 1] = text("and {} more", choices.size() - most_listed + 1);
    choices.resize(most_listed);
  }
  if (!choices.empty()) log_at(Severity::notice, "tuning for {}, since not all sizes were given", join(choices));
  return ranges;
}

std::vector<std::int64_t> typical_symbols(const ir::Graph& graph, const std::vector<ShapeRange>& ranges) {
  std::vector<std::int64_t> symbols(graph.symbol_count(), 1);
  std::vector<int> all;
  for (const Axis& axis : dynamic_axes(graph)) {
    symbols[axis.symbol] = ranges[axis.input].opt[axis.index];
    all.push_back(axis.symbol);
  }
  runtime::satisfy(runtime::input_requirements(graph), all, symbols);
  return symbols;
}

std::vector<ShapeRange> Ranges::get() const {
  const std::scoped_lock lock(mutex_);
  return ranges_;
}

void Ranges::check(std::span<const runtime::Slot> inputs) const {
  // Strict ranges never change, so they need no lock.
  for (std::size_t i = 0; strict_ && i < inputs.size(); ++i) {
    const ShapeRange& range = ranges_[i];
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
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      ShapeRange& range = ranges_[i];
      bool widened = false;
      for (std::size_t axis = 0; inputs[i].kind == Value::Kind::tensor && axis < range.opt.size(); ++axis) {
        widened = widened || is_outside(range, inputs[i].shape, axis);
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
    if (widenings_ < noticed_widenings) {
      ++widenings_;
      severity = Severity::notice;
    }
  }
  // Outside the lock, since a logger may ask the engine for its ranges.
  log_at(severity, "{}{}", first, others == 0 ? "" : text(", and likewise for {} more", others));
}

}  // namespace propfan::api
