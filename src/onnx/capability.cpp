// What can be learnt about a model without building it: its ports, and the nodes that cannot be lowered.
#include "propfan/capability.h"

#include <filesystem>

#include "core/files.h"
#include "core/guard.h"
#include "onnx/partition.h"

namespace propfan {
namespace {

std::vector<Port> to_ports(const std::vector<onnx::ValueDef>& values) {
  std::vector<Port> ports;
  for (const auto& [name, type] : values) {
    ports.push_back({.name = name,
                     .kind = type.kind == ir::Type::Kind::sequence ? Value::Kind::sequence : Value::Kind::tensor,
                     .optional = type.optional,
                     .type = type.element,
                     .shape = type.kind == ir::Type::Kind::tensor ? std::optional(type.shape) : std::nullopt,
                     .dim_names = type.dim_names});
  }
  return ports;
}

Capability examine(std::span<const std::byte> bytes, const std::string& folder, const std::string& label,
                   bool partition) {
  const onnx::ModelDef model = onnx::read_model(bytes, folder, label);
  std::vector<onnx::Failure> failures;
  onnx::Import import(model);
  import.failures = &failures;
  ir::Graph graph;
  onnx::Scope scope(import, graph, model.opsets);
  Capability report;
  try {
    onnx::lower_model(scope);
    for (onnx::Failure& failure : failures) report.problems.push_back(std::move(failure.problem));
    if (partition && !report.problems.empty()) report.pieces = onnx::partition(scope, report.problems);
  } catch (const Error& error) {
    rethrow_within(error, label);
  }
  return report;
}

}  // namespace

Signature read_signature(const std::string& onnx_path) { return read_signature(onnx_path, {}); }

Signature read_signature(const std::string& onnx_path, const std::vector<std::string>& fed) {
  return api::guarded([&] {
    onnx::ModelDef model = onnx::read_model(map_file(onnx_path).bytes, "", text("'{}'", onnx_path), onnx::Parts::ports);
    const std::size_t required = model.graph.inputs.size();
    model.graph.release_defaults({fed.begin(), fed.end()});
    Signature signature{to_ports(model.graph.inputs), to_ports(model.graph.outputs)};
    for (Port& port : std::span(signature.inputs).subspan(required)) port.has_default = true;
    return signature;
  });
}

Capability capability(const std::string& onnx_path, const CapabilityOptions& options) {
  return api::guarded([&] {
    const SharedBytes file = map_file(onnx_path);
    std::string folder = options.external_data_dir;
    if (folder.empty()) folder = (std::filesystem::path(onnx_path).parent_path() / ".").string();
    return examine(file.bytes, folder, text("'{}'", onnx_path), options.partition);
  });
}

Capability capability(std::span<const std::byte> onnx_bytes, const CapabilityOptions& options) {
  return api::guarded([&] { return examine(onnx_bytes, options.external_data_dir, "the model", options.partition); });
}

}  // namespace propfan
