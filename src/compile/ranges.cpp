// Choosing the ranges of shapes from the options.
#include "compile/ranges.h"

#include <algorithm>
#include <set>

#include "compile/axis_formula.h"
#include "compile/default_sizes.h"
#include "core/log.h"
#include "ir/ports.h"
#include "passes/io_formats.h"
#include "runtime/typical.h"

namespace propfan::compile {
namespace {

constexpr std::int64_t default_first_size = 1;
constexpr std::int64_t default_other_size = 128;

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
  const std::size_t input = ir::find_port(graph.inputs(), name, "input", ErrorCode::invalid_argument);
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
    if (axis.input != input || axis.range) continue;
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

/// The extremes, and the most frequent shape. `examples` is not empty.
ShapeRange range_of(const std::vector<Shape>& examples) {
  ShapeRange range = {examples[0], examples[0], examples[0]};
  std::map<Shape, int> counts;
  for (const Shape& shape : examples) {
    // An empty tensor says nothing about what is fast.
    if (element_count(shape) != 0) ++counts[shape];
    if (counts[shape] > counts[range.opt]) range.opt = shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      range.min[axis] = std::min(range.min[axis], shape[axis]);
      range.max[axis] = std::max(range.max[axis], shape[axis]);
    }
  }
  return range;
}

void apply_samples(const ir::Graph& graph, const BuildOptions& options, std::vector<Axis>& axes) {
  constexpr ErrorCode code = ErrorCode::invalid_argument;
  std::map<std::size_t, std::vector<Shape>> examples;
  for (std::size_t number = 0; number < options.samples.size(); ++number) {
    for (const auto& [name, given] : options.samples[number]) {
      const std::size_t input = ir::find_port(graph.inputs(), name, "input", code);
      const ir::Type& type = graph.inputs()[input].value.type();
      if (type.kind != ir::Type::Kind::tensor) continue;
      const Shape shape = options.io.contains(name) ? passes::to_models_shape(given, options.io.at(name), type) : given;
      const auto fits = [](std::int64_t size, const Dim& dim) { return dim.is_constant() ? dim == size : size >= 0; };
      if (!std::ranges::equal(shape, type.shape, fits)) {
        fail(code, "sample {} has the shape {} for input '{}', which the model has as {}", number, to_string(given),
             name, to_string(type));
      }
      examples[input].push_back(shape);
    }
  }
  for (const auto& [input, shapes] : examples) {
    const ShapeRange range = range_of(shapes);
    for (Axis& axis : axes) {
      if (axis.input != input || axis.range || range.opt[axis.index] == 0) continue;
      axis.range = {range.min[axis.index], range.opt[axis.index], range.max[axis.index]};
    }
  }
  spread_by_name(axes);
}

std::vector<NamedAxis> name_axes(const std::vector<Axis>& axes) {
  std::map<std::size_t, int> lengths;  // by input
  for (const Axis& axis : axes) lengths[axis.input] += axis.index > 0 ? 1 : 0;
  std::vector<NamedAxis> named;
  named.reserve(axes.size());
  for (const Axis& axis : axes) named.push_back({axis.symbol, axis.name, !axis.range, lengths[axis.input] == 1});
  return named;
}

/// An axis whose tuned size follows the formula in its name gets the range that the formula gives.
void follow_formulas(const std::vector<Axis>& axes, const std::vector<NamedAxis>& named,
                     std::vector<ShapeRange>& ranges) {
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const auto at = [&](Shape ShapeRange::* end) {
      return evaluate_axis_formula(axes[i].name, [&](std::string_view name) {
        const auto other = std::ranges::find(axes, name, &Axis::name);
        return other == axes.end() ? std::nullopt : std::optional((ranges[other->input].*end)[other->index]);
      });
    };
    ShapeRange& range = ranges[axes[i].input];
    const std::int64_t size = range.opt[axes[i].index];
    if (!named[i].is_free || at(&ShapeRange::opt) != size) continue;
    std::tie(range.min[axes[i].index], range.max[axes[i].index]) =
        std::minmax({at(&ShapeRange::min).value_or(size), size, at(&ShapeRange::max).value_or(size)});
  }
}

