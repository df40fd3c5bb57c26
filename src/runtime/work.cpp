// Counts a layer's bytes and operations from its types.
#include "runtime/work.h"

#include <algorithm>

#include "core/types.h"
#include "ir/recurrence.h"
#include "passes/match.h"

namespace propfan::runtime {
namespace {

using ir::Op;

class Counter {
 public:
  explicit Counter(SymbolValues symbols) : symbols_(symbols) {}

  [[nodiscard]] double operations(const ir::Node& node) const {
    switch (node.op) {
      case Op::MatMul:
        return 2 * elements(node.result()) * size(node.inputs[0].dim(-1));
      case Op::Conv:
        return 2 * elements(node.result()) * elements(node.inputs[1]) / size(node.inputs[1].dim(0));
      case Op::Attention:
        return attention(node);
      case Op::Recurrence: {
        const ir::Recurrence recurrence(node);
        return size(recurrence.steps) * static_cast<double>(recurrence.chains) * operations(recurrence.step);
      }
      case Op::Fused:
      case Op::Product:
        return operations(*node.graphs[0]);
      default:
        return 0;
    }
  }

  /// How many elements of that input the node needs.
  [[nodiscard]] double elements_read(const ir::Node& node, std::size_t input) const {
    const double all = elements(node.inputs[input]);
    if (node.op == Op::Fused || node.op == Op::Product) return elements_read(node.graphs[0]->inputs()[input].value);
    if (node.op == Op::Reshape || node.op == Op::Transpose) return elements_read(node.result());
    const bool picks = input == 0 && (node.op == Op::Slice || node.op == Op::Gather);
    return picks ? std::min(all, elements(node.result())) : all;
  }

  [[nodiscard]] double elements(ir::Expr value) const { return size(product(value.shape())); }

 private:
  [[nodiscard]] double size(const Dim& dim) const { return static_cast<double>(dim.evaluate(symbols_)); }

  [[nodiscard]] double operations(const ir::Graph& body) const {
    double total = 0;
    for (const ir::Node* node : body.nodes()) total += operations(*node);
    return total;
  }

  [[nodiscard]] double attention(const ir::Node& node) const {
    const double hidden = node.attributes.flag("causal") ? (size(node.inputs[0].dim(1)) - 1) / 2 : 0;
    const double keys = std::max(size(node.inputs[1].dim(1)) - hidden, 0.0);
    return 2 * keys * (elements(node.inputs[0]) + elements(node.result()));
  }

  /// Of a value in a region's body, by all its readers.
  [[nodiscard]] double elements_read(ir::Expr value) const {
    const ir::Graph& body = value.graph();
    if (std::ranges::count(body.outputs(), value, &ir::Port::value) != 0) return elements(value);
    double total = 0;
    for (const ir::Node* reader : body.nodes()) {
      for (std::size_t i = 0; i < reader->inputs.size(); ++i) {
        if (reader->inputs[i] == value) total += elements_read(*reader, i);
      }
    }
    return std::min(total, elements(value));
  }

  SymbolValues symbols_;
};

}  // namespace

Work work_of(const ir::Node& node, SymbolValues symbols) {
  const Counter counter(symbols);
  const auto bytes_each = [](ir::Expr value) { return static_cast<double>(size_of(value.element())); };
  Work work = {.operations = counter.operations(node)};
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    const ir::Expr input = node.inputs[i];
    // Only the data says how much of a cache is filled.
    const bool is_cache = input && node.op == Op::CachedAttention && (i == 3 || i == 4);
    if (!input || !input.type().is_tensor() || is_cache) continue;
    const ir::Expr stored = passes::without_view(input);
    work.bytes += std::min(counter.elements_read(node, i), counter.elements(stored)) * bytes_each(stored);
  }
  for (const ir::Expr result : node.results()) {
    if (result.type().is_tensor()) work.bytes += counter.elements(result) * bytes_each(result);
  }
  return work;
}

}  // namespace propfan::runtime
