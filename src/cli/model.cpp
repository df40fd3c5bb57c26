// Building or loading a command's model.
#include "cli/model.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "cli/console.h"
#include "cli/options.h"

namespace propfan::cli {
namespace {

std::vector<std::map<std::string, Shape>> shapes_of(const std::vector<Inputs>& examples) {
  std::vector<std::map<std::string, Shape>> samples;
  for (const Inputs& example : examples) {
    std::map<std::string, Shape>& shapes = samples.emplace_back();
    for (const auto& [name, value] : example) {
      if (value.kind() == Value::Kind::tensor) shapes[name] = value.tensor().shape();
    }
  }
  return samples;
}

/// Makes a port of the model what it will be in the engine. The build refuses a format that does not fit.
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
}

}  // namespace

Model::Model(const ModelArguments& arguments)
    : arguments_(arguments), options_(parse_options(arguments)), onnx_(file_kind(arguments.path) == FileKind::onnx) {
  if (!onnx_ && !arguments.build_flags.empty()) {
    refuse("'{}' is an engine that is already built, so {} cannot apply; give the ONNX file instead", arguments.path,
           fmt::join(arguments.build_flags, " and "));
  }
}

const Signature& Model::signature() {
  if (signature_) return *signature_;
  if (!onnx_) return signature_.emplace(Signature{engine().inputs(), engine().outputs()});
  signature_ = read_signature(arguments_.path);
  for (Port& port : signature_->inputs) {
    if (options_.shapes.contains(port.name)) port.range = options_.shapes.at(port.name);
    if (options_.io.contains(port.name)) apply_format(options_.io.at(port.name), port);
  }
  return *signature_;
}

const Engine& Model::engine(const std::vector<Inputs>& given) {
  if (engine_) return *engine_;
  if (!arguments_.samples.empty()) {
    options_.samples = shapes_of(read_samples(arguments_.samples, signature()));
  } else if (!given.empty() && onnx_) {
    options_.samples = shapes_of(given);
  }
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
  const bool narrowed = options.precision == Precision::fp16 || options.precision == Precision::bf16;
  if (narrowed || engine().device().kind != Device::Kind::cpu) options.device = Device::cpu();
  options.precision = Precision::fp32;
  notice("no outputs are stored; comparing with FP32 on the {} device", to_string(*options.device));
  return Engine::build(arguments_.path, options);
}

}  // namespace propfan::cli
