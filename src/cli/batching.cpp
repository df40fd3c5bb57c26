// Asks the engine for its shapes at two batch sizes, and runs it with one row changed.
#include "cli/batching.h"

#include <algorithm>

#include "cli/console.h"
#include "cli/inputs.h"
#include "cli/numbers.h"

namespace propfan::cli {
namespace {

std::vector<Port> inputs_with_rows(const Engine& engine, std::int64_t rows) {
  std::vector<Port> ports = engine.inputs();
  for (Port& port : ports) port.range.opt.at(0) = rows;
  return ports;
}

Inputs with_row_of(const Inputs& other, std::int64_t row, Inputs inputs) {
  for (auto& [name, value] : inputs) {
    const Tensor copy = Tensor::copy_of(value.tensor());
    const std::size_t bytes = copy.bytes() / static_cast<std::size_t>(copy.shape()[0]);
    const std::size_t offset = static_cast<std::size_t>(row) * bytes;
    std::copy_n(other.at(name).tensor().data<std::byte>() + offset, bytes, copy.data<std::byte>() + offset);
    value = copy;
  }
  return inputs;
}

bool same_row(const Tensor& first, const Tensor& second, std::int64_t row) {
  if (first.shape() != second.shape() || row >= first.shape()[0]) return false;
  const std::int64_t size = first.size() / first.shape()[0];
  for (std::int64_t i = row * size; i < (row + 1) * size; ++i) {
    if (!same_element(first, second, i)) return false;
  }
  return true;
}

}  // namespace

std::string obstacle_to_batching(const Engine& engine) {
  if (engine.inputs().empty()) return "the model has no inputs";
  for (const std::vector<Port>& ports : {engine.inputs(), engine.outputs()}) {
    for (const Port& port : ports) {
      if (port.shape && !port.shape->empty() && port.shape->front() < 0) continue;
      return fmt::format("'{}' has no dynamic first axis", port.name);
    }
  }
  std::map<std::string, Shape> row_shapes;
  for (const std::int64_t rows : {2, 3}) {
    std::map<std::string, Shape> shapes;
    for (const Port& port : inputs_with_rows(engine, rows)) shapes[port.name] = port.range.opt;
    try {
      for (const auto& [name, shape] : engine.output_shapes(shapes)) {
        const Shape row(shape.value().begin() + 1, shape->end());
        if (shape->front() == rows && row_shapes.try_emplace(name, row).first->second == row) continue;
        return fmt::format("'{}' does not have one row for each row of the inputs", name);
      }
    } catch (const Error& error) {
      return fmt::format("the inputs cannot all have {} rows: {}", rows, error.what());
    }
  }
  return "";
}

bool mixes_rows(const Engine& engine) {
  const std::int64_t rows = std::max<std::int64_t>(2, engine.inputs().front().range.opt.at(0));
  try {
    const std::vector<Port> ports = inputs_with_rows(engine, rows);
    const Inputs inputs = seeded_inputs(ports);
    const Inputs other = seeded_inputs(ports, 1);
    Context context = engine.make_context();
    const auto run = [&](const Inputs& given) {
      context.seed(0);
      return context.run(bindings_of(given));
    };
    // At one shape, results repeat bit for bit.
    const Named<Tensor> before = run(inputs);
    for (const std::int64_t changed : {std::int64_t{0}, rows - 1}) {
      for (const auto& [name, after] : run(with_row_of(other, changed, inputs))) {
        if (!same_row(before.at(name), after, rows - 1 - changed)) return true;
      }
    }
  } catch (const Error& error) {
    notice("requests are taken to be independent, since a trial failed: {}", error.what());
  }
  return false;
}

}  // namespace propfan::cli
