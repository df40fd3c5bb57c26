// Tactics for kernels/product/mainloop_sm80.cuh.
#include <algorithm>
#include <array>

#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/product_tactic.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// What is compiled into a kernel.
struct Tile {
  int64_t warps_down = 4;
  int64_t warps_across = 1;
  int64_t warp_rows = 32;
  int64_t warp_columns = 64;
  int64_t resident = 1;  // blocks on a multiprocessor, for which registers and shared memory are sized
  int64_t steps = 2;     // of 32 bytes in a stage
  int64_t stages = 4;
  bool splits = false;
  bool through_l1 = false;

  [[nodiscard]] int64_t rows() const { return warps_down * warp_rows; }
  [[nodiscard]] int64_t columns() const { return warps_across * warp_columns; }
  [[nodiscard]] int64_t warps() const { return warps_down * warps_across; }
  [[nodiscard]] int64_t stage_bytes() const { return (rows() + columns()) * 32 * steps; }
  [[nodiscard]] int64_t sums() const { return warp_rows * warp_columns / 32; }
  [[nodiscard]] int64_t registers() const { return std::min<int64_t>(2048 / (resident * warps()), 255); }
  [[nodiscard]] bool is_small() const { return rows() == 64 && columns() == 64; }

  /// Within that GPU's shared memory. Rather than only two stages it has shallower ones, or fewer blocks.
  [[nodiscard]] Tile fitted_to(const Gpu& gpu) const {
    Tile tile = *this;
    const auto room = [&] { return gpu.shared_bytes_each(tile.resident) / tile.stage_bytes(); };
    // Without cp.async a stage waits in registers.
    if (steps > 2 && (gpu.has_async_copy ? room() < 3 : !is_small())) {
      tile.steps = 2;
      tile.stages = 4;
    }
    while (room() < (tile.resident > 2 ? 3 : 2)) --tile.resident;
    tile.stages = gpu.has_async_copy ? std::min(tile.stages, room()) : 2;
    return tile;
  }
};

/// For sizes far above those that a small tile was chosen for.
constexpr Tile large_tile = {.warps_down = 2, .warps_across = 2, .warp_rows = 64, .resident = 2, .splits = true};

constexpr std::array plain_tiles = {
    large_tile,
    Tile{.warps_down = 2, .warps_across = 4, .warp_rows = 64, .steps = 4, .stages = 3},                // 128x256
    Tile{.warp_columns = 96, .resident = 2},                                                           // 128x96
    Tile{.warp_rows = 64, .resident = 2},                                                              // 256x64
    Tile{.warps_down = 2, .warps_across = 2, .resident = 2, .steps = 4, .stages = 3, .splits = true},  // 64x128
    Tile{.resident = 3, .splits = true},                                                               // 128x64
    Tile{.warp_columns = 32, .resident = 4, .splits = true},                                           // 128x32
    Tile{.warp_rows = 64, .warp_columns = 32, .resident = 3, .stages = 3},                             // 256x32
    Tile{.warp_rows = 16, .resident = 2, .steps = 4, .splits = true}};                                 // 64x64

/// Empty if an offset in chunks does not fit in 32 bits.
std::optional<GatheringParams::Gather> gather_of(const ProductProblem& problem, SymbolValues symbols) {
  const int64_t per_chunk = problem.block_depth() / 8;
  GatheringParams::Gather gather;
  gather.chunks = static_cast<int>(problem.taps * problem.chunks_per_tap());
  gather.chunks_per_tap = static_cast<int>(problem.chunks_per_tap());
  gather.by_chunks_per_tap = Divisor::of(gather.chunks_per_tap);
  int64_t pitch = problem.row_stride.evaluate(symbols) / per_chunk;
  gather.x.pitch = static_cast<unsigned>(pitch);
  const std::array axes = {&gather.x, &gather.y, &gather.z};
  for (std::size_t i = 0; i < problem.axes.size(); ++i) {
    const PlaneAxis& axis = problem.axes[i];
    const int64_t pixels = axis.input.evaluate(symbols);
    if (pixels > std::numeric_limits<int>::max() - 1024) return std::nullopt;
    *axes.at(i) = {.pixels = static_cast<int>(pixels), .pitch = static_cast<unsigned>(pitch)};
    pitch = i == 0 ? problem.line_stride.evaluate(symbols) / per_chunk : pitch * pixels;
  }
  gather.image_pitch = static_cast<unsigned>(pitch);
  const int64_t extent = pitch * (problem.axes.empty() ? problem.height : problem.images).evaluate(symbols);
  if (extent + gather.chunks > std::numeric_limits<unsigned>::max()) return std::nullopt;
  return gather;
}

