// A graph for caches has a symbol for the batch size, one for the capacity, and one for the rows of each growth.
#include "passes/state/cache_copies.h"

#include "ir/build.h"

namespace propfan::passes {

using namespace ir;

namespace {

class Copies {
 public:
  Copies(const Graph& portable, const StepGraph& step) : portable_(portable), step_(step) {
    while (rows.size() < step.growths.size()) rows.push_back(graph->new_symbol());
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
      type.shape[2] = are_buffers ? capacity : rows[step_.caches[i].growth];
      inputs.push_back(graph->add_input(text("cache {}", graph->inputs().size()), type));
    }
    return inputs;
  }

  const GraphPtr graph = std::make_shared<Graph>();
  const Dim batch = graph->new_symbol();
  const Dim capacity = graph->new_symbol();
  Dims rows;  // by growth

 private:
  const Graph& portable_;
  const StepGraph& step_;
  std::vector<Dims> shapes_;
};

/// Of each sequence in a buffer, `count` rows from its own first one [B, 1, 1]. Past the end, the last row repeats.
Expr rows_from(Expr buffer, Expr firsts, const Dim& count) {
  Graph& graph = buffer.graph();
  const Dims& shape = buffer.shape();
  const Expr rows = map(Scalar::min, firsts + iota(graph, count), dim_scalar(graph, shape[2] - 1));
  const Expr lines = reshape(iota(graph, shape[0] * shape[1]), {shape[0], shape[1], 1});
  const Expr table = reshape(buffer, {shape[0] * shape[1] * shape[2], shape[3]});
  return gather(table, (lines * dim_scalar(graph, shape[2])) + rows, 0);
}

}  // namespace

GraphPtr make_cache_entry(const Graph& portable, const StepGraph& step) {
  Copies copies(portable, step);
  const Exprs caches = copies.add_inputs(false);
  copies.graph->add_input("capacity", {DataType::uint8, {0, copies.capacity}});
  for (std::size_t i = 0; i < caches.size(); ++i) {
    const Attributes amounts =
        Attributes().set_dims("before", Dims(4)).set_dims("after", {0, 0, copies.capacity - caches[i].dim(2), 0});
    const Expr x = to_stored_type(caches[i], step.caches[i]);
    copies.graph->add_output(text("buffer {}", i), emit(*copies.graph, Op::Pad, {x, scalar_like(x, 0)}, amounts));
  }
  return copies.graph;
}

GraphPtr make_cache_exit(const Graph& portable, const StepGraph& step) {
  Copies copies(portable, step);
  Graph& graph = *copies.graph;
  const Exprs buffers = copies.add_inputs(true);
  Exprs lengths;
  for (const Growth& growth : step.growths) {
    const std::size_t i = lengths.size();
    graph.add_input(text("rows {}", i), {DataType::uint8, {0, copies.rows[i]}});
    lengths.push_back(
        graph.add_input(text("lengths {}", i), {DataType::int64, {copies.batch, growth.slides() ? 2 : 1}}));
  }
  const Exprs rests = step.is_fixed() ? copies.add_inputs(false) : Exprs{};
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const std::size_t index = step.caches[i].growth;
    const Dim& rows = copies.rows[index];
    const auto column = [&](int at) { return reshape(slice_axis(lengths[index], 1, at, 1), {copies.batch, 1, 1}); };
    Expr x = step.growths[index].slides() ? rows_from(buffers[i], column(1), rows) : slice_axis(buffers[i], 2, 0, rows);
    x = cast(x, copies.models_type(i));
    if (step.growths[index].form != Growth::Form::append) {
      const Expr is_filled = iota_along(graph, rows, 2, 4) < unsqueeze(column(0), 3);
      x = select(is_filled, x, rests.empty() ? scalar_like(x, 0) : rests[i]);
    }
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
