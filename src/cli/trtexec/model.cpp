// Turns what trtexec's flags mean to TensorRT into BuildOptions.
#include "cli/trtexec/model.h"

#include <propfan/calibration.h>

#include <algorithm>
#include <cmath>

#include "cli/console.h"
#include "cli/model.h"
#include "cli/numbers.h"

namespace propfan::cli::trtexec {
namespace {

bool fits(std::string_view pattern, std::string_view name) {
  const std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  return name.size() + 1 >= pattern.size() && name.starts_with(pattern.substr(0, star)) &&
         name.ends_with(pattern.substr(star + 1));
}

/// By the inputs' own names. An exact name beats a pattern.
template <class T>
std::map<std::string, T> expand(const std::map<std::string, T>& given, const std::vector<Port>& ports) {
  std::map<std::string, T> expanded;
  for (const auto& [pattern, value] : given) {
    bool found = false;
    for (const Port& port : ports) {
      if (!fits(pattern, port.name)) continue;
      found = true;
      if (pattern == port.name || !expanded.contains(port.name)) expanded[port.name] = value;
    }
    if (!found) refuse("the model has no input '{}'; its inputs are {}", pattern, list_names(ports));
  }
  return expanded;
}

/// For an input that holds sizes, trtexec's "shapes" are its values.
bool gives_values(const Port& port, const Shape& given) {
  if (!is_integer(port.type) || !port.shape || port.shape->size() > 1 || given == *port.shape) return false;
  return std::ssize(given) == (port.shape->empty() ? 1 : port.shape->front());
}

/// A missing `opt` is `max`, else `min`; a missing end is `opt`.
std::map<std::string, ShapeRange> ranges_of(const ProfileFlags& profile, const std::vector<Port>& ports) {
  std::map<std::string, ShapeRange> ranges;
  const Shapes min = expand(profile.min, ports);
  const Shapes max = expand(profile.max, ports);
  for (const Shapes& shapes : {min, max, expand(profile.opt, ports)}) {
    for (const auto& [name, opt] : shapes) {
      ranges[name] = {min.contains(name) ? min.at(name) : opt, opt, max.contains(name) ? max.at(name) : opt};
    }
  }
  return ranges;
}

bool has_dynamic_batch(const Port& port) { return port.shape && !port.shape->empty() && port.shape->front() < 0; }

/// The shapes to run also stand for the inputs that a profile leaves out.
void set_shapes(const Flags& flags, const std::vector<Port>& ports, BuildOptions& options) {
  const auto add = [&](const ProfileFlags& given, std::map<std::string, ShapeRange>& shapes) {
    for (const auto& [name, range] : ranges_of(given, ports)) {
      const bool values = gives_values(*std::ranges::find(ports, name, &Port::name), range.opt);
      (values ? options.values : shapes).emplace(name, range);
    }
  };
  for (const auto& [index, given] : flags.profiles) {
    if (index != std::ssize(options.profiles)) refuse("--profile={} has no shapes", options.profiles.size());
    add(given, options.profiles.emplace_back().shapes);
  }
  add({{}, flags.shapes, {}}, options.shapes);
  options.max_batch_size = std::max(flags.max_batch, flags.batch);
  if (options.max_batch_size > 0 && std::ranges::none_of(ports, has_dynamic_batch)) {
    notice("--maxBatch and --batch have no effect: no input has a dynamic first axis");
  }
}

void set_formats(const char* flag, const std::vector<IoFormat>& formats, const std::vector<Port>& ports,
                 BuildOptions& options) {
  if (formats.empty()) return;
  if (formats.size() != 1 && formats.size() != ports.size()) {
    refuse("{}: expected one format for all of {}, or one for each, got {}", flag, list_names(ports), formats.size());
  }
  for (std::size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    IoFormat format = formats[formats.size() == 1 ? 0 : i];
    // One format for all is meant for the tensors of its kind: token ids do not become halves.
    const bool for_floats = is_floating(format.type) || format.type == DataType::int8 || format.type == DataType::uint8;
    const bool is_meant = format.type != DataType::undefined ? for_floats == is_floating(port.type)
                                                             : port.shape && port.shape->size() >= 3;
    if (formats.size() < ports.size() && !is_meant) continue;
    if (format.type == DataType::undefined) format.type = port.type;
    if (format.type == port.type && !format.channels_last && format.channel_block == 0) continue;
    if (format.type == DataType::int8 && is_floating(port.type)) {
      const auto range = options.calibration.find(port.name);
      if (range == options.calibration.end()) {
        refuse("{}: int8 for '{}' needs its scale from --int8 and --calib", flag, port.name);
      }
      format.scale = std::max(std::abs(range->second.low), std::abs(range->second.high)) / 127.0;
    }
    options.io[port.name] = format;
  }
}

/// What the flags ask for; `model` if they ask for nothing narrower.
Precision asked_precision(const Flags& flags) {
  const Precision asked = flags.int8   ? Precision::int8
                          : flags.fp8  ? Precision::fp8
                          : flags.fp16 ? Precision::fp16
                          : flags.bf16 ? Precision::bf16
                                       : Precision::model;
  if (!flags.strongly_typed || asked == Precision::model) return asked;
  notice("--{} has no effect: --stronglyTyped keeps the types in the file", to_string(asked));
  return Precision::model;
}

void set_verbosity(const Flags& flags) {
  const Logger verbose = [](Severity severity, std::string_view message) {
    say(severity >= Severity::warning ? "warning" : "log", message);
  };
  set_logger(flags.verbose ? verbose : nullptr, Severity::debug);
}

/// The model as it is in the file, with no device and no messages, for the choices that depend on what it holds.
Engine survey(const Flags& flags, BuildOptions options) {
  options.device = Device{Device::Kind::none};
  options.precision = Precision::model;
  options.cache = false;
  options.calibration.clear();
  set_logger([](Severity, std::string_view) {});
  Engine engine = Engine::build(flags.onnx, options);
  set_verbosity(flags);
  return engine;
}

bool has_16_bit_floats(const Engine& engine) {
  return std::ranges::any_of(engine.layers(), [](const Layer& layer) {
    return layer.type == DataType::float16 || layer.type == DataType::bfloat16;
  });
}

/// Codes are made for a product to read. A cast to bytes with none after it only makes an output, such as an image.
bool is_quantised(const std::vector<Layer>& layers) {
  const auto makes_bytes = [](const Layer& layer) {
    return layer.detail.starts_with("cast ") && size_of(layer.type) == 1 && layer.type != DataType::boolean;
  };
  const auto is_product = [](const Layer& layer) {
    return layer.kind == "MatMul" || layer.kind.starts_with("Conv") || layer.kind == "Attention";
  };
  return std::any_of(std::ranges::find_if(layers, makes_bytes), layers.end(), is_product);
}

/// trtexec builds an 8-bit engine with no scales too, for timing. One that is saved would be served, so it is FP16.
void do_without_calibration(Flags flags, BuildOptions& options) {
  if (!flags.input_formats.empty()) flags.input_files.clear();  // they are not what the model itself takes
  const Engine plain = survey(flags, options);
  if (is_quantised(plain.layers())) return;
  if (!flags.save_engine.empty()) {
    say("warning", fmt::format("the model is not quantised and there is no --calib, so the engine that is saved and "
                               "timed is fp16, not {}; `propfan calibrate` writes the scales for --calib",
                               to_string(options.precision)));
    options.precision = Precision::fp16;
    return;
  }
  say("warning", fmt::format("the model is not quantised and there is no --calib, so the scales come from one run on "
                             "{} inputs: the engine is good for timing only",
                             flags.input_files.empty() ? "random" : "the given"));
  Calibrator calibrator(flags.onnx, options);
  calibrator.add(make_inputs(flags, plain));
  options.calibration = calibrator.ranges();
}

Engine build(const Flags& flags, BuildOptions options) {
  if (file_kind(flags.onnx) == FileKind::engine) refuse("'{}' is an engine; give it as --loadEngine", flags.onnx);
  const Signature signature = read_signature(flags.onnx);
  const Precision asked = asked_precision(flags);
  options.precision = asked;
  const bool is_8_bit = options.precision == Precision::int8 || options.precision == Precision::fp8;
  if (!flags.calibration.empty() && !is_8_bit) notice("--calib has no effect without --int8 or --fp8");
  if (!flags.calibration.empty() && is_8_bit) options.calibration = read_calibration(flags.calibration);
  options.workspace_bytes = flags.workspace_bytes.value_or(options.workspace_bytes);
  set_shapes(flags, signature.inputs, options);

  if (is_8_bit && flags.calibration.empty()) do_without_calibration(flags, options);
  if (options.precision != Precision::model) {
    options.node_precisions = flags.layer_precisions;
    for (auto& [pattern, precision] : options.node_precisions) {
      if (precision == asked) precision = options.precision;
    }
  } else {
    if (!flags.layer_precisions.empty()) notice("--layerPrecisions has no effect: the file's types are kept");
    // TF32 is trtexec's default, but here it would also widen a model that is in 16 bits.
    if (!flags.no_tf32 && !has_16_bit_floats(survey(flags, options))) options.precision = Precision::tf32;
  }
  set_formats("--inputIOFormats", flags.input_formats, signature.inputs, options);
  set_formats("--outputIOFormats", flags.output_formats, signature.outputs, options);
  return Engine::build(flags.onnx, options);
}

/// Shapes on the command line are in the model's axis order.
Shape in_memory_order(const Shape& shape, Port port) {
  port.range.opt = shape;
  if (const std::optional<IoFormat> format = port.format) apply_format(*format, port);
  return port.range.opt;
}

/// An input with no shape of its own follows the others on the axes that have the same names.
void follow_named_axes(const Shapes& shapes, std::vector<Port>& ports) {
  std::map<std::string, std::int64_t> sizes;
  for (const bool given : {true, false}) {
    for (Port& port : ports) {
      if (shapes.contains(port.name) != given || !port.shape || port.shape->size() != port.range.opt.size()) continue;
      for (std::size_t axis = 0; axis < std::min(port.dim_names.size(), port.shape->size()); ++axis) {
        const std::string& name = port.dim_names[axis];
        if (name.empty() || (*port.shape)[axis] >= 0) continue;
        if (given) sizes.emplace(name, port.range.opt[axis]);
        if (!given && sizes.contains(name)) port.range.opt[axis] = sizes.at(name);
      }
    }
  }
}

}  // namespace

Engine make_engine(const Flags& flags) {
  set_verbosity(flags);
  BuildOptions options;
  options.device = flags.device;
  options.cache = !flags.no_cache;
  options.progress = progress_printer();
  return flags.load_engine.empty() ? build(flags, options) : Engine::load(flags.load_engine, options);
}

Inputs make_inputs(const Flags& flags, const Engine& engine) {
  std::vector<Port> ports = engine.inputs(flags.use_profile);
  Shapes shapes = expand(flags.shapes, ports);
  if (const auto profile = flags.profiles.find(flags.use_profile); profile != flags.profiles.end()) {
    for (const auto& [name, range] : ranges_of(profile->second, ports)) shapes.emplace(name, range.opt);
  }
  for (Port& port : ports) {
    const auto shape = shapes.find(port.name);
    if (shape != shapes.end() && gives_values(port, shape->second)) {
      port.values.opt = shape->second;
    } else if (shape != shapes.end()) {
      port.range.opt = in_memory_order(shape->second, port);
    } else if (flags.batch > 0 && has_dynamic_batch(port)) {
      port.range.opt.at(0) = flags.batch;
    }
  }
  follow_named_axes(shapes, ports);
  const auto files = expand(flags.input_files, ports);
  Named<Value> values;
  unsigned seed = 0;
  for (const Port& port : ports) {
    if (!files.contains(port.name)) {
      for (const auto& item : seeded_inputs({port}, seed++)) values.emplace_back(item);
      continue;
    }
    const Value& value = values.emplace_back(port.name, read_value(files.at(port.name), port)).second;
    if (shapes.contains(port.name) && value.tensor().shape() != port.range.opt) {
      refuse("--loadInputs: '{}' holds {}, but the shape of '{}' is {}; set it with --shapes", files.at(port.name),
             describe(value), port.name, to_string(port.range.opt));
    }
  }
  return fit_inputs(values, ports);
}

}  // namespace propfan::cli::trtexec
