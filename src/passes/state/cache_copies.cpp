// A graph for caches has a symbol for the batch size, one for the rows and one for the capacity.
#include "passes/state/cache_copies.h"

#include "ir/build.h"

namespace propfan::passes {

using namespace ir;

namespace {

class Copies {
 public:
  Copies(const Graph& portable, const StepGraph& step) : portable_(portable), step_(step) {
    for (const Cache& cache : step.caches) {
      Dims& shape = shapes_.emplace_back(step.graph->inputs()[cache.ports.input].value.shape());
      shape[0] = batch;
      for (const int axis : {1, 3}) shape[axis] = shape[axis].is_constant() ? shape[axis] : graph->new_symbol();
    }
  }

  [[nodiscard]] DataType models_type(std::size_t cache) const {
    return portable_.inputs()[step_.caches[cache].ports.input].value.element();
  }

  /// An input for each cache.
  Exprs add_inputs(bool are_buffers) {
    Exprs inputs;
    for (std::size_t i = 0; i < shapes_.size(); ++i) {
      Type type{are_buffers ? step_.caches[i].stored : models_type(i), shapes_[i]};
      type.shape[2] = are_buffers ? capacity : rows;
      inputs.push_back(graph->add_input(text("cache {}", graph->inputs().size()), type));
    }
    return inputs;
  }

  const GraphPtr graph = std::make_shared<Graph>();
  const Dim batch = graph->new_symbol();
  const Dim rows = graph->new_symbol();
  const Dim capacity = graph->new_symbol();

 private:
  const Graph& portable_;
  const StepGraph& step_;
  std::vector<Dims> shapes_;
};

}  // namespace

GraphPtr make_cache_entry(const Graph& portable, const StepGraph& step) {
  Copies copies(portable, step);
  const Exprs caches = copies.add_inputs(false);
  copies.graph->add_input("capacity", {DataType::uint8, {0, copies.capacity}});
  const Attributes amounts =
      Attributes().set_dims("before", Dims(4)).set_dims("after", {0, 0, copies.capacity - copies.rows, 0});
  for (std::size_t i = 0; i < caches.size(); ++i) {
    const Expr x = to_stored_type(caches[i], step.caches[i]);
    copies.graph->add_output(text("buffer {}", i), emit(*copies.graph, Op::Pad, {x, scalar_like(x, 0)}, amounts));
  }
  return copies.graph;
}

GraphPtr make_cache_exit(const Graph& portable, const StepGraph& step) {
  Copies copies(portable, step);
  Graph& graph = *copies.graph;
  const Exprs buffers = copies.add_inputs(true);
  graph.add_input("rows", {DataType::uint8, {0, copies.rows}});
  const Expr lengths = graph.add_input("lengths", {DataType::int64, {copies.batch}});
  const Exprs rests = step.growth.form == Growth::Form::overwrite ? copies.add_inputs(false) : Exprs{};
  const Expr is_filled = iota_along(graph, copies.rows, 2, 4) < reshape(lengths, {copies.batch, 1, 1, 1});
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    Expr x = cast(slice_axis(buffers[i], 2, 0, copies.rows), copies.models_type(i));
    if (step.growth.form != Growth::Form::append)
      x = select(is_filled, x, rests.empty() ? scalar_like(x, 0) : rests[i]);
    graph.add_output(text("cache {}", i), x);
  }
  return copies.graph;
}

GraphPtr make_narrowing(const Graph& portable, const StepGraph& step) {
  const auto graph = std::make_shared<Graph>();
  for (const Cache& cache : step.narrowed) {
    const Port& port = portable.inputs()[cache.ports.input];
    Type type = port.value.type();
    for (Dim& size : type.shape) size = size.is_constant() ? size : graph->new_symbol();
    graph->add_output(port.name, to_stored_type(graph->add_input(port.name, type), cache));
  }
  return graph;
}

}  // namespace propfan::passes
