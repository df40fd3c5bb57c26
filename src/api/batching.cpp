// Whether requests may be joined: the shapes of the ports, which give the plainer reasons, and then the proof.
#include "compile/batching/proof.h"
#include "core/guard.h"
#include "engine/engine_impl.h"

namespace propfan {
namespace {

std::string obstacle_in_shapes(const Engine& engine) {
  if (engine.inputs().empty()) return "the model has no inputs";
  for (const std::vector<Port>& ports : {engine.inputs(), engine.outputs()}) {
    for (const Port& port : ports) {
      if (port.shape && !port.shape->empty() && port.shape->front() < 0) continue;
      return text("'{}' has no dynamic first axis", port.name);
    }
  }
  std::map<std::string, Shape> row_shapes;
  for (const std::int64_t rows : {2, 3}) {
    std::map<std::string, Shape> shapes;
    for (const Port& port : engine.inputs()) (shapes[port.name] = port.range.opt).at(0) = rows;
    try {
      for (const auto& [name, shape] : engine.output_shapes(shapes)) {
        const Shape row(shape.value().begin() + 1, shape->end());
        if (shape->front() == rows && row_shapes.try_emplace(name, row).first->second == row) continue;
        return text("'{}' does not have one row for each row of the inputs", name);
      }
    } catch (const Error& error) {
      return text("the inputs cannot all have {} rows: {}", rows, error.what());
    }
  }
  return "";
}

}  // namespace

std::string Engine::obstacle_to_batching() const {
  return api::guarded([&]() -> std::string {
    if (std::string obstacle = obstacle_in_shapes(*this); !obstacle.empty()) return obstacle;
    try {
      const runtime::WeightStore::Reading reading(impl_->weights);
      return compile::batching::find_row_dependence(*impl_->graph);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) throw;
      return error.what();  // a formula for a size has grown beyond the limits
    }
  });
}

}  // namespace propfan
