// The 8-bit 3x3 Conv by Winograd's method for 4x4 tiles. With the weights' transform scaled up along each axis, every
// number is an integer that fits, so the sums are the direct way's, from 4 times fewer products.
#include <numeric>

#include "backends/cpu/byte_product.h"
#include "backends/cpu/conv.h"

namespace propfan::cpu {
namespace {

constexpr Index side = 4;
constexpr Index places = 36;

std::array<int, 6> transform(int a, int b, int c) {
  return {6 * a, -4 * (a + b + c), -4 * (a - b + c), a + (2 * b) + (4 * c), a - (2 * b) + (4 * c), 6 * c};
}

/// Whether no input can make a sum too large for ByteRoutines::multiply_tiles.
bool has_small_sums(const Tensor& weights) {
  const Index depth = weights.size() / weights.shape()[0];
  const auto* first = weights.data<const std::int8_t>();
  for (const std::int8_t* end = first + weights.size(); first != end; first += depth) {
    const Index total = std::transform_reduce(first, first + depth, Index{0}, std::plus(),
                                              [](std::int8_t weight) { return std::abs(weight); });
    if (128 * total >= Index{1} << 25) return false;
  }
  return true;
}

ByteWeights transform_weights(const Resources& resources, const ByteProblem& problem) {
  const Index channels = problem.channels;
  const auto read = [&](Index column, std::int16_t* to) {
    const std::int8_t* from = problem.weights.data<std::int8_t>() + column * 9 * channels;
    for (Index channel = 0; channel < channels; ++channel) {
      const auto line = [&](Index y) {
        const std::int8_t* taps = from + y * 3 * channels + channel;
        return transform(taps[0], taps[channels], taps[2 * channels]);
      };
      const std::array lines = {line(0), line(1), line(2)};
      for (Index x = 0; x < 6; ++x) {
        const std::array<int, 6> down = transform(lines[0][x], lines[1][x], lines[2][x]);
        for (Index y = 0; y < 6; ++y) to[(y * 6 + x) * channels + channel] = static_cast<std::int16_t>(down[y]);
      }
    }
  };
  return pack_transformed(resources, problem, "winograd", places * channels, read);
}

/// With the padding that makes its result whole tiles.
Geometry in_whole_tiles(Geometry geometry) {
  for (std::size_t axis = 0; axis < 2; ++axis)
    geometry.after[axis] += round_up(geometry.output[axis], side) - geometry.output[axis];
  return geometry;
}

LaunchPtr plan(const Resources& resources, const ByteProblem& problem, const ByteWeights& weights,
               SymbolValues symbols) {
  const ByteRoutines& simd = resources.simd.bytes;
  const Geometry geometry = in_whole_tiles(Geometry(problem.product, symbols));
  const Padding padding = geometry.padding(1);
  const Shape& padded = padding.padded_shape();
  const Index channels = geometry.input_channels;
  const Index height = geometry.output[0];
  const Index width = geometry.output[1];
  const Index down = divide_up(height, side);
  const Index across = divide_up(width, side);
  const Index tiles = geometry.batch * down * across;
  // The extra line keeps neighbouring tiles out of one cache set.
  const Index tile_bytes = weights.depth + 64;
  // Tiles are transformed and multiplied in turns, so that the workspace does not grow with their number.
  const auto room =
      static_cast<Index>(std::min(resources.workspace_bytes, static_cast<std::size_t>(resources.threads) << 21U));
  const Index turns = divide_up(tiles, std::max(room / tile_bytes, tile_rows));
  const Index turn_tiles = divide_up(tiles, turns);
  const auto tiling_for = [&](Index count) {
    return Tiling(resources.threads_for(static_cast<double>(count * weights.depth * problem.columns) / 200), 1,
                  {{count, tile_bytes}}, std::ssize(weights.panels));
  };
  const std::array tilings = {tiling_for(turn_tiles), tiling_for((tiles - 1) % turn_tiles + 1)};

  const auto run = [=, &resources, &simd, &problem, &weights](const Arguments& arguments) {
    auto* left = static_cast<std::uint8_t*>(arguments.workspace);
    const std::uint8_t zero = 0;
    void* source = padding.is_copy() ? arguments.inputs[0] : left + turn_tiles * tile_bytes;
    if (!padding.is_copy()) padding.run(resources, arguments.inputs[0], &zero, source);
    for (Index first = 0; first < tiles; first += turn_tiles) {
      const Index count = std::min(turn_tiles, tiles - first);
      Split(resources, count, static_cast<double>(channels)).run([&](Index begin, Index end, int /*slot*/) {
        for (Index tile = first + begin; tile < first + end; ++tile) {
          const Index line = tile / across / down * padded[1] + tile / across % down * side;
          const auto* corner =
              static_cast<const std::int8_t*>(source) + (line * padded[2] + tile % across * side) * channels;
          simd.transform_tile(corner, channels, padded[2] * channels, left + (tile - first) * tile_bytes);
        }
      });
      const Tiling& tiling = tilings[count < turn_tiles ? 1 : 0];
      tiling.run([&](const Tiling::Task& task, int /*slot*/) {
        std::array<const std::uint8_t*, Tiling::most_rows> rows;
        const Run run_of_place{0, weights.depth / places};
        BytePanelProduct product = panel_product(problem, weights, arguments, task.panel);
        product.rows = tiling.find_rows<std::uint8_t>(task, left, rows);
        product.runs = std::span(&run_of_place, 1);
        simd.multiply_tiles(product, first + task.first_row, height, width);
      });
    }
  };
  return make_launch(run, turn_tiles * tile_bytes + (padding.is_copy() ? 0 : element_count(padded)));
}

}  // namespace

bool suits_byte_winograd(const ByteRoutines& simd, const ir::Node& node, SymbolValues typical) {
  if (simd.multiply_tiles == nullptr || !is_conv(node) || !is_8_bit_product(node) || !suits_winograd(node))
    return false;
  const Geometry geometry(node, typical);
  const Shape ones = {1, 1};
  if (geometry.kernel != Shape{3, 3} || geometry.strides != ones || geometry.dilations != ones ||
      node.attributes.integer("groups") != 1)
    return false;
  // A few tiles do not pay for reading the larger weights, nor do those that lie mostly outside the image.
  const Index tiles = geometry.batch * divide_up(geometry.output[0], side) * divide_up(geometry.output[1], side);
  return geometry.input_channels % (2 * simd.lanes) == 0 && tiles >= 2 * tile_rows &&
         tiles * side * side <= 2 * geometry.batch * element_count(geometry.output) &&
         has_small_sums(ir::peek_value(node.input(1)->attributes));
}

KernelPtr make_byte_winograd(const Resources& resources, const ir::Node& node) {
  const ByteProblem problem(resources.simd, node);
  const auto planner = [&resources, problem, weights = transform_weights(resources, problem)](SymbolValues symbols) {
    return plan(resources, problem, weights, symbols);
  };
  return make_kernel("int8 winograd", planner, true);
}

}  // namespace propfan::cpu