/// In stages of so many steps.
int64_t depth_of(const ProductProblem& problem, int64_t steps) {
  return divide_up(problem.taps * problem.chunks_per_tap(), 2 * steps);
}

int64_t count_tiles(const ProductProblem& problem, const Tile& tile, int64_t height) {
  return divide_up(height, tile.rows()) * problem.tiles_across(tile.columns());
}

class MmaProduct final : public ProductTactic {
 public:
  MmaProduct(const Site& site, const std::shared_ptr<const ProductJob>& shared, const Tile& tile, int64_t split)
      : ProductTactic(text("mma {}x{}{}{}", tile.rows(), tile.columns(), tile.through_l1 ? " through L1" : "",
                           split > 1 ? text(" split={}", split) : ""),
                      site, shared, tile.warp_columns, {.taps = 1, .rows = depth_of(shared->problem, 4)}),
        problem_(job().problem),
        gpu_(site.session.gpu),
        tile_(tile),
        split_(split),
        kernel_(kernel_for(tile, site.typical)) {
    if (tile.is_small() && problem_.group_width() > 64)
      large_kernel_ = kernel_for(large_tile.fitted_to(gpu_), site.typical);
  }

  [[nodiscard]] std::vector<const Function*> functions() const override {
    return {kernel_.typical, (large_kernel_ ? *large_kernel_ : kernel_).typical, &packer()};
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan_band(SymbolValues symbols, Band band) const override {
    const int64_t height = problem_.height.evaluate(symbols);
    if (height > most_rows) return nullptr;
    const int64_t tiles = divide_up(height, tile_.rows()) * tiles_across(band, tile_.columns());
    if (large_kernel_ && height > 64 && tiles > 8L * gpu_.multiprocessors)
      return launch(*large_kernel_, large_tile.fitted_to(gpu_), 1, band, symbols);
    return launch(kernel_, tile_, split_for(tiles), band, symbols);
  }

  [[nodiscard]] double effort(SymbolValues symbols) const override {
    const int64_t tiles = count_tiles(problem_, tile_, problem_.height.evaluate(symbols));
    const int64_t split = split_for(tiles);
    return gpu_.waves(tiles * split, 0.5) / static_cast<double>(split);
  }

 private:
  [[nodiscard]] int64_t split_for(int64_t tiles) const {
    int64_t split = tiles * tile_.warps() <= Queue::counter_count ? split_ : 1;
    while (split > 1 && tiles * split > 4L * gpu_.multiprocessors) --split;
    return split;
  }

  [[nodiscard]] ProductKernel kernel_for(const Tile& tile, SymbolValues typical) const {
    Definitions all;
    all.type("Operand", problem_.type);
    all.number("axes", std::ssize(problem_.axes));
    all.number("warps_down", tile.warps_down);
    all.number("warps_across", tile.warps_across);
    all.number("steps", tile.steps);
    all.number("stages", tile.stages);
    all.number("resident", tile.resident);
    all.flag("can_split", tile.splits);
    all.flag("through_l1", tile.through_l1);
    return make_kernel("product/mainloop_sm80.cuh", std::move(all),
                       {.rows = tile.rows(),
                        .columns = tile.columns(),
                        .warp_slabs = tile.warp_rows / 16,
                        .warp_columns = tile.warp_columns,
                        .spare_bytes = 4 * (tile.registers() - tile.sums() - 48)},
                       typical);
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> launch(const ProductKernel& kernel, const Tile& tile, int64_t split,
                                                        Band band, SymbolValues symbols) const {
    const std::optional<GatheringParams::Gather> gather = gather_of(problem_, symbols);
    if (!gather) return nullptr;
    GatheringParams params = {common_params(problem_.axes, band, symbols), *gather};
    params.depth = static_cast<int>(depth_of(problem_, tile.steps));
    params.split = static_cast<int>(split);
    params.by_split = Divisor::of(split);
    set_tiles(params, divide_up(params.height, tile.rows()), tiles_across(band, tile.columns()), tile.columns());

    const int64_t count = int64_t{params.tiles_down} * params.tiles_across * split;
    const int64_t ring = std::min(tile.stages, divide_up(params.depth, split)) * tile.stage_bytes();
    KernelCall call = make_call(kernel, std::make_shared<GatheringParams>(params),
                                {Parameter::input(0), Parameter::workspace(), Parameter::counters()}, symbols);
    call.geometry = blocks(count, static_cast<unsigned>(32 * tile.warps()));
    call.geometry.shared_bytes =
        static_cast<unsigned>(std::max(ring, tile.warps() * job().staged_bytes(tile.warp_columns)));
    return make_launch({std::move(call)}, split > 1 ? count * tile.rows() * tile.columns() * 4 : 0);
  }

  const ProductProblem& problem_;
  const Gpu& gpu_;
  Tile tile_;
  int64_t split_;
  ProductKernel kernel_;
  std::optional<ProductKernel> large_kernel_;
};

/// Whether a tile is worth compiling for a problem of that height.
bool suits(const ProductProblem& problem, const Tile& tile, int64_t height, const Gpu& gpu) {
  const int64_t width = problem.group_width();
  const int64_t tiles = count_tiles(problem, tile, height);
  if (width <= 32 || tile.columns() == 32)
    return width <= 32 && tile.columns() == 32 && (tile.rows() < 256 || tiles >= gpu.multiprocessors);
  if (tile.is_small()) return height <= 64 || tiles <= 4L * gpu.multiprocessors;
  if (tile.columns() == 96) return width % 96 == 0 && width % 128 != 0 && 2 * tiles >= gpu.multiprocessors;
  if (tile.rows() == 256) return width > 32 && width <= 64 && tiles >= gpu.multiprocessors;
  if (tile.columns() > 64 && problem.wastes_columns(tile.columns())) return false;
  // Where both fit, the tile that is wide is faster than the one that is tall.
  if (tile.columns() == 64 && !problem.wastes_columns(128)) return false;
  const int64_t most_split = tile.splits ? std::clamp<int64_t>(depth_of(problem, 4) / 8, 1, 4) : 1;
  return height > 64 && 2 * tiles * most_split >= gpu.multiprocessors;
}

/// The factors of split-K that are worth timing, likeliest first.
std::vector<int64_t> splits_for(const ProductProblem& problem, const Tile& tile, int64_t height, const Gpu& gpu) {
  const int64_t tiles = std::max<int64_t>(count_tiles(problem, tile, height), 1);
  // Leaving and adding the shares costs about as much as 256 bytes of a small tile's depth, and a large one's 1024.
  const int64_t most = tile.splits ? std::clamp<int64_t>(depth_of(problem, 4) / (tile.is_small() ? 2 : 8), 1, 16) : 1;
  std::vector<int64_t> splits;
  for (const int64_t wanted :
       {gpu.multiprocessors / tiles, 2L * gpu.multiprocessors / tiles, gpu.multiprocessors / tiles / 2, 1L}) {
    const int64_t split = std::clamp<int64_t>(wanted, 1, most);
    if (std::ranges::count(splits, split) == 0) splits.push_back(split);
  }
  return splits;
}

}  // namespace

void offer_mma_product(const Site& site, Tactics& tactics) {
  const Gpu& gpu = site.session.gpu;
  // On Hopper, mma.sync has less than two thirds of wgmma's rate.
  if (gpu.has_wgmma || !suits_product_kernel(site.node, site.session.options.precision, gpu)) return;
  const auto job = std::make_shared<const ProductJob>(site);
  const int64_t height = job->problem.height.evaluate(site.typical);
  for (const Tile& wanted : plain_tiles) {
    if ((job->gated && wanted.warp_columns % 64 != 0) || !suits(job->problem, wanted, height, gpu)) continue;
    Tile tile = wanted.fitted_to(gpu);
    for (const int64_t split : splits_for(job->problem, tile, height, gpu)) {
      tactics.push_back(std::make_unique<MmaProduct>(site, job, tile, split));
    }
    // With few filters, the L2 cache's bandwidth is the limit. Plain loads pass through L1 anyway.
    tile.through_l1 = gpu.has_async_copy && job->problem.taps > 1 && tile.columns() <= 64 && !tile.is_small();
    if (tile.through_l1) tactics.push_back(std::make_unique<MmaProduct>(site, job, tile, 1));
  }
}

}  // namespace propfan::cuda
