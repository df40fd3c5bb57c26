// MatMul as a Product. Either operand may be a View.
#include "backends/cpu/product.h"
#include "backends/cpu/tied_tables.h"

namespace propfan::cpu {
namespace {

RightOperand right_operand(ir::Expr b, SymbolValues symbols) {
  const Axes axes = make_axes(shape_of(b, symbols), strides_of(b, symbols), b.rank());
  return {{axes.begin(), axes.end() - 2}, axes[axes.size() - 2], axes.back()};
}

LaunchPtr plan_matmul(const Resources& resources, const ir::Node& node, SymbolValues symbols, const float* packed) {
  const ir::Expr a = node.input(0);
  ProductLayout layout{.right = right_operand(node.input(1), symbols)};
  // With one right operand for the whole batch, all rows form one matrix.
  const Axes axes = make_axes(shape_of(a, symbols), strides_of(a, symbols), a.rank() - 1);
  const auto first_row_axis = axes.begin() + std::ssize(layout.right.batch);
  layout.left_batch.assign(axes.begin(), first_row_axis);
  layout.left_rows.assign(first_row_axis, axes.end());
  layout.left_runs = {{0, layout.right.depth.size}};
  layout.result_row_stride = layout.right.columns.size;
  layout.result_batch_stride = count_of(layout.left_rows) * layout.result_row_stride;

  const Product product(resources, std::move(layout), packed);
  const Activation activation = find_activation(resources.simd, node);
  return make_launch(
      [=](const Arguments& arguments) {
        product.run(floats(arguments, 0), floats(arguments, 1), destination(arguments, activation),
                    workspace_floats(arguments));
      },
      product.workspace_floats() * float_bytes);
}

}  // namespace

KernelPtr make_matmul(const Resources& resources, const ir::Node& node) {
  const ir::Expr weights = is_tied_view(node.input(1)) ? node.input(1)->input(0) : node.input(1);
  const Packed packed =
      weights.is(ir::Op::Constant) ? pack_right(resources, weights, right_operand(node.input(1), {})) : nullptr;
  const auto plan = [&resources, &node, packed](SymbolValues symbols) {
    return plan_matmul(resources, node, symbols, packed.get());
  };
  return make_kernel("direct", plan, packed != nullptr);
}

}  // namespace propfan::cpu
