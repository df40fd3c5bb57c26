// The copy is a Gather from the memory that the view spans. Sizes and strides reach it as the shapes of empty inputs,
// so that a new stride costs a plan and no compilation.
#include "engine/strided.h"

#include "engine/buffers.h"
#include "ir/build.h"

namespace propfan::engine {
namespace {

constexpr std::int64_t typical_size = 32;

/// Inputs: the memory, then for each axis [0, size, stride if it is positive, -stride if it is negative].
ir::GraphPtr make_graph(DataType type, int rank) {
  const auto graph = std::make_shared<ir::Graph>();
  const ir::Expr memory = graph->add_input("memory", {type, {graph->new_symbol()}});
  ir::Expr index = ir::scalar(*graph, DataType::int64, 0);
  for (int axis = 0; axis < rank; ++axis) {
    const Dim size = graph->new_symbol();
    const Dim forward = graph->new_symbol();
    const Dim backward = graph->new_symbol();
    graph->add_input(text("axis {}", axis), {DataType::uint8, {0, size, forward, backward}});
    index = index + ir::iota_along(*graph, size, axis, rank) * ir::dim_scalar(*graph, forward - backward) +
            ir::dim_scalar(*graph, (size - 1) * backward);
  }
  graph->add_output("dense", ir::gather(memory, index, 0));
  return graph;
}

}  // namespace

std::shared_ptr<const runtime::Routine> StridedRoutines::get(DataType type, std::size_t rank, runtime::Target& target) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const runtime::Routine>& routine = routines_[{type, rank}];
  if (!routine) {
    const ir::GraphPtr graph = make_graph(type, static_cast<int>(rank));
    // The kernel may be tried at these sizes, so every index must be valid.
    std::vector<std::int64_t> sizes = {typical_size};
    for (std::size_t axis = 0; axis < rank; ++axis)
      sizes.insert(sizes.end(), {axis + 1 == rank ? typical_size : 2, 0, 0});
    routine = std::make_shared<const runtime::Routine>(graph, runtime::Typical(sizes), target);
  }
  return routine;
}

std::shared_ptr<void> StridedCopier::copy(const TensorView& view) {
  const std::size_t rank = view.shape.size();
  std::unique_ptr<runtime::Runner>& runner = runners_[{view.type, rank}];
  if (!runner) runner = std::make_unique<runtime::Runner>(routines_.get(view.type, rank, target_), executor_);
  const Extent extent(view);
  runtime::Slot& memory = runner->inputs[0];
  memory.reset(view.type, {static_cast<std::int64_t>((extent.end - extent.begin) / size_of(view.type))});
  memory.device = runtime::borrowed(static_cast<std::byte*>(view.data) -
                                    (reinterpret_cast<std::uintptr_t>(view.data) - extent.begin));
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const std::int64_t stride = view.shape[axis] == 1 ? 0 : view.strides[axis];
    runner->inputs[axis + 1].reset(
        DataType::uint8, {0, view.shape[axis], std::max<std::int64_t>(stride, 0), std::max<std::int64_t>(-stride, 0)});
  }
  runner->bind();
  runner->run();
  executor_.on_device(runner->outputs[0]);  // a back end can leave a type to the host
  std::shared_ptr<void> dense = runner->outputs[0].device;
  runner->release();
  return dense;
}

}  // namespace propfan::engine
