// RoiAlign and MaxRoiPool: each bin of a region reduces a list of samples, whose length depends on the region.
#include <array>
#include <functional>

#include "onnx/ops/interpolation.h"

namespace propfan::onnx {
namespace {

// Taps have the axes [piece, bin row, bin column, sample, neighbour row, neighbour column].
constexpr int tap_rank = 6;
constexpr int sample_axis = 3;
constexpr int reduced_axes = tap_rank - sample_axis;

/// A piece is a stretch of the samples of each bin of one region.
struct Pieces {
  Expr regions;  // int64 [pieces]
  Expr samples;  // int64: their numbers in the bin, row by row, which may go beyond the last

  /// A vector with one element for each region, as one for each piece.
  [[nodiscard]] Expr of(Expr vector) const { return along_axis(gather(vector, regions, 0), 0, tap_rank); }

  /// The row and the column of each sample in its region's grid. The last sample stands in for those beyond it.
  [[nodiscard]] std::array<Expr, 2> places(const std::array<Expr, 2>& grid) const {
    const Expr number = map(Scalar::min, samples, of(grid[0] * grid[1]) - 1);
    const Expr row = number / of(grid[1]);
    return {row, number - row * of(grid[1])};
  }
};

/// Gives [pieces, bin rows, bin columns, C].
using Pool = std::function<Expr(const Pieces&)>;

Pieces first_pieces(ir::Graph& graph, const Dim& regions, const Dim& length) {
  return {iota(graph, regions), iota_along(graph, length, sample_axis, tap_rank)};
}

/// For each number below `size`, how many of `values`, of which none is negative, are at most that.
Expr count_up_to(Expr values, const Dim& size) {
  const auto column = [&](double number, const Dim& rows) {
    return broadcast_to(scalar_like(values, number), {rows, 1});
  };
  const Expr rows = map(Scalar::min, values, dim_scalar(values.graph(), size));
  const Expr histogram = scatter(column(0, size + 1), rows, column(1, values.dim(0)), "add");
  return prefix_scan(slice_axis(squeeze(histogram, 1), 0, 0, size), 0, "add");
}

/// Pools regions whose bins have `counts` samples, at least 1. Pieces have the mean length, so there are at most about
/// twice as many as regions, with twice the samples, however much the regions differ.
Expr pool_in_pieces(Expr counts, std::string_view op, const Pool& pool) {
  ir::Graph& graph = counts.graph();
  const Dim& regions = counts.dim(0);
  const auto sum = [](Expr x) { return reduce(x, {0}, "add", false); };
  const auto divide_up = [&](Expr x, const Dim& by) { return (x + dim_scalar(graph, by - 1)) / dim_scalar(graph, by); };
  const Expr length = map(Scalar::max, divide_up(sum(counts), max(regions, 1)), 1);
  const Expr further = (counts - 1) / length;
  // Rounding their number up lets more runs share a plan. The last region gets the spare pieces.
  const Dim step = max(floor_div(regions, 8), 1);
  const Dims sizes = read_dims(stack({length, divide_up(sum(further), step) * dim_scalar(graph, step)}, 0), false);

  const Pieces first = first_pieces(graph, regions, sizes[0]);
  const Expr ends = prefix_scan(further, 0, "add");
  const Expr owners = map(Scalar::min, count_up_to(ends, sizes[1]), dim_scalar(graph, regions - 1));
  const Expr turn = iota(graph, sizes[1]) - gather(ends - further, owners, 0) + 1;
  const Pieces rest{owners, along_axis(turn * length, 0, tap_rank) + first.samples};
  const Expr pooled = pool(first);
  return reshape(scatter(flatten_at(pooled, 1), owners, flatten_at(pool(rest), 1), op), pooled.shape());
}

/// Whole numbers as int64 counts of samples. Their products and sums cannot overflow before memory runs out.
Expr as_count(Expr number) { return map(Scalar::min, map(Scalar::max, cast(number, DataType::int64), 1), 1 << 20); }

/// Makes the positions of `down` rows in `images` [N, height, width, C] as a table of pixels.
Taps in_image(Taps down, Expr image, Expr images) {
  const auto size = [&](int axis) { return dim_scalar(image.graph(), images.dim(axis)); };
  down.rows = (check_index(image, images.dim(0)) * size(1) + down.rows) * size(2);
  return down;
}

Expr roi_align(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = channels_last(call.input(0, 4));
  const Expr images = call.input(2, 1);
  const bool takes_mean = call.choice("mode", {"avg", "max"}) == "avg";
  const bool half_pixel = call.opset() >= 16 && call.choice("coordinate_transformation_mode",
                                                            {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const std::int64_t ratio = call.integer("sampling_ratio", 0);
  const std::array bins{positive_integer(call, "output_height", 1), positive_integer(call, "output_width", 1)};
  const Expr corners = widen(with_shape(call, call.input(1), {images.dim(0), 4}, "rois"));
  const Expr regions = corners * call.real("spatial_scale", 1) - (half_pixel ? 0.5 : 0);
  const DataType type = regions.element();

  std::array<Expr, 2> starts, bin_sizes, grid;
  for (int axis = 0; axis < 2; ++axis) {
    starts[axis] = take(regions, 1, 1 - axis);
    const Expr length = take(regions, 1, 3 - axis) - starts[axis];
    bin_sizes[axis] = (half_pixel ? length : map(Scalar::max, length, 1)) / static_cast<double>(bins[axis]);
    grid[axis] = ratio > 0 ? broadcast_to(dim_scalar(graph, ratio), images.shape())
                           : as_count(map(Scalar::ceil, bin_sizes[axis]));
  }
  // ONNX defines the mode 'max' on the weighted neighbours, not on their sum.
  const char* op = takes_mean ? "add" : "max";
  const Pool pool = [&](const Pieces& pieces) {
    const std::array<Expr, 2> places = pieces.places(grid);
    std::array<Taps, 2> taps;
    for (int axis = 0; axis < 2; ++axis) {
      const Expr bin_size = pieces.of(bin_sizes[axis]), count = cast(pieces.of(grid[axis]), type);
      const Expr bin = iota_along(graph, bins[axis], 1 + axis, tap_rank, type);
      const Expr place = pieces.of(starts[axis]) + bin * bin_size + (cast(places[axis], type) + 0.5) * bin_size / count;
      const Expr size = dim_scalar(graph, x.dim(1 + axis), type);
      Taps& own = taps[axis];
      own = linear_taps(map(Scalar::min, map(Scalar::max, place, 0), size - 1), dim_scalar(graph, x.dim(1 + axis)),
                        sample_axis + 1 + axis);
      own.used = map(Scalar::bit_and, place >= -1, place <= size);
      if (ratio <= 0) own.used = map(Scalar::bit_and, own.used, bin_size > 0);
      if (takes_mean) own.weights = own.weights / count;
    }
    if (takes_mean) taps[0].used = map(Scalar::bit_and, taps[0].used, pieces.samples < pieces.of(grid[0] * grid[1]));
    return reduce_taps(flatten_at(x, 3), in_image(taps[0], pieces.of(images), x), taps[1], reduced_axes, op);
  };
  const Expr result = ratio > 0 ? pool(first_pieces(graph, images.dim(0), Dim(ratio) * ratio))
                                : pool_in_pieces(grid[0] * grid[1], op, pool);
  return channels_first(cast(result, x.element()));
}

Expr max_roi_pool(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = channels_last(call.input(0, 4));
  const Expr regions = widen(with_shape(call, call.input(1), {call.input(1, 2).dim(0), 5}, "rois"));
  const Ints bins = call.ints("pooled_shape");
  if (bins.size() != 2 || bins[0] < 1 || bins[1] < 1) invalid("pooled_shape must be two sizes of at least 1");
  const Expr scaled = regions * call.real("spatial_scale", 1);
  const Expr corners = map(Scalar::sign, scaled) * map(Scalar::floor, map(Scalar::abs, scaled) + 0.5);
  const DataType type = regions.element();

  std::array<Expr, 2> firsts, ends, grid;  // the first two are [region, bin]
  for (int axis = 0; axis < 2; ++axis) {
    const auto within = [&](Expr place) {
      return map(Scalar::min, map(Scalar::max, place, 0), dim_scalar(graph, x.dim(1 + axis), type));
    };
    const Expr start = slice_axis(corners, 1, 2 - axis, 1);
    const Expr length = map(Scalar::max, slice_axis(corners, 1, 4 - axis, 1) - start + 1, 1);
    const Expr bin_size = length / static_cast<double>(bins[axis]);
    const Expr bin = iota(graph, bins[axis], type);
    firsts[axis] = within(start + map(Scalar::floor, bin * bin_size));
    ends[axis] = within(start + map(Scalar::ceil, (bin + 1) * bin_size));
    grid[axis] = as_count(reduce(ends[axis] - firsts[axis], {1}, "max", false));
  }
  const Pool pool = [&](const Pieces& pieces) {
    const std::array<Expr, 2> places = pieces.places(grid);
    std::array<Taps, 2> taps;
    for (int axis = 0; axis < 2; ++axis) {
      Dims shape(tap_rank, 1);
      shape[0] = pieces.regions.dim(0);
      shape[1 + axis] = bins[axis];
      const Expr first = reshape(gather(firsts[axis], pieces.regions, 0), shape);
      const Expr end = reshape(gather(ends[axis], pieces.regions, 0), shape);
      taps[axis].rows = clamped_index(map(Scalar::min, first + cast(places[axis], type), end - 1), x.dim(1 + axis));
      taps[axis].used = first < end;
    }
    const Expr image = cast(pieces.of(take(regions, 1, 0)), DataType::int64);
    return reduce_taps(flatten_at(x, 3), in_image(taps[0], image, x), taps[1], reduced_axes, "max");
  };
  return channels_first(pool_in_pieces(grid[0] * grid[1], "max", pool));
}

const Family family("Sampling", [](Registry& registry) {
  registry.add("MaxRoiPool", 1, max_roi_pool);
  registry.add("RoiAlign", 10, roi_align);
});

}  // namespace
}  // namespace propfan::onnx
