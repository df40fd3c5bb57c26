// Concat, Pad and Gather, as copies of bytes.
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

template <class Integer>
LaunchPtr plan_gather(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.input(0), symbols);
  const Index axis = node.attributes.integer("axis");
  const Index size = shape[axis];
  const Index count = element_count(shape_of(node.input(1), symbols));
  const Index row_bytes = count_of(shape, axis + 1, shape.size()) * element_bytes(node);
  const Split split(resources, count_of(shape, 0, axis) * count, 2 + 0.05 * static_cast<double>(row_bytes));
  return make_launch([=, &node](const Arguments& arguments) {
    const auto* indices = static_cast<const Integer*>(arguments.inputs[1]);
    auto* result = static_cast<std::byte*>(arguments.outputs[0]);
    split.run([&](Index begin, Index end, int /*slot*/) {
      const std::byte* table = bytes(arguments, 0) + begin / count * size * row_bytes;
      for (Index item = begin, place = begin % count; item < end; ++item) {
        const Index index = indices[place];
        if (index < -size || index >= size) fail_index(node, index, size);
        copy(result + item * row_bytes, table + (index < 0 ? index + size : index) * row_bytes, row_bytes);
        if (++place == count) {
          place = 0;
          table += size * row_bytes;
        }
      }
    });
  });
}

}  // namespace

KernelPtr make_concat(const Resources& resources, const ir::Node& node) {
  return make_kernel("copy", [&](SymbolValues symbols) { return plan_concat(resources, node, symbols); });
}

KernelPtr make_pad(const Resources& resources, const ir::Node& node) {
  return make_kernel("copy", [&](SymbolValues symbols) { return plan_pad(resources, node, symbols); });
}

KernelPtr make_gather(const Resources& resources, const ir::Node& node) {
  auto* plan = node.input(1).element() == DataType::int32 ? plan_gather<std::int32_t> : plan_gather<std::int64_t>;
  return make_kernel("copy",
                     [&resources, &node, plan](SymbolValues symbols) { return plan(resources, node, symbols); });
}

}  // namespace propfan::cpu
