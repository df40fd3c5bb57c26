// Writes each IoFormat as nodes after an input or before an output.
#include "passes/io_formats.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::passes {
namespace {

using ir::Expr;
using ir::Scalar;

constexpr ErrorCode code = ErrorCode::invalid_argument;

bool is_wide_float(DataType type) { return is_float(type) && bit_width(type) >= 16; }
bool is_pixel(DataType type) { return is_integer(type) && (bit_width(type) == 8 || bit_width(type) == 16); }
bool is_affine(const IoFormat& format) {
  return format.scale != 1 || !format.mean.empty() || !format.deviation.empty();
}

DataType callers_type(const IoFormat& format, const ir::Type& models) {
  return format.type == DataType::undefined ? models.element : format.type;
}

/// Axis 1, unless the model has its few channels last itself.
std::size_t channel_axis(const IoFormat& format, const Dims& shape) {
  const auto few = [](const Dim& size) { return size.is_constant() && size.constant() <= 4; };
  if (format.channels_last || format.channel_block != 0) return 1;
  return !few(shape[1]) && few(shape.back()) ? shape.size() - 1 : 1;
}

template <class T>
std::vector<T> in_callers_order(std::vector<T> axes, const IoFormat& format) {
  if (format.channels_last && axes.size() > 2) std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
  return axes;
}

std::int64_t block_count(const IoFormat& format, const Dims& models) {
  return (models[1].constant() + format.channel_block - 1) / format.channel_block;
}

/// Channels that come last stay one axis, which is only filled up to whole blocks.
template <class T>
std::vector<T> in_blocks(std::vector<T> axes, const IoFormat& format, const Dims& models) {
  if (format.channel_block == 0) return axes;
  if (format.channels_last) {
    axes.back() = block_count(format, models) * format.channel_block;
    return axes;
  }
  axes[1] = block_count(format, models);
  axes.emplace_back(format.channel_block);
  return axes;
}

/// The axes that make a row: width, and channels if they come last.
std::size_t row_axes(const IoFormat& format) { return format.channels_last ? 2 : 1; }

template <class T>
std::vector<T> with_pitch(std::vector<T> axes, const IoFormat& format, T row) {
  if (format.row_pitch == 0) return axes;
  axes.resize(axes.size() - row_axes(format));
  axes.push_back(std::move(row));
  return axes;
}

std::int64_t pitch_elements(const IoFormat& format, const ir::Type& models) {
  return format.row_pitch / static_cast<std::int64_t>(size_of(callers_type(format, models)));
}

void check_types(const IoFormat& format, DataType models, bool is_input) {
  const DataType type = format.type;
  if (is_affine(format) && !is_wide_float(models)) {
    fail(code, "a scale, mean or std needs a floating-point tensor, but it is {}", models);
  }
  if (type == DataType::undefined || type == models) return;
  if (is_wide_float(models) && (is_wide_float(type) || is_pixel(type))) return;
  if (is_wide_float(models)) fail(code, "expected a float of 16 bits or more, or an integer of 8 or 16, got {}", type);
  const bool widens =
      is_integer(type) && bit_width(type) >= 8 && bit_width(type) < bit_width(models) && is_signed_integer(models);
  if (!is_input || !widens) {
    fail(code,
         "it is {} and cannot be {}: only floating-point tensors can change their type, and signed inputs to a "
         "narrower integer",
         models, type);
  }
}

void check_channels(const IoFormat& format, const Dims& shape) {
  const auto is_usable = [](double number) { return std::isfinite(number) && number != 0; };
  if (!is_usable(format.scale) || !std::ranges::all_of(format.deviation, is_usable) ||
      !std::ranges::all_of(format.mean, [](double number) { return std::isfinite(number); })) {
    fail(code, "scale, mean and std must be finite, and scale and std must not be 0");
  }
  const bool by_channel = format.bgr || format.mean.size() > 1 || format.deviation.size() > 1;
  if (format.channels_last && shape.size() < 3)
    fail(code, "layout:nhwc needs 3 axes or more, but it has {}", shape.size());
  if (!by_channel) return;
  if (shape.size() < 2) fail(code, "it has no axis of channels");
  const std::size_t axis = channel_axis(format, shape);
  if (!shape[axis].is_constant()) fail(code, "its number of channels, on axis {}, is not fixed", axis);
  const std::int64_t channels = shape[axis].constant();
  if (format.bgr && channels != 3) fail(code, "order:bgr needs 3 channels, but axis {} has {}", axis, channels);
  for (const auto* numbers : {&format.mean, &format.deviation}) {
    if (numbers->size() <= 1 || std::ssize(*numbers) == channels) continue;
    fail(code, "axis {} has {} channels, but {} numbers were given for them", axis, channels, numbers->size());
  }
}

void check_blocks(const IoFormat& format, const Dims& shape) {
  constexpr std::int64_t largest_block = 64;
  if (format.channel_block == 0) return;
  if (format.channel_block < 2 || format.channel_block > largest_block) {
    fail(code, "a block has 2 to {} channels, not {}", largest_block, format.channel_block);
  }
  if (format.row_pitch != 0) fail(code, "blocks of channels exclude a pitch");
  if (shape.size() < 3) fail(code, "blocks of channels need 3 axes or more, but it has {}", shape.size());
  if (!shape[1].is_constant()) fail(code, "its number of channels, on axis 1, is not fixed");
}

void check_pitch(const IoFormat& format, const ir::Type& models, bool is_input) {
  if (format.row_pitch == 0) return;
  if (!is_input) fail(code, "only an input can have a pitch");
  const Dims shape = in_callers_order(models.shape, format);
  const Dim row = shape.size() > row_axes(format) ? product(std::span(shape).last(row_axes(format))) : Dim::symbol(0);
  if (!row.is_constant()) fail(code, "a pitch needs rows of a fixed length; pass a tensor with strides instead");
  const auto element = static_cast<std::int64_t>(size_of(callers_type(format, models)));
  if (format.row_pitch % element != 0 || format.row_pitch / element < row.constant()) {
    fail(code, "the pitch must be a multiple of {} and at least a row's {} bytes, but it is {}", element,
         row.constant() * element, format.row_pitch);
  }
}

void check_format(const ir::Graph& graph, const std::string& name, const IoFormat& format) {
  std::vector<std::string> names;
  bool found = false;
  for (const auto* ports : {&graph.inputs(), &graph.outputs()}) {
    for (const ir::Port& port : *ports) {
      names.push_back(text("'{}'", port.name));
      if (port.name != name) continue;
      found = true;
      const ir::Type& type = port.value.type();
      try {
        if (!type.is_tensor()) fail(code, "it is {}, and not a tensor of known rank", to_string(type));
        check_types(format, type.element, ports == &graph.inputs());
        check_blocks(format, type.shape);
        check_channels(format, type.shape);
        check_pitch(format, type, ports == &graph.inputs());
      } catch (const Error& error) {
        fail(code, "cannot change the format of '{}' to {}: {}", name, to_string(format), error.what());
      }
    }
  }
  if (!found) fail(code, "cannot change the format of '{}': the model's inputs and outputs are {}", name, join(names));
}

/// `x * factor + offset` by channel: from the caller's numbers to the model's, or the inverse.
Expr apply_affine(Expr x, const IoFormat& format, bool inverse) {
  if (!is_affine(format)) return x;
  const std::size_t count = std::max({format.mean.size(), format.deviation.size(), std::size_t{1}});
  std::vector<double> factors;
  std::vector<double> offsets;
  for (std::size_t i = 0; i < count; ++i) {
    const double mean = format.mean.empty() ? 0 : format.mean[i % format.mean.size()];
    const double deviation = format.deviation.empty() ? 1 : format.deviation[i % format.deviation.size()];
    factors.push_back(format.scale / deviation);
    offsets.push_back(inverse ? mean / format.scale : -mean / deviation);
  }
  Shape shape(x.shape().size(), 1);
  if (count > 1) shape[channel_axis(format, x.shape())] = static_cast<std::int64_t>(count);
  // With a division, rounding to 8 bits is spelled as quantisation is, and fuses like it.
  x = ir::map(inverse ? Scalar::div : Scalar::mul, x,
              ir::constant(x.graph(), make_tensor(x.element(), shape, factors)));
  return format.mean.empty() ? x : x + ir::constant(x.graph(), make_tensor(x.element(), shape, offsets));
}

Expr in_other_order(Expr x, const IoFormat& format) {
  return format.bgr ? ir::reverse(x, static_cast<std::int64_t>(channel_axis(format, x.shape()))) : x;
}

DataType working_type(DataType models) { return is_wide_float(models) ? compute_type(models) : models; }

// Both go by way of channels last, which is what a convolution beside them wants.

Expr from_blocks(Expr x, const IoFormat& format, const Dim& channels) {
  if (!format.channels_last) {
    x = ir::move_axis(x, 1, -2);
    Dims shape(x.shape().begin(), x.shape().end() - 1);
    shape.back() = x.dim(-2) * x.dim(-1);
    x = ir::reshape(x, shape);
  }
  return ir::move_axis(ir::slice_axis(x, -1, 0, channels), -1, 1);
}

Expr to_blocks(Expr x, const IoFormat& format) {
  const std::int64_t count = block_count(format, x.shape());
  x = ir::move_axis(x, 1, -1);
  Dims shape = x.shape();
  Dims after(shape.size());
  after.back() = count * format.channel_block - shape.back();
  x = ir::pad(x, Dims(after.size()), after);
  if (format.channels_last) return x;
  shape.back() = count;
  shape.emplace_back(format.channel_block);
  return ir::move_axis(ir::reshape(x, shape), -2, 1);
}

Expr convert_input(ir::Graph& graph, const ir::Port& port, const IoFormat& format, DataType type) {
  const ir::Type& models = port.value.type();
  const Dims dense = in_blocks(in_callers_order(models.shape, format), format, models.shape);
  std::vector<std::string> names = port.dim_names;
  names.resize(dense.size());
  Expr x = graph.add_input(port.name, {type, with_pitch(dense, format, Dim(pitch_elements(format, models)))},
                           with_pitch(in_callers_order(names, format), format, std::string()));
  if (format.row_pitch != 0) {
    x = ir::reshape(ir::slice_axis(x, -1, 0, product(std::span(dense).last(row_axes(format)))), dense);
  }
  if (format.channel_block != 0) {
    x = from_blocks(x, format, models.shape[1]);
  } else if (format.channels_last) {
    x = ir::move_axis(x, -1, 1);
  }
  x = in_other_order(x, format);
  if (is_affine(format)) x = apply_affine(ir::cast(x, working_type(models.element)), format, false);
  return ir::cast(x, models.element);
}

Expr convert_output(Expr x, const IoFormat& format, DataType type) {
  const bool rounds = is_float(x.element()) && is_integer(type);
  if (rounds || is_affine(format)) x = apply_affine(ir::cast(x, working_type(x.element())), format, true);
  if (rounds) {
    const double span = std::ldexp(1, bit_width(type));
    const double lowest = is_signed_integer(type) ? -span / 2 : 0;
    x = ir::map(Scalar::min, ir::map(Scalar::max, ir::map(Scalar::round, x), lowest), lowest + span - 1);
  }
  x = in_other_order(ir::cast(x, type), format);
  if (format.channel_block != 0) return to_blocks(x, format);
  return format.channels_last ? ir::move_axis(x, 1, -1) : x;
}

}  // namespace

