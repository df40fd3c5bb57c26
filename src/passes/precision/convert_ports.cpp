// Lets an engine take or give floating-point tensors in another type than its model does.
#include <algorithm>

#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

void check_port(const Graph& graph, const std::string& name, DataType type) {
  std::vector<std::string> names;
  bool found = false;
  for (const auto* ports : {&graph.inputs(), &graph.outputs()}) {
    for (const Port& port : *ports) {
      names.push_back(text("'{}'", port.name));
      if (port.name != name) continue;
      found = true;
      if (!port.value.type().is_tensor() || !is_arithmetic_float(port.value.element())) {
        fail(ErrorCode::invalid_argument,
             "cannot change the type of '{}': only floating-point tensors of known rank can change, and it is {}", name,
             to_string(port.value.type()));
      }
    }
  }
  if (!found) {
    fail(ErrorCode::invalid_argument, "cannot change the type of '{}': the model's inputs and outputs are {}", name,
         join(names));
  }
  if (!is_arithmetic_float(type)) {
    fail(ErrorCode::invalid_argument,
         "cannot change the type of '{}' to {}: choose float16, bfloat16, float32 or float64", name, type);
  }
}

}  // namespace

GraphPtr convert_ports(const Graph& graph, const std::map<std::string, DataType>& types) {
  for (const auto& [name, type] : types) check_port(graph, name, type);
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    if (node.op != Op::Input) return Exprs{};
    const Port& port = graph.inputs().at(node.attributes.integer("index"));
    if (!types.contains(port.name)) return Exprs{};
    const Expr input = rewriter.graph().add_input(port.name, {types.at(port.name), node.type().shape}, port.dim_names);
    return Exprs{cast(input, node.type().element)};
  };
  const auto output = [&](const Port& port, Expr value) {
    return types.contains(port.name) ? cast(value, types.at(port.name)) : value;
  };
  return rewrite(graph, {.rule = rule, .output = output});
}

}  // namespace propfan::passes
