// Building or loading a command's model, and deriving ranges from example inputs.
#include "cli/model.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "cli/console.h"
#include "cli/options.h"

namespace propfan::cli {
namespace {

/// The extremes per axis, and the most frequent shape. Nothing if the examples do not agree on a rank.
std::optional<ShapeRange> range_of(const std::string& input, const std::vector<Inputs>& examples) {
  std::map<Shape, int> counts;
  std::optional<ShapeRange> range;
  for (const Inputs& example : examples) {
    const auto found = example.find(input);
    if (found == example.end() || found->second.kind() != Value::Kind::tensor) continue;
    const Shape& shape = found->second.tensor().shape();
    // An empty tensor says nothing about what is fast.
    if (found->second.tensor().size() == 0) continue;
    if (!range) range = {shape, shape, shape};
    if (shape.size() != range->opt.size()) return std::nullopt;
    ++counts[shape];
    if (counts[shape] > counts[range->opt]) range->opt = shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      range->min[axis] = std::min(range->min[axis], shape[axis]);
      range->max[axis] = std::max(range->max[axis], shape[axis]);
    }
  }
  return range;
}

/// What --dim or --max-batch-size says about a dynamic axis.
std::optional<DimRange> stated_range(const BuildOptions& options, const Port& port, std::size_t axis) {
  if (!port.shape || port.shape->at(axis) >= 0) return std::nullopt;
  if (axis < port.dim_names.size() && options.dims.contains(port.dim_names[axis])) {
    return options.dims.at(port.dim_names[axis]);
  }
  if (axis == 0 && options.max_batch_size > 0) return DimRange{1, options.max_batch_size, options.max_batch_size};
  return std::nullopt;
}

void tune_for(const std::vector<Inputs>& examples, const std::vector<Port>& ports, BuildOptions& options) {
  for (const Port& port : ports) {
    std::optional<ShapeRange> range = range_of(port.name, examples);
    if (!range) continue;
    for (std::size_t axis = 0; axis < range->opt.size(); ++axis) {
      if (const std::optional<DimRange> stated = stated_range(options, port, axis)) {
        range->min[axis] = stated->min;
        range->opt[axis] = stated->opt;
        range->max[axis] = stated->max;
      }
    }
    options.shapes.try_emplace(port.name, *range);
  }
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
    if (options_.io.contains(port.name)) port.type = options_.io.at(port.name).type;
    if (options_.shapes.contains(port.name)) port.range = options_.shapes.at(port.name);
  }
  return *signature_;
}

const Engine& Model::engine(const std::vector<Inputs>& given) {
  if (engine_) return *engine_;
  if (!arguments_.samples.empty()) {
    tune_for(read_samples(arguments_.samples, signature()), signature().inputs, options_);
  } else if (!given.empty() && onnx_) {
    tune_for(given, signature().inputs, options_);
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
