// MatMul as a Product. Either operand may be a View.
#include "backends/cpu/paired_weights.h"
#include "backends/cpu/product.h"
#include "backends/cpu/weight_views.h"

namespace propfan::cpu {
namespace {

RightOperand right_operand(ir::Expr b, SymbolValues symbols) {
  const Axes axes = make_axes(shape_of(b, symbols), strides_of(b, symbols), b.rank());
  return {{axes.begin(), axes.end() - 2}, axes[axes.size() - 2], axes.back()};
}

LaunchPtr plan_matmul(const Resources& resources, const ir::Node& node, SymbolValues symbols, const Panels& packed,
                      const Panels& second_half) {
  const ir::Expr a = node.input(0);
  ProductLayout layout{.right = right_operand(node.input(1), symbols), .second_half = second_half};
  // With one right operand for the whole batch, all rows form one matrix.
  const Axes axes = make_axes(shape_of(a, symbols), strides_of(a, symbols), a.rank() - 1);
  const auto first_row_axis = axes.begin() + std::ssize(layout.right.batch);
  layout.left_batch.assign(axes.begin(), first_row_axis);
  layout.left_rows.assign(first_row_axis, axes.end());
  layout.left_runs = {{0, layout.right.depth.size}};
  layout.result_row_stride = (second_half.memory ? 2 : 1) * layout.right.columns.size;
  layout.result_batch_stride = count_of(layout.left_rows) * layout.result_row_stride;

  const Product product(resources, std::move(layout), packed);
  const Activation activation = find_activation(resources.simd, node);
  return make_product_launch(
      [=](const Arguments& arguments, const Finish& finish) {
        product.run(floats(arguments, 0), floats(arguments, 1), destination(arguments, activation),
                    workspace_floats(arguments), finish);
      },
      product.workspace_floats() * float_bytes, product.has_bands());
}

}  // namespace

KernelPtr make_matmul(const Resources& resources, const ir::Node& node) {
  std::vector<std::size_t> unread;
  const auto pack = [&](std::size_t input) -> Panels {
    const ir::Expr weights = stored_weights(node.input(input));
    if (!weights) return {};
    unread.push_back(input);
    return pack_narrowest(resources, weights, right_operand(node.input(input), {}));
  };
  const Panels packed = pack(1);
  const Panels second_half = has_paired_weights(node) ? pack(second_half_input) : Panels{};
  const auto plan = [&resources, &node, packed, second_half](SymbolValues symbols) {
    return plan_matmul(resources, node, symbols, packed, second_half);
  };
  return make_packed_kernel(packed.is_narrow() ? text("direct {}", packed.type) : "direct", plan, std::move(unread));
}

}  // namespace propfan::cpu
