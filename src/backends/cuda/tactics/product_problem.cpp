// Reading a node's geometry, within the limits of TMA's im2col mode.
#include "backends/cuda/tactics/product_problem.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cuda/tactics/hopper.h"
#include "backends/cuda/tactics/product.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

std::optional<ProductProblem> conv_problem(const ir::Node& node, ProductProblem problem) {
  if (node.inputs[0].rank() > 5) return std::nullopt;
  std::vector<PlaneAxis> axes = axes_of(node);
  std::ranges::reverse(axes);
  if (axes.size() == 1) axes.emplace_back();
  problem.channels = node.inputs[1].dim(-1).constant();
  problem.groups = node.attributes.integer("groups");
  const bool is_grouped = problem.groups > 1;
  const int64_t chunk = problem.block_depth() / 8;
  if (is_grouped && (problem.channels % chunk != 0 || problem.channels == chunk || problem.group_width() % 8 != 0 ||
                     is_8_bit_product(node)))
    return std::nullopt;
  // TMA takes up to three axes, and the more it has, the shorter their reach.
  const int fetched_axes = node.inputs[0].rank() - (problem.overruns_groups() ? 1 : 2);
  if (fetched_axes > 3) return std::nullopt;
  if (!is_within_reach(axes, fetched_axes)) return std::nullopt;
  const auto is_pointwise = [](const PlaneAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.after == 0;
  };
  if (!is_grouped && std::ranges::all_of(axes, is_pointwise)) return problem;
  PlaneAxis& x = axes[0];
  problem.line_stride = x.input * problem.row_stride;
  problem.images = node.inputs[0].dim(0);
  // With few channels, a row of the kernel is read as one wide pixel that overlaps its neighbours.
  if (problem.row_stride == problem.channels && problem.channels < problem.block_depth() && x.dilation == 1 &&
      x.before == 0 && x.after == 0) {
    problem.channels *= x.kernel;
    x.input = x.input - (x.kernel - 1);
    x.kernel = 1;
  }
  for (const PlaneAxis& axis : axes) problem.taps *= axis.kernel;
  problem.axes = std::move(axes);
  return problem;
}

}  // namespace

bool is_within_reach(std::span<const PlaneAxis> axes, int fetched_axes) {
  const int64_t reach = fetched_axes < 3 ? 128 : 16;
  return std::ranges::all_of(axes, [&](const PlaneAxis& axis) {
    return axis.before.is_constant() && axis.after.is_constant() && axis.before.constant() < reach &&
           axis.after.constant() < reach && (axis.kernel - 1) * axis.dilation < reach && axis.stride <= 8;
  });
}

Dim pitch_of(ir::Expr input, int64_t channels) {
  return input.is(ir::Op::View) ? strides_of(input)[input.shape().size() - 2] : channels;
}

std::optional<ProductProblem> ProductProblem::sizes_of(const ir::Node& node) {
  if (!is_matmul_or_conv(node)) return std::nullopt;
  const ir::Expr weights = node.inputs[1];
  if (!weights.is(ir::Op::Constant) && !node.attributes.has("prepared_weights")) return std::nullopt;
  const Dims& shape = node.type().shape;
  ProductProblem problem{weights.element(), product(std::span(shape).first(shape.size() - 1))};
  if (is_conv(node)) {
    problem.width = weights.dim(0).constant();
    problem.channels = weights.dim(-1).constant();
    problem.groups = node.attributes.integer("groups");
    problem.row_stride = pitch_of(node.inputs[0], problem.channels * problem.groups);
    return problem;
  }
  const std::optional<MatrixLayout> layout = matrix_layout(node, 0, strides_of(node.inputs[0]));
  if (weights.rank() != 2 || !layout || layout->column_stride != 1) return std::nullopt;
  problem.width = weights.dim(1).constant();
  problem.channels = weights.dim(0).constant();
  problem.row_stride = layout->row_stride;
  return problem;
}

