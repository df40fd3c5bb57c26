// Building or loading a command's model.
#include "cli/model.h"

#include <fmt/ranges.h>
#include <propfan/accuracy.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <utility>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/extras.h"
#include "cli/options.h"

namespace propfan::cli {
namespace {

std::map<std::string, Shape> shapes_of(const Inputs& example) {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, value] : example) {
    if (value.kind() == Value::Kind::tensor) shapes[name] = value.tensor().shape();
  }
  return shapes;
}

bool uses_ranges(Precision precision) {
  return precision == Precision::fp16 || precision == Precision::int8 || precision == Precision::fp8;
}

double parse_max_error(const ModelArguments& arguments) {
  double number = 0;
  const std::string& digits = arguments.max_error;
  const char* end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, number).ptr != end || !(number > 0)) {
    refuse("--max-error: expected a number above 0, such as 0.01, got '{}'", digits);
  }
  if (arguments.samples.empty()) refuse("--max-error needs --samples to measure the error on");
  return number;
}

}  // namespace

void apply_format(const IoFormat& format, Port& port) {
  if (format.type != DataType::undefined) port.type = format.type;
  const auto arrange = [&](auto& axes, auto row) {
    const std::size_t row_axes = format.channels_last ? 2 : 1;
    if (axes.size() <= row_axes) return;
    if (format.channels_last) std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    if (format.row_pitch <= 0) return;
    axes.resize(axes.size() - row_axes);
    axes.push_back(row);
  };
  const auto row = format.row_pitch / static_cast<std::int64_t>(std::max<std::size_t>(size_of(port.type), 1));
  for (Shape* shape : {&port.range.min, &port.range.opt, &port.range.max}) arrange(*shape, row);
  if (port.shape) arrange(*port.shape, row);
  arrange(port.dim_names, "");
  if (format.channel_block <= 0) return;
  const auto split_channels = [&](Shape& shape) {
    if (shape.size() < 3) return;
    std::int64_t& channels = format.channels_last ? shape.back() : shape[1];
    if (channels > 0)
      channels = ((channels - 1) / format.channel_block + 1) * (format.channels_last ? format.channel_block : 1);
    if (!format.channels_last) shape.push_back(format.channel_block);
  };
  for (Shape* shape : {&port.range.min, &port.range.opt, &port.range.max}) split_channels(*shape);
  if (port.shape) split_channels(*port.shape);
  if (port.dim_names.size() >= 3 && !format.channels_last) port.dim_names.emplace_back();
}

Model::Model(const ModelArguments& arguments)
    : arguments_(arguments), options_(parse_options(arguments)), onnx_(file_kind(arguments.path) == FileKind::onnx) {
  if (!onnx_ && !arguments.build_flags.empty()) {
    refuse("'{}' is an engine that is already built, so {} cannot apply; give the ONNX file instead", arguments.path,
           fmt::join(arguments.build_flags, " and "));
  }
  if (!arguments.calibration_method.empty()) method_ = parse_calibration_method(arguments.calibration_method);
  if (!arguments.max_error.empty()) max_error_ = parse_max_error(arguments);
  if (onnx_) arguments_.path = convert_if_paddle(arguments.path);
}

void Model::need_onnx(std::string_view action) const {
  if (!onnx_) refuse("{} needs the ONNX file, but '{}' is an engine", action, arguments_.path);
}

const Signature& Model::signature() {
  if (signature_) return *signature_;
  if (!onnx_) return signature_.emplace(Signature{engine().inputs(), engine().outputs()});
  std::vector<std::string> named;
  for (const auto& item : options_.shapes) named.push_back(item.first);
  for (const auto& item : options_.values) named.push_back(item.first);
  for (const Profile& profile : options_.profiles) {
    for (const auto& item : profile.shapes) named.push_back(item.first);
  }
  signature_ = read_signature(arguments_.path, named);
  for (Port& port : signature_->inputs) {
    if (options_.shapes.contains(port.name)) port.range = options_.shapes.at(port.name);
    if (options_.io.contains(port.name)) apply_format(options_.io.at(port.name), port);
  }
  return *signature_;
}

