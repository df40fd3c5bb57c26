// Builds a group's engine, and runs it on ONNX Runtime's own tensors.
#include "provider/fused_node.h"

#include <algorithm>
#include <cstring>

#include "provider/gpu_memory.h"

namespace propfan::provider {
namespace {

TensorView view_of(const Ort::ConstValue& tensor) {
  const Ort::TensorTypeAndShapeInfo type = tensor.GetTensorTypeAndShapeInfo();
  return {.data = const_cast<void*>(tensor.GetTensorRawData()),
          .type = static_cast<DataType>(type.GetElementType()),
          .shape = type.GetShape(),
          .device = device_of(tensor)};
}

/// One set of options serves all groups and all sessions, so each engine gets those that name its own inputs.
BuildOptions options_for(const Values& inputs, BuildOptions options) {
  std::set<std::string> names;
  std::set<std::string> dims;
  for (const auto& input : inputs) {
    names.insert(input.GetName());
    for (const char* dim : input.TypeInfo().GetTensorTypeAndShapeInfo().GetSymbolicDimensions()) dims.insert(dim);
  }
  std::erase_if(options.dims, [&](const auto& item) { return !dims.contains(item.first); });
  for (Profile& profile : options.profiles) {
    std::erase_if(profile.shapes, [&](const auto& item) { return !names.contains(item.first); });
  }
  std::erase_if(options.profiles, [](const Profile& profile) { return profile.shapes.empty(); });
  return options;
}

bool has_open_size(const Ort::ConstValueInfo& input, const BuildOptions& options) {
  const auto is_given = [&](const Profile& profile) { return profile.shapes.contains(input.GetName()); };
  if (std::ranges::any_of(options.profiles, is_given)) return false;
  const auto type = input.TypeInfo().GetTensorTypeAndShapeInfo();
  const Shape shape = type.GetShape();
  const std::vector<const char*> dims = type.GetSymbolicDimensions();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0 && !options.dims.contains(dims[axis])) return true;
  }
  return false;
}

}  // namespace

FusedNode::FusedNode(const Ort::ConstGraph& graph, const Ort::ConstNode& node, const Settings& settings)
    : OrtNodeComputeInfo{}, stream_(settings.stream) {
  ort_version_supported = ORT_API_VERSION;
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext* /*context*/, void** state) -> OrtStatus* {
    *state = self;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo* /*self*/, void* /*state*/) {};
  Compute = [](OrtNodeComputeInfo* self, void* /*state*/, OrtKernelContext* call) {
    return to_status([&] { static_cast<FusedNode*>(self)->compute(Ort::KernelContext(call)); });
  };

  std::set<std::string> constants;
  for (const auto& value : graph.GetInitializers()) {
    if (value.IsConstantInitializer()) constants.insert(value.GetName());
  }
  Values inputs;
  for (const auto& value : node.GetInputs()) {
    const bool is_constant = constants.contains(value.GetName());
    input_names_.push_back(is_constant ? "" : value.GetName());
    if (!is_constant) inputs.push_back(value);
  }
  const Values outputs = node.GetOutputs();
  for (const auto& value : outputs) output_names_.push_back(value.GetName());

  model_ = write_model(graph, inputs, outputs);
  options_ = options_for(inputs, settings.build);
  options_.external_data_dir = model_.external_data_dir;
  if (std::ranges::none_of(inputs, [&](const auto& input) { return has_open_size(input, options_); })) build();
}

void FusedNode::build() {
  engine_ = Engine::build(std::as_bytes(std::span(model_.bytes)), options_);
  has_exact_output_shapes_ = engine_->has_exact_output_shapes();
  std::string().swap(model_.bytes);
}

std::unique_ptr<FusedNode::Runner> FusedNode::take_runner(const Ort::KernelContext& call) {
  const std::scoped_lock lock(mutex_);
  if (!idle_.empty()) {
    std::unique_ptr<Runner> runner = std::move(idle_.back());
    idle_.pop_back();
    return runner;
  }
  if (!engine_) {
    options_.samples.assign(1, {});
    for (std::size_t i = 0; i < input_names_.size(); ++i) {
      if (!input_names_[i].empty()) options_.samples[0][input_names_[i]] = view_of(call.GetInput(i)).shape;
    }
    build();
  }
  auto runner = std::make_unique<Runner>(engine_->make_context());
  for (const std::string& name : input_names_)
    runner->by_place.push_back(name.empty() ? nullptr : &runner->inputs[name]);
  return runner;
}

void FusedNode::compute(const Ort::KernelContext& call) {
  // One that fails is dropped.
  std::unique_ptr<Runner> runner = take_runner(call);
  for (std::size_t i = 0; i < input_names_.size(); ++i) {
    TensorView* const input = runner->by_place[i];
    if (input == nullptr) continue;
    TensorView given = view_of(call.GetInput(i));
    runner->has_output_shapes = runner->has_output_shapes && given.shape == input->shape;
    *input = std::move(given);
  }
  if (!has_exact_output_shapes_ || !run_in_place(*runner, call)) run_and_copy(*runner, call);
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(runner));
}

/// False for the cases that only `Context::run` handles.
bool FusedNode::run_in_place(Runner& runner, const Ort::KernelContext& call) const {
  try {
    if (!runner.has_output_shapes) {
      std::map<std::string, Shape> shapes;
      for (const auto& [name, input] : runner.inputs) shapes.emplace(name, input.shape);
      for (auto& [name, shape] : engine_->output_shapes(shapes)) runner.outputs[name].shape = std::move(*shape);
      runner.has_output_shapes = true;
    }
    for (std::size_t i = 0; i < output_names_.size(); ++i) {
      TensorView& output = runner.outputs.at(output_names_[i]);
      output = view_of(Ort::ConstValue(call.GetOutput(i, output.shape)));
    }
    runner.context.enqueue(runner.inputs, runner.outputs, stream_);
    runner.context.wait();
    return true;
  } catch (const Error& error) {
    // An output that is bound over an input is refused, and an overflow of float16 asks for another run. A bad input
    // has the same code, and is refused again.
    if (error.code() != ErrorCode::invalid_input) throw;
    return false;
  }
}

void FusedNode::run_and_copy(Runner& runner, const Ort::KernelContext& call) const {
  const Device device = engine_->device();
  const bool on_gpu = device.kind == Device::Kind::cuda;
  if (on_gpu && stream_.handle != nullptr) synchronize(device, stream_);
  const Named<Tensor> results = runner.context.run(runner.inputs);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Tensor& result = results[i].second;
    const TensorView output = view_of(Ort::ConstValue(call.GetOutput(i, result.shape())));
    if (output.type != result.type()) {
      throw Error(ErrorCode::internal, "ONNX Runtime expects another type for '" + results[i].first + "'");
    }
    if (on_gpu) {
      copy_on(device, output.data, result.data(), result.bytes());
    } else if (result.bytes() > 0) {
      std::memcpy(output.data, result.data(), result.bytes());
    }
  }
}

}  // namespace propfan::provider
