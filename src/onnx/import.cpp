// Imports a whole model: its ports, then its nodes.
#include "onnx/import.h"

#include "core/log.h"
#include "onnx/ops/operands.h"
#include "onnx/schemas.h"
#include "onnx/scope.h"

namespace propfan::onnx {

void lower_model(Scope& scope) {
  const ModelDef& model = scope.import().model;
  if (const auto own = model.opsets.find(""); own != model.opsets.end() && own->second > newest_opset()) {
    log_at(Severity::warning, "the model imports opset {}; it is read as opset {}, the newest that Propfan knows",
           own->second, newest_opset());
  }
  if (model.graph.outputs.empty()) invalid("the graph has no outputs");
  ir::Graph& graph = scope.graph();
  for (const auto& [name, type] : model.graph.inputs) {
    const bool supported = type.unsupported.empty();
    std::vector<Failure>* failures = scope.import().failures;
    if (!supported && failures == nullptr)
      unsupported("input '{}' is {}, which is not supported", name, type.unsupported);
    if (!supported) failures->push_back({{name, "input", text("it is {}, which is not supported", type.unsupported)}});
    scope.bind(name, graph.add_input(name, make_type(graph, supported ? type : TypeDef{}), type.dim_names));
  }
  const Exprs outputs = scope.lower(model.graph);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& [name, type] = model.graph.outputs[i];
    if (!outputs[i]) invalid("output {} has no name", i);
    const bool same_rank = std::ssize(type.dim_names) == outputs[i].rank();
    // A loop that starts from an optional has an optional result, but the model may promise a value.
    const bool promised = type.kind != ir::Type::Kind::unknown && !type.optional;
    const Expr value = promised && outputs[i].type().optional ? content_of(outputs[i]) : outputs[i];
    graph.add_output(name, value, same_rank ? type.dim_names : std::vector<std::string>{});
  }
}

Imported import_model(const SharedBytes& bytes, const std::string& external_data_dir, const std::string& label,
                      const std::set<std::string>& fed) {
  ModelDef model = read_model(bytes.bytes, external_data_dir, label);
  ir::Defaults defaults{.values = model.graph.release_defaults(fed)};
  for (const ValueDef& input : model.graph.defaulted) defaults.built_in.insert(input.name);
  auto graph = std::make_shared<ir::Graph>();
  Import import(model);
  Scope scope(import, *graph, model.opsets);
  try {
    lower_model(scope);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) rethrow_within(error, label);
    fail(error.code(), "{}: {}; `propfan capability` lists all that the model lacks", label, error.what());
  }
  graph->prune();
  return {graph, std::move(defaults)};
}

}  // namespace propfan::onnx
