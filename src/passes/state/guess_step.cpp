// It goes by the names of inputs and axes, which are only hints. A wrong guess costs a program that never runs.
#include "passes/state/guess_step.h"

#include <algorithm>

#include "core/types.h"

namespace propfan::passes {
namespace {

/// Unlike what other axes are likely to have.
constexpr std::int64_t past_length = 37;

bool mentions(std::string_view name, std::string_view word) { return name.find(word) != std::string_view::npos; }

/// Raises each size that is less than a number which the model states for it, such as a sliding cache's window.
void meet_minima(const ir::Graph& graph, std::vector<std::int64_t>& sizes) {
  for (const ir::Requirement& requirement : graph.requirements()) {
    std::vector<int> involved;
    requirement.condition.collect_symbols(involved);
    if (involved.size() != 1) continue;
    for (const Dim& stated : requirement.arguments) {
      std::int64_t& size = sizes[involved[0]];
      if (stated.is_constant() && requirement.condition.evaluate(sizes) == 0) size = std::max(size, stated.constant());
    }
  }
}

}  // namespace

std::vector<std::int64_t> guess_step(const ir::Graph& graph, std::span<const Control> controls, SymbolValues typical) {
  std::vector<std::int64_t> sizes(typical.begin(), typical.end());
  sizes.resize(graph.symbol_count());
  for (const ir::Port& port : graph.inputs()) {
    if (mentions(port.name, "encoder") || mentions(port.name, "cross")) continue;
    const Dims& shape = port.value.shape();
    for (std::size_t axis = 1; axis < shape.size(); ++axis) {
      if (!shape[axis].is_symbol()) continue;
      std::int64_t& size = sizes[shape[axis].symbol_number()];
      if (mentions(port.name, "mask")) {
        size = axis + 1 == shape.size() ? past_length + 1 : 1;
      } else if (shape.size() == 4 && is_float(port.value.element())) {
        size = axis == 2 ? past_length : size;
      } else if (axis == 1 && (!is_float(port.value.element()) || mentions(port.name, "embed"))) {
        size = 1;
      }
    }
  }
  meet_minima(graph, sizes);
  for (const Control& control : controls) {
    sizes.push_back(graph.inputs()[control.input].value.element() == DataType::boolean ? 1 : past_length + 1);
  }
  return sizes;
}

}  // namespace propfan::passes
