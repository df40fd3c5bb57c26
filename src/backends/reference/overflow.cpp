// Tells an overflow from an infinity that came in, by computing the node again in float32.
#include "backends/reference/overflow.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "eval/evaluate.h"

namespace propfan::reference {
namespace {

bool is_infinity(std::uint16_t bits) { return (bits & 0x7fffU) == 0x7c00U; }

Tensor compute_wide(const ir::Node& node, SymbolValues symbols, std::span<void* const> addresses) {
  ir::Graph graph;
  graph.reserve_symbols(node.graph->symbol_count());
  ir::Exprs inputs(node.inputs.size());
  std::vector<Tensor> operands(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ir::Expr input = node.inputs[i];
    if (!input) continue;
    operands[i] = Tensor::copy_of({addresses[i], input.element(), evaluate(input.shape(), symbols)});
    if (input.element() == DataType::float16) operands[i] = operands[i].converted(DataType::float32);
    inputs[i] = graph.add_input(text("{}", i), {operands[i].type(), input.shape()});
  }
  ir::Attributes attributes = node.attributes;
  if (attributes.has("type")) attributes.set_type("type", DataType::float32);
  return eval::evaluate(graph.add(node.op, std::move(inputs), std::move(attributes)), symbols, operands).at(0);
}

}  // namespace

bool has_overflowed(const ir::Node& node, SymbolValues symbols, const runtime::Arguments& arguments) {
  const auto count = static_cast<std::size_t>(element_count(evaluate(node.type().shape, symbols)));
  const std::span result(static_cast<const std::uint16_t*>(arguments.outputs[0]), count);
  if (std::ranges::none_of(result, is_infinity)) return false;
  const Tensor wide = compute_wide(node, symbols, arguments.inputs);
  for (std::size_t i = 0; i < count; ++i) {
    if (is_infinity(result[i]) && std::isfinite(wide.data<float>()[i])) return true;
  }
  return false;
}

}  // namespace propfan::reference