Converted convert_io(ir::GraphPtr graph, const std::map<std::string, IoFormat>& formats) {
  if (formats.empty()) return {std::move(graph), {}};
  for (const auto& [name, format] : formats) check_format(*graph, name, format);
  Converted result;
  const auto type_of = [&](const ir::Port& port) {
    const IoFormat& format = formats.at(port.name);
    if (!is_wide_float(format.type) || is_affine(format)) return callers_type(format, port.value.type());
    result.float_types[port.name] = format.type;
    return port.value.element();
  };
  const ir::Rule rule = [&](ir::Rewriter& rewriter, const ir::Node& node) {
    if (node.op != ir::Op::Input) return ir::Exprs{};
    const ir::Port& port = graph->inputs().at(node.attributes.integer("index"));
    if (!formats.contains(port.name)) return ir::Exprs{};
    return ir::Exprs{convert_input(rewriter.graph(), port, formats.at(port.name), type_of(port))};
  };
  const auto output = [&](const ir::Port& port, Expr value) {
    return formats.contains(port.name) ? convert_output(value, formats.at(port.name), type_of(port)) : value;
  };
  result.graph = ir::rewrite(*graph, {.rule = rule, .output = output});
  return result;
}

Shape to_callers_shape(Shape shape, const IoFormat& format, const ir::Type& models) {
  shape = in_blocks(in_callers_order(std::move(shape), format), format, models.shape);
  return with_pitch(std::move(shape), format, pitch_elements(format, models));
}

Shape to_models_shape(Shape shape, const IoFormat& format, const ir::Type& models) {
  const Dims dense = in_blocks(in_callers_order(models.shape, format), format, models.shape);
  if (shape.size() != with_pitch(dense, format, Dim()).size()) return shape;
  const bool has_blocks = format.channel_block != 0 && dense.back() == shape.back();
  if (has_blocks && format.channels_last) {
    shape.back() = models.shape[1].constant();
  } else if (has_blocks && dense[1] == shape[1]) {
    shape.pop_back();
    shape[1] = models.shape[1].constant();
  }
  if (format.row_pitch != 0) {
    shape.pop_back();
    for (const Dim& size : std::span(dense).last(row_axes(format))) shape.push_back(size.constant());
  }
  if (format.channels_last) std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

}  // namespace propfan::passes
