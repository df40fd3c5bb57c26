// Concat and Pad, as copies of bytes.
#include <cstring>

#include "backends/cpu/strided.h"

namespace propfan::cpu {
namespace {

Index element_bytes(const ir::Node& node) { return static_cast<Index>(size_of(node.type().element)); }
const std::byte* bytes(const Arguments& arguments, std::size_t index) {
  return static_cast<const std::byte*>(arguments.inputs[index]);
}

/// The commonest short copy needs no call.
void copy(std::byte* to, const std::byte* from, Index count) {
  count == float_bytes ? std::memcpy(to, from, float_bytes) : std::memcpy(to, from, count);
}

LaunchPtr plan_concat(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.result(), symbols);
  const Index axis = node.attributes.integer("axis");
  const Index inner_bytes = count_of(shape, axis + 1, shape.size()) * element_bytes(node);
  const Index row_bytes = shape[axis] * inner_bytes;
  std::vector<Index> lengths;  // in bytes, within a row of the result
  for (const ir::Expr part : node.inputs) lengths.push_back(part.dim(axis).evaluate(symbols) * inner_bytes);
  // Items are bytes of the result, so that a single long row is shared out too.
  const Split split(resources, count_of(shape, 0, axis) * row_bytes, 0.03);
  return make_launch([=](const Arguments& arguments) {
    auto* result = static_cast<std::byte*>(arguments.outputs[0]);
    split.run([&](Index begin, Index end, int /*slot*/) {
      for (Index row = begin / row_bytes, at = row * row_bytes; at < end; ++row) {
        for (std::size_t part = 0; part < lengths.size(); at += lengths[part++]) {
          const Index first = std::max(at, begin);
          const Index count = std::min(at + lengths[part], end) - first;
          if (count > 0) copy(result + first, bytes(arguments, part) + row * lengths[part] + first - at, count);
        }
      }
    });
  });
}

LaunchPtr plan_pad(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  if (node.result().rank() == 0) return plan_evaluated(node, symbols);
  const Padding padding(shape_of(node.input(0), symbols), evaluate(node.attributes.dims("before"), symbols),
                        evaluate(node.attributes.dims("after"), symbols), element_bytes(node));
  return make_launch([=, &resources](const Arguments& arguments) {
    padding.run(resources, arguments.inputs[0], arguments.inputs[1], arguments.outputs[0]);
  });
}

}  // namespace

KernelPtr make_concat(const Resources& resources, const ir::Node& node) {
  return make_kernel("copy", [&](SymbolValues symbols) { return plan_concat(resources, node, symbols); });
}

KernelPtr make_pad(const Resources& resources, const ir::Node& node) {
  return make_kernel("copy", [&](SymbolValues symbols) { return plan_pad(resources, node, symbols); });
}

}  // namespace propfan::cpu
