// Collects a caller's nodes into an ONNX model.
#include "propfan/network.h"

#include <algorithm>
#include <set>

#include "core/guard.h"
#include "onnx/model.h"

namespace propfan {
namespace {

constexpr ErrorCode code = ErrorCode::invalid_argument;
constexpr std::int64_t ir_version = 10;

Tensor host_copy(const TensorView& value, const std::string& name) {
  if (value.device.kind == Device::Kind::cuda) fail(code, "'{}' is on a GPU, but a network takes host tensors", name);
  return Tensor::copy_of(value);
}

}  // namespace

struct Network::Impl {
  void require_new(const std::string& name) const {
    if (name.empty()) fail(code, "a tensor of a network needs a name");
    if (tensors.contains(name)) fail(code, "the network has a tensor named '{}' already", name);
  }

  void require_known(const std::string& name) const {
    if (tensors.contains(name)) return;
    fail(code, "the network has no tensor named '{}'; add the input, constant or node that makes it first", name);
  }

  /// Returns the name. If memory runs out, neither it nor what `add` adds is there.
  template <class Add>
  std::string define(std::string name, const Add& add) {
    std::set<std::string> made = {name};
    add();
    tensors.merge(made);
    return name;
  }

  onnx::ModelDef model;
  std::set<std::string> tensors;
};

Network::Network(int opset) {
  if (opset < 1) fail(code, "an opset must be positive, but it is {}", opset);
  api::guarded([&] {
    impl_ = std::make_unique<Impl>();
    impl_->model.ir_version = ir_version;
    impl_->model.opsets[""] = opset;
    impl_->model.graph.name = "network";
  });
}

Network::Network(Network&&) noexcept = default;
Network& Network::operator=(Network&&) noexcept = default;
Network::~Network() = default;

std::string Network::add_input(const std::string& name, DataType type, const Shape& shape,
                               const std::vector<std::string>& dim_names) {
  return api::guarded([&] {
    impl_->require_new(name);
    if (type == DataType::undefined) fail(code, "input '{}' needs an element type", name);
    if (std::ranges::any_of(shape, [](std::int64_t size) { return size < -1; }) || dim_names.size() > shape.size()) {
      fail(code, "input '{}' needs sizes from -1 up and at most a name for each, but it has the shape {} and {} names",
           name, to_string(shape), dim_names.size());
    }
    onnx::TypeDef declared = {.kind = ir::Type::Kind::tensor, .element = type, .shape = shape, .dim_names = dim_names};
    declared.dim_names.resize(shape.size());
    return impl_->define(name, [&] { impl_->model.graph.inputs.push_back({name, std::move(declared)}); });
  });
}

std::string Network::add_constant(const std::string& name, const TensorView& value) {
  return api::guarded([&] {
    impl_->require_new(name);
    return impl_->define(name, [&] { impl_->model.graph.initializers.push_back({name, host_copy(value, name)}); });
  });
}

void Network::add_node(const std::string& op, const std::vector<std::string>& inputs,
                       const std::vector<std::string>& outputs, const OperatorAttributes& attributes) {
  api::guarded([&] {
    for (const std::string& input : inputs) {
      if (!input.empty()) impl_->require_known(input);
    }
    std::set<std::string> made;
    for (const std::string& output : outputs) {
      if (output.empty()) continue;
      impl_->require_new(output);
      if (!made.insert(output).second) fail(code, "the {} node has two outputs named '{}'", op, output);
    }
    if (made.empty()) fail(code, "the {} node needs an output", op);

    onnx::NodeDef node;
    node.name = *std::ranges::find_if_not(outputs, &std::string::empty);
    const std::size_t split = op.rfind("::");
    node.op_type = split == std::string::npos ? op : op.substr(split + 2);
    node.domain = split == std::string::npos ? "" : op.substr(0, split);
    node.inputs = inputs;
    node.outputs = outputs;
    for (const auto& [name, value] : attributes) {
      onnx::AttributeDef& attribute = node.attributes.emplace_back();
      attribute.name = name;
      std::visit([&](const auto& content) { attribute.value = content; }, value);
      if (const auto* tensor = std::get_if<Tensor>(&value)) attribute.value = host_copy(*tensor, name);
    }
    impl_->model.opsets.try_emplace(node.domain, 1);
    impl_->model.graph.nodes.push_back(std::move(node));
    impl_->tensors.merge(made);
  });
}

void Network::mark_output(const std::string& name) {
  api::guarded([&] {
    impl_->require_known(name);
    std::vector<onnx::ValueDef>& outputs = impl_->model.graph.outputs;
    if (std::ranges::count(outputs, name, &onnx::ValueDef::name) == 0) outputs.push_back({name});
  });
}

std::vector<std::byte> Network::to_onnx() const {
  return api::guarded([&]() -> std::vector<std::byte> {
    if (impl_->model.graph.outputs.empty()) fail(code, "the network has no output; call mark_output");
    const std::string model = onnx::write_model(impl_->model);
    const auto bytes = std::as_bytes(std::span(model));
    return {bytes.begin(), bytes.end()};
  });
}

}  // namespace propfan
