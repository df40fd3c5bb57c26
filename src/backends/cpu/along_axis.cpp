// ArgReduce, PrefixScan, and the Reduces that the float kernel leaves: a row, or a band of columns, at a time.
#include <limits>

#include "backends/cpu/kernels.h"
#include "ir/scalar_ops.h"

namespace propfan::cpu {
namespace {

using ir::Op;

/// Null if there is none.
AxisFunction function_for(const Routines& simd, const ir::Node& node) {
  if (node.op != Op::Reduce && node.op != Op::ArgReduce && node.op != Op::PrefixScan) return nullptr;
  const std::optional<ir::Scalar> op = ir::find_scalar(node.attributes.text("op"));
  AxisWork work = node.op == Op::Reduce ? AxisWork::total : AxisWork::running_total;
  if (node.op == Op::ArgReduce) work = node.attributes.flag("last") ? AxisWork::last_place : AxisWork::first_place;
  return op ? simd.find_axis_function(work, *op, node.input(0).element()) : nullptr;
}

ir::Ints axes_of(const ir::Node& node) {
  return node.op == Op::Reduce ? node.attributes.ints("axes") : ir::Ints{node.attributes.integer("axis")};
}

LaunchPtr plan_along_axis(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.input(0), symbols);
  const ir::Ints axes = axes_of(node);
  const Index outer = count_of(shape, 0, axes.front());
  const Index length = count_of(shape, axes.front(), axes.back() + 1);
  const Index inner = count_of(shape, axes.back() + 1, shape.size());
  if (length == 0 || length > std::numeric_limits<std::int32_t>::max()) return plan_evaluated(node, symbols);
  const Index result_length = node.op == Op::PrefixScan ? length : 1;
  const auto bytes = static_cast<Index>(size_of(node.input(0).element()));
  const auto result_bytes = static_cast<Index>(size_of(node.type().element));

  const Index width = std::min(most_axis_columns, round_up(divide_up(outer * inner, resources.threads), line_floats));
  const Index bands = divide_up(inner, width);
  const Split split(resources, outer * bands, 10 + 0.2 * static_cast<double>(length * std::min(width, inner)));
  return make_launch([=, function = function_for(resources.simd, node)](const Arguments& arguments) {
    const auto* x = static_cast<const std::byte*>(arguments.inputs[0]);
    auto* y = static_cast<std::byte*>(arguments.outputs[0]);
    split.run([&](Index begin, Index end, int /*slot*/) {
      for (Index item = begin, plane = begin / bands, column = begin % bands * width; item < end; ++item) {
        function(x + (plane * length * inner + column) * bytes,
                 y + (plane * result_length * inner + column) * result_bytes, length, inner,
                 std::min(width, inner - column));
        if ((column += width) < inner) continue;
        column = 0;
        ++plane;
      }
    });
  });
}

}  // namespace

bool works_along_axis(const Routines& simd, const ir::Node& node) {
  return function_for(simd, node) != nullptr && are_neighbours(axes_of(node));
}

KernelPtr make_along_axis(const Resources& resources, const ir::Node& node) {
  return make_kernel("vectors", [&](SymbolValues symbols) { return plan_along_axis(resources, node, symbols); });
}

}  // namespace propfan::cpu