std::optional<ProductProblem> ProductProblem::of(const ir::Node& node) {
  std::optional<ProductProblem> problem = sizes_of(node);
  if (!problem || product(node.inputs[1].shape()) == 0 || problem->row_stride == 0) return std::nullopt;
  if (is_8_bit_product(node) && !terms_of(node).bias) return std::nullopt;
  if (is_conv(node)) problem = conv_problem(node, *problem);
  if (problem && problem->row_stride.known_divisor() % (problem->block_depth() / 8) != 0) return std::nullopt;
  return problem;
}

int64_t ProductProblem::row_bytes() const { return box_row_bytes(channels * static_cast<int64_t>(size_of(type))); }

ProductProblem ProductProblem::with_halo() const {
  ProductProblem result = *this;
  PlaneAxis& x = result.axes[0];
  x.output = x.input + x.before + x.after;
  result.taps /= std::exchange(x.kernel, 1);
  result.height = images;
  for (const PlaneAxis& axis : result.axes) result.height = result.height * axis.output;
  return result;
}

bool ProductProblem::overruns_groups() const {
  return groups > 1 && channels % (channels < block_depth() ? block_depth() / 4 : block_depth()) != 0;
}

ProductProblem ProductProblem::with_groups_apart() const {
  ProductProblem result = *this;
  const PlaneAxis& y = axes[1];
  if (y.input == 1 && y.output == 1 && y.kernel == 1 && y.before == 0) result.axes.pop_back();
  result.axes.push_back({.input = images, .output = images});
  result.images = groups;
  result.has_groups_apart = true;
  return result;
}

MapEncoder ProductProblem::encoder(int64_t rows, SymbolValues symbols) const {
  if (axes.empty())
    return tile_encoder(0, type, {channels, height.evaluate(symbols)}, {row_stride.evaluate(symbols)}, rows,
                        row_bytes());
  const auto value = [&](const Dim& dim) { return static_cast<cuuint64_t>(dim.evaluate(symbols)); };
  std::array<cuuint64_t, 5> sizes = {value(has_groups_apart ? channels : channels * groups)};
  std::array<cuuint64_t, 4> strides = {size_of(type) * value(row_stride), size_of(type) * value(line_stride)};
  std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  // The corners of the box in which windows start, relative to the image's.
  std::array<int, 3> lower{};
  std::array<int, 3> upper{};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const PlaneAxis& axis = axes[i];
    sizes.at(i + 1) = value(axis.input);
    if (i > 0) strides.at(i + 1) = strides.at(i) * value(axis.input);
    steps.at(i + 1) = static_cast<cuuint32_t>(axis.stride);
    lower.at(i) = static_cast<int>(-axis.before.constant());
    upper.at(i) = static_cast<int>(axis.after.constant() - ((axis.kernel - 1) * axis.dilation));
  }
  sizes.at(axes.size() + 1) = value(images);
  if (has_groups_apart) strides.at(axes.size()) = size_of(type) * value(channels);
  const auto rank = static_cast<cuuint32_t>(axes.size() + 2);
  const auto depth = static_cast<cuuint32_t>(row_bytes() / size_of(type));
  return [=, element = copied_type(type), swizzle = swizzle_of(row_bytes())](CUtensorMap& map,
                                                                             const runtime::Arguments& arguments) {
    check(driver().cuTensorMapEncodeIm2col(&map, element, rank, arguments.inputs[0], sizes.data(), strides.data(),
                                           lower.data(), upper.data(), depth, static_cast<cuuint32_t>(rows),
                                           steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe an image");
  };
}

bool suits_product_kernel(const ir::Node& node, Precision precision, const Gpu& gpu) {
  const std::optional<ProductProblem> problem = ProductProblem::of(node);
  if (!problem || !uses_tensor_cores(node, precision) || !gpu.multiplies(problem->type)) return false;
  // Only TMA cuts a chunk short.
  return gpu.has_wgmma || problem->channels % (problem->block_depth() / 8) == 0;
}

}  // namespace propfan::cuda