std::vector<ShapeRange> choose_ranges(const ir::Graph& graph, const Profile& profile, const BuildOptions& options) {
  if (options.max_batch_size < 0) {
    fail(ErrorCode::invalid_argument, "the maximum batch size must be positive, but it is {}", options.max_batch_size);
  }
  std::vector<Axis> axes = dynamic_axes(graph);
  for (const Profile& stated : {profile, Profile{options.shapes, options.dims}}) {
    for (const auto& [name, range] : stated.shapes) apply_shape(graph, name, range, axes);
    for (const auto& [name, range] : stated.dims) apply_dim(name, range, axes);
    spread_by_name(axes);
  }
  if (options.max_batch_size > 0) fill_first_axes(axes, {1, options.max_batch_size, options.max_batch_size});
  apply_samples(graph, options, axes);

  const std::vector<NamedAxis> named = name_axes(axes);
  std::set<std::size_t> guessed_inputs;
  for (const Axis& axis : axes) {
    if (!axis.range) guessed_inputs.insert(axis.input);
  }
  fill_first_axes(axes, {default_first_size, default_first_size, default_first_size});
  std::vector<std::int64_t> symbols(graph.symbol_count(), 1);
  for (const Axis& axis : axes) symbols[axis.symbol] = axis.range ? axis.range->opt : default_other_size;
  const runtime::Requirements requirements = runtime::input_requirements(graph);
  if (!find_sizes(requirements, named, symbols) && guessed_inputs.empty()) {
    log_at(Severity::warning, "the model cannot take the shapes to tune for, so others are used: {}",
           runtime::first_unmet(requirements, symbols)->explain(symbols));
  }

  std::vector<ShapeRange> ranges;
  for (const ir::Port& port : graph.inputs()) {
    const Shape shape = evaluate(port.value.shape(), symbols);
    ranges.push_back({shape, shape, shape});
  }
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (named[i].is_free) continue;
    const Axis& axis = axes[i];
    ranges[axis.input].min[axis.index] = axis.range->min;
    ranges[axis.input].max[axis.index] = axis.range->max;
  }

  follow_formulas(axes, named, ranges);

  std::vector<std::string> choices;
  for (const std::size_t input : guessed_inputs) {
    choices.push_back(text("{}={}", graph.inputs()[input].name, to_string(ranges[input].opt)));
  }
  constexpr std::size_t most_listed = 6;
  if (choices.size() > most_listed) {
    choices[most_listed - 1] = text("and {} more", choices.size() - most_listed + 1);
    choices.resize(most_listed);
  }
  if (!choices.empty()) log_at(Severity::info, "tuning for {}, since not all sizes were given", join(choices));
  return ranges;
}

}  // namespace

Profiles choose_profiles(const ir::Graph& graph, const BuildOptions& options) {
  Profiles profiles;
  for (const Profile& profile : options.profiles.empty() ? std::vector<Profile>(1) : options.profiles) {
    std::vector<ShapeRange>& ranges = profiles.emplace_back(choose_ranges(graph, profile, options));
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const ir::Port& port = graph.inputs()[i];
      if (!options.io.contains(port.name)) continue;
      for (Shape* shape : {&ranges[i].min, &ranges[i].opt, &ranges[i].max}) {
        *shape = passes::to_callers_shape(*shape, options.io.at(port.name), port.value.type());
      }
    }
  }
  return profiles;
}

runtime::TunedSizes tuned_sizes(const ir::Graph& graph, const std::vector<ShapeRange>& ranges, const DataSizes& data) {
  std::vector<std::int64_t> typical(graph.symbol_count(), 1);
  std::vector<std::int64_t> low(graph.symbol_count(), -1);
  std::vector<std::int64_t> high = low;
  std::vector<int> all;
  for (const Axis& axis : dynamic_axes(graph)) {
    low[axis.symbol] = ranges[axis.input].min[axis.index];
    typical[axis.symbol] = ranges[axis.input].opt[axis.index];
    high[axis.symbol] = ranges[axis.input].max[axis.index];
    all.push_back(axis.symbol);
  }
  runtime::satisfy(runtime::input_requirements(graph), all, typical);
  std::vector<int> stated = data.fill_typical(typical);
  return {std::move(typical), std::move(low), std::move(high), std::move(stated)};
}

}  // namespace propfan::compile
