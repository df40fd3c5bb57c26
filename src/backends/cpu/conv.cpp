// Any convolution as a Product whose rows are the windows, read in place; and the choice among the other ways.
#include "backends/cpu/conv.h"

#include <optional>

#include "backends/cpu/product.h"

namespace propfan::cpu {
namespace {

RightOperand right_operand(const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.input(1), symbols);
  const Index groups = node.attributes.integer("groups");
  const Index depth = count_of(shape, 1, shape.size());
  const Index columns = shape[0] / groups;
  return {{{groups, columns * depth}}, {depth, 1}, {columns, depth}};
}

/// `input` is the shape of the input with its padding.
ProductLayout lay_out(const Geometry& geometry, const Shape& input, RightOperand right) {
  const Index groups = right.batch[0].size;
  const Index group_channels = geometry.input_channels / groups;
  ProductLayout layout{.left_batch = {{groups, group_channels}},
                       .left_rows = {{geometry.batch, count_of(input, 1, input.size())}},
                       .result_batch_stride = right.columns.size,
                       .result_row_stride = geometry.output_channels,
                       .bias_batch_stride = right.columns.size};
  Axes taps;
  for (std::size_t axis = 0; axis < geometry.kernel.size(); ++axis) {
    const Index stride = count_of(input, axis + 2, input.size());
    layout.left_rows.push_back({geometry.output[axis], geometry.strides[axis] * stride});
    taps.push_back({geometry.kernel[axis], geometry.dilations[axis] * stride});
  }
  for (Index tap = 0; tap < count_of(taps); ++tap) layout.left_runs.push_back({offset_of(taps, tap), group_channels});
  layout.right = std::move(right);
  return layout;
}

Shape around_spatial(Shape amounts) {
  amounts.insert(amounts.begin(), 0);
  amounts.push_back(0);
  return amounts;
}

KernelPtr make_direct(const Resources& resources, const ir::Node& node) {
  const float* weights = constant_floats(node.input(1));
  const Packed packed = weights != nullptr ? pack_right(resources, weights, right_operand(node, {})) : nullptr;
  const auto plan = [&resources, &node, packed](SymbolValues symbols) {
    return plan_direct(resources, node, symbols, packed.get());
  };
  return make_kernel("direct", plan, packed != nullptr);
}

Shape spatial(const Shape& shape) { return {shape.begin() + 1, shape.end() - 1}; }

/// For tiles of `size` x `size` results, where 1 is the direct way: the products for each pair of channels. Reading a
/// weight from memory costs about as much as 24 of them, but overlaps with them.
Index estimate_cost(const Geometry& geometry, Index size) {
  const Index tiles = geometry.batch * divide_up(geometry.output[0], size) * divide_up(geometry.output[1], size);
  return (size + 2) * (size + 2) * std::max<Index>(size == 1 ? tiles : tiles * 5 / 4, 24);
}

}  // namespace

Geometry::Geometry(const ir::Node& node, SymbolValues symbols, std::size_t least_rank)
    : batch(node.input(0).dim(0).evaluate(symbols)),
      input_channels(node.input(0).dim(-1).evaluate(symbols)),
      output_channels(node.result().dim(-1).evaluate(symbols)),
      input(spatial(shape_of(node.input(0), symbols))),
      output(spatial(shape_of(node.result(), symbols))),
      kernel(node.op == ir::Op::Window ? node.attributes.ints("kernel") : spatial(shape_of(node.input(1), symbols))),
      strides(node.attributes.ints("strides")),
      dilations(node.attributes.ints("dilations")),
      before(evaluate(node.attributes.dims("before"), symbols)),
      after(evaluate(node.attributes.dims("after"), symbols)) {
  while (input.size() < least_rank) {
    for (Shape* sizes : {&input, &output, &kernel, &strides, &dilations}) sizes->insert(sizes->begin(), 1);
    for (Shape* amounts : {&before, &after}) amounts->insert(amounts->begin(), 0);
  }
}

LaunchPtr plan_direct(const Resources& resources, const ir::Node& node, SymbolValues symbols, const float* packed) {
  const Geometry geometry(node, symbols);
  const Shape input = shape_of(node.input(0), symbols);
  const Padding padding(resources, input, around_spatial(geometry.before), around_spatial(geometry.after), float_bytes);
  const Index padded_floats =
      padding.padded_shape() == input ? 0 : round_up(element_count(padding.padded_shape()), line_floats);
  const Product product(resources, lay_out(geometry, padding.padded_shape(), right_operand(node, symbols)), packed);
  const Activation activation = find_activation(resources.simd, node);
  return make_launch(
      [=](const Arguments& arguments) {
        float* workspace = workspace_floats(arguments);
        const float zero = 0;
        if (padded_floats > 0) padding.run(floats(arguments, 0), &zero, workspace);
        product.run(padded_floats > 0 ? workspace : floats(arguments, 0), floats(arguments, 1),
                    destination(arguments, activation), workspace + padded_floats);
      },
      (padded_floats + product.workspace_floats()) * float_bytes);
}

std::vector<Tactic> conv_tactics(const Routines& simd, const ir::Node& node, SymbolValues typical) {
  if (is_depthwise(node)) return {{"depthwise", make_depthwise}};
  const Tactic direct{"direct", make_direct};
  if (suits_onednn(simd, node)) return {{"onednn", make_onednn}, direct};
  if (!suits_winograd(node)) return {direct};

  std::array<Index, 3> sizes = {1, 2, 4};
  const Geometry geometry(node, typical);
  std::ranges::stable_sort(sizes, {}, [&](Index size) { return estimate_cost(geometry, size); });
  std::vector<Tactic> tactics;
  for (const Index size : sizes) {
    if (estimate_cost(geometry, size) > 2 * estimate_cost(geometry, sizes[0])) break;
    const auto make = [size](const Resources& resources, const ir::Node& conv) {
      return make_winograd(resources, conv, size);
    };
    tactics.push_back(size == 1 ? direct : Tactic{text("winograd {0}x{0}", size), make});
  }
  return tactics;
}

}  // namespace propfan::cpu