const Calibration& Model::calibration() {
  if (!options_.calibration.empty()) return options_.calibration;
  const std::string& cache = arguments_.calibration_cache;
  std::error_code unreadable;
  if (!cache.empty() && (arguments_.samples.empty() || std::filesystem::exists(cache, unreadable))) {
    if (!arguments_.samples.empty()) notice("the ranges come from '{}'; remove it to measure them again", cache);
    return options_.calibration = read_calibration(cache);
  }
  if (!cache.empty()) check_destination(cache);
  std::optional<Calibrator> calibrator;
  read_samples(arguments_.samples, signature(), [&](const Inputs& sample, std::size_t done, std::size_t total) {
    if (!calibrator) {
      BuildOptions options = options_;
      options.samples = {shapes_of(sample)};
      calibrator.emplace(arguments_.path, options);
    }
    options_.progress("calibrating", done, total);
    calibrator->add(sample);
  });
  options_.calibration = calibrator.value().ranges(method_);
  if (cache.empty()) return options_.calibration;
  write_uninterrupted([&] { write_calibration(cache, options_.calibration); });
  // The file may keep less, and the next build must give the same engine as this one.
  return options_.calibration = read_calibration(cache);
}

const BuildOptions& Model::options() {
  if (std::exchange(is_prepared_, true)) return options_;
  const bool has_samples = !arguments_.samples.empty();
  if (has_samples) {
    read_samples(arguments_.samples, signature(), [&](const Inputs& sample, std::size_t, std::size_t) {
      options_.samples.push_back(shapes_of(sample));
    });
  }
  if (!arguments_.calibration_cache.empty() && !uses_ranges(options_.precision)) {
    refuse("--calibration-cache has no effect on the precision {}; add --precision int8, fp8 or fp16",
           to_string(options_.precision));
  }
  if (method_ != CalibrationMethod::min_max && options_.precision == Precision::fp16) {
    refuse("--calibration-method {} would hide the values that overflow fp16; leave it out",
           arguments_.calibration_method);
  }
  if (uses_ranges(options_.precision) && (has_samples || !arguments_.calibration_cache.empty())) calibration();
  if (max_error_ > 0) meet_max_error();
  return options_;
}

void Model::meet_max_error() {
  std::vector<Inputs> samples;
  read_samples(arguments_.samples, signature(),
               [&](const Inputs& sample, std::size_t, std::size_t) { samples.push_back(sample); });
  const auto chosen = choose_node_precisions(arguments_.path, options_, samples, max_error_);
  std::vector<std::string> flags;
  for (const auto& [name, precision] : chosen) {
    const auto given = options_.node_precisions.find(name);
    if (given != options_.node_precisions.end() && given->second == precision) continue;
    flags.push_back(fmt::format(" --pin '{}={}'", name, to_string(precision)));
  }
  notice("to meet --max-error, {} nodes are widened{}{}", flags.size(), flags.empty() ? "" : ":", fmt::join(flags, ""));
  options_.node_precisions = chosen;
}

const Engine& Model::engine(const std::vector<Inputs>& given) {
  if (engine_) return *engine_;
  if (onnx_ && options().samples.empty())
    std::ranges::transform(given, std::back_inserter(options_.samples), shapes_of);
  engine_ = onnx_ ? Engine::build(arguments_.path, options_) : Engine::load(arguments_.path, options_);
  say("device", describe(engine_->device()));
  return *engine_;
}

Engine Model::oracle() {
  BuildOptions options = options_;
  options.device = Device{Device::Kind::reference};
  if (!onnx_) {
    notice("no outputs are stored; comparing with the same engine on the reference device");
    return Engine::load(arguments_.path, options);
  }
  // The CPU is much faster than the reference device, but cannot judge its own FP32.
  const bool narrowed = uses_ranges(options.precision) || options.precision == Precision::bf16;
  if (narrowed || engine().device().kind != Device::Kind::cpu) options.device = Device::cpu();
  options.precision = Precision::fp32;
  options.node_precisions.clear();
  options.calibration.clear();
  notice("no outputs are stored; comparing with FP32 on the {} device", to_string(*options.device));
  return Engine::build(arguments_.path, options);
}

}  // namespace propfan::cli
