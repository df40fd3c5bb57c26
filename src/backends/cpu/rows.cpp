// Norm and Softmax, a row at a time.
#include "backends/cpu/float_mode.h"
#include "backends/cpu/kernels.h"

namespace propfan::cpu {
namespace {

Split split_rows(const Resources& resources, Index rows, Index length) {
  return {resources, rows, 20 + 0.2 * static_cast<double>(length)};
}

LaunchPtr plan_norm(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.result(), symbols);
  const Index length = shape.back();
  const Split split = split_rows(resources, element_count(shape) / length, length);
  const auto epsilon = static_cast<float>(node.attributes.real("epsilon"));
  const bool centre = node.attributes.flag("centre");
  return make_launch([=, &simd = resources.simd](const Arguments& arguments) {
    split.run([&](Index begin, Index end, int /*slot*/) {
      simd.normalise(floats(arguments, 0) + begin * length, floats(arguments, 1), floats(arguments, 2),
                     result_floats(arguments) + begin * length, end - begin, length, epsilon, centre);
    });
  });
}

/// Along an axis that is not the last: a few columns at a time become rows, and go back.
LaunchPtr plan_column_softmax(const Resources& resources, Index outer, Index length, Index inner, bool log) {
  const Index width = std::min(inner, line_floats);
  const Index bands = divide_up(inner, width);
  const Split split = split_rows(resources, outer * bands, (length + 100) * width);
  const Index band_floats = round_up(length * width, line_floats);
  const auto run = [=, &simd = resources.simd](const Arguments& arguments) {
    split.run([&](Index begin, Index end, int slot) {
      float* x = workspace_floats(arguments) + 2 * band_floats * slot;
      float* y = x + band_floats;
      for (Index band = begin; band < end; ++band) {
        const Index column = band % bands * width;
        const Index columns = std::min(width, inner - column);
        const Index at = band / bands * length * inner + column;
        simd.transpose(floats(arguments, 0) + at, inner, x, length, length, columns);
        for (Index row = 0; row < columns; ++row) {
          simd.softmax(x + row * length, y + row * length, length, log, FloatMode::keeps_denormals());
        }
        simd.transpose(y, length, result_floats(arguments) + at, inner, columns, length);
      }
    });
  };
  return make_launch(run, 2 * band_floats * split.threads() * float_bytes);
}

LaunchPtr plan_softmax(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.result(), symbols);
  const Index axis = node.attributes.integer("axis");
  const Index outer = count_of(shape, 0, axis);
  const Index length = shape[axis];
  const Index inner = count_of(shape, axis + 1, shape.size());
  const bool log = node.attributes.flag("log");
  if (inner > 1) return plan_column_softmax(resources, outer, length, inner, log);
  const Split split = split_rows(resources, outer, length);
  return make_launch([=, &simd = resources.simd](const Arguments& arguments) {
    split.run([&](Index begin, Index end, int /*slot*/) {
      for (Index at = begin * length; at < end * length; at += length) {
        simd.softmax(floats(arguments, 0) + at, result_floats(arguments) + at, length, log,
                     FloatMode::keeps_denormals());
      }
    });
  });
}

}  // namespace

KernelPtr make_norm(const Resources& resources, const ir::Node& node) {
  return make_kernel("rows", [&](SymbolValues symbols) { return plan_norm(resources, node, symbols); });
}

KernelPtr make_softmax(const Resources& resources, const ir::Node& node) {
  return make_kernel("rows", [&](SymbolValues symbols) { return plan_softmax(resources, node, symbols); });
}

}  // namespace propfan::cpu
