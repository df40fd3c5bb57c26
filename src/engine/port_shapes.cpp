// Types and sizes of the ports, from the portable graph.
#include "engine/port_shapes.h"

#include <algorithm>

#include "ir/ports.h"
#include "runtime/runner.h"

namespace propfan::engine {
namespace {

using Kind = ir::Type::Kind;

/// `size_of_dim` gives -1 for a size that it does not know.
template <class Function>
std::optional<Shape> known_shape(const ir::Type& type, Function size_of_dim) {
  if (type.kind != Kind::tensor) return std::nullopt;
  Shape shape;
  for (const Dim& dim : type.shape) shape.push_back(dim.is_constant() ? dim.constant() : size_of_dim(dim));
  return shape;
}

}  // namespace

std::vector<Port> describe_ports(const std::vector<ir::Port>& ports, const std::map<std::string, IoFormat>& io) {
  std::vector<Port> result;
  for (const ir::Port& port : ports) {
    const ir::Type& type = port.value.type();
    result.push_back({port.name, type.kind == Kind::sequence ? Value::Kind::sequence : Value::Kind::tensor,
                      type.optional, type.element, known_shape(type, [](const Dim&) { return -1; }), port.dim_names});
    result.back().dim_names.resize(type.shape.size());
    if (io.contains(port.name)) result.back().format = io.at(port.name);
  }
  return result;
}

std::vector<std::int64_t> symbols_for(const Engine::Impl& engine, std::map<std::string, Shape> shapes) {
  const ir::Graph& graph = *engine.graph;
  for (const auto& [name, tensor] : engine.defaults.values) shapes.try_emplace(name, tensor.shape());
  for (const auto& item : shapes) ir::find_port(graph.inputs(), item.first, "input", ErrorCode::invalid_input);
  std::vector<runtime::Slot> inputs(graph.inputs().size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ir::Port& port = graph.inputs()[i];
    const ir::Type& type = port.value.type();
    if (type.kind == Kind::sequence) {
      inputs[i].kind = Value::Kind::sequence;
    } else if (const auto given = shapes.find(port.name); given != shapes.end()) {
      if (std::ranges::any_of(given->second, [](std::int64_t size) { return size < 0; })) {
        fail(ErrorCode::invalid_input, "input '{}' has a negative size: {}", port.name, to_string(given->second));
      }
      inputs[i].reset(type.element, given->second);
    } else if (is_static(type.shape)) {
      inputs[i].reset(type.element, evaluate(type.shape, {}));
    } else if (!type.optional) {
      fail(ErrorCode::invalid_input, "the shape of input '{}' is missing", port.name);
    }
  }
  std::vector<std::int64_t> symbols(graph.symbol_count());
  runtime::bind_inputs(graph, inputs, symbols);
  runtime::check(runtime::input_requirements(graph), symbols);
  return symbols;
}

Named<std::optional<Shape>> output_shapes(const Engine::Impl& engine, const std::map<std::string, Shape>& inputs) {
  const ir::Graph& graph = *engine.graph;
  const std::vector<std::int64_t> symbols = symbols_for(engine, inputs);
  const runtime::WeightStore::Reading reading(engine.weights);
  const compile::DataSizes data(engine.graph, engine.ranges.values());
  const auto size = [&](const Dim& dim) {
    return runtime::depends_on_data(graph, dim) ? data.upper_bound(dim, symbols).value_or(-1) : dim.evaluate(symbols);
  };
  Named<std::optional<Shape>> shapes;
  for (const ir::Port& port : graph.outputs()) shapes.emplace_back(port.name, known_shape(port.value.type(), size));
  return shapes;
}

}  // namespace propfan::engine
