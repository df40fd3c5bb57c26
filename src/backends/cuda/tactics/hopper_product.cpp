// Tactics for kernels/product/mainloop_sm90.cuh.
#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/tactics/hopper.h"
#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/product_tactic.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// What is compiled into a kernel.
struct Tile {
  int64_t groups = 2;
  int64_t slabs = 1;
  int64_t columns = 0;
  bool ping_pong = false;
  int64_t resident = 1;
  int64_t halo_taps = 1;
  int64_t halo_step = 0;
  bool splits = false;  // only for split-K, which small tiles can always do

  [[nodiscard]] int64_t rows() const { return 64 * slabs * (ping_pong ? 1 : groups); }
  [[nodiscard]] int64_t fetched_rows() const { return rows() + ((halo_taps - 1) * halo_step); }
  [[nodiscard]] int64_t stage_bytes(const ProductProblem& problem) const {
    return round_up(fetched_rows() * problem.row_bytes(), 1024) + (halo_taps * columns * 128);
  }
  [[nodiscard]] bool has_producer_group() const { return groups == 2 && resident == 1; }
  [[nodiscard]] int64_t threads() const { return (128 * groups) + (has_producer_group() ? 128 : 32); }
  /// Of a thread that multiplies.
  [[nodiscard]] int64_t registers() const {
    return has_producer_group() ? 232 : 512 / divide_up(resident * threads() / 32, 4);
  }
  [[nodiscard]] bool is_small() const { return groups * slabs == 1; }
};

/// For sizes far above those that a small tile was chosen for.
constexpr Tile large_tile = {.columns = 128};

constexpr std::array plain_tiles = {Tile{.slabs = 2, .columns = 128, .ping_pong = true},
                                    Tile{.columns = 256},
                                    Tile{.columns = 192},
                                    Tile{.columns = 160},
                                    large_tile,
                                    Tile{.columns = 128, .resident = 2},
                                    Tile{.slabs = 2, .columns = 96, .ping_pong = true},
                                    Tile{.columns = 96, .resident = 2},
                                    Tile{.columns = 64, .resident = 2},
                                    Tile{.slabs = 2, .columns = 32, .resident = 2},
                                    Tile{.columns = 128, .splits = true},
                                    Tile{.groups = 1, .columns = 64, .resident = 4},
                                    Tile{.groups = 1, .columns = 32, .resident = 4},
                                    Tile{.groups = 1, .columns = 96, .resident = 2},
                                    Tile{.groups = 1, .columns = 128, .resident = 2}};

/// A halo pays where fetching the image takes longer than multiplying it, which is with few columns.
constexpr std::array halo_tiles = {
    Tile{.slabs = 2, .columns = 128, .ping_pong = true}, Tile{.slabs = 2, .columns = 96},
    Tile{.slabs = 2, .columns = 64, .ping_pong = true},  Tile{.slabs = 2, .columns = 64},
    Tile{.slabs = 2, .columns = 32, .ping_pong = true},  Tile{.slabs = 2, .columns = 32}};

/// What is chosen at launch.
struct Schedule {
  int64_t blocks_each = 1;  // shared memory is sized for as many on a multiprocessor
  int64_t split = 1;
  bool pair = false;
  bool holds = false;  // gives up stages and blocks so that the weights are fetched only once
};

/// How many blocks of the depth fit in a block's shared memory.
int64_t most_stages(const Gpu& gpu, const ProductProblem& problem, const Tile& tile, int64_t blocks_each,
                    int64_t scratch) {
  const int64_t room = gpu.shared_bytes_each(blocks_each) - 512 - scratch;
  return std::clamp<int64_t>(room / tile.stage_bytes(problem), 2, 31);
}

/// Of shared memory, beside the stages.
int64_t scratch_bytes(const ProductJob& job, const Tile& tile, int64_t split) {
  if (job.problem.is_ragged()) return 4 * tile.groups * job.staged_bytes(tile.columns);
  return split > 1 && tile.groups == 1 ? 256 * tile.columns : 0;
}

ProductProblem as_fetched(ProductProblem problem, const Tile& tile) {
  if (tile.halo_taps > 1) problem = problem.with_halo();
  return problem.overruns_groups() ? problem.with_groups_apart() : problem;
}

class HopperProduct final : public ProductTactic {
 public:
  HopperProduct(const Site& site, const std::shared_ptr<const ProductJob>& shared, const Tile& tile,
                const Schedule& schedule)
      : ProductTactic(text("hopper {}x{}{}{} blocks={}{}{}{}{}", tile.rows(), tile.columns,
                           tile.ping_pong ? " ping-pong" : "", tile.halo_taps > 1 ? " halo" : "", schedule.blocks_each,
                           schedule.split > 1 ? text(" split={}", schedule.split) : "", schedule.pair ? " paired" : "",
                           schedule.holds ? " holding" : "",
                           schedule.holds && schedule.blocks_each < tile.resident ? " lean" : ""),
                      site, shared, tile.columns, {.taps = shared->problem.taps, .rows = shared->problem.depth()}),
        problem_(job().problem),
        fetched_(as_fetched(problem_, tile)),
        tile_(tile),
        schedule_(schedule),
        kernel_(kernel_for(tile, site.typical)),
        large_kernel_(tile.is_small() ? kernel_for(large_tile, site.typical) : kernel_) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    return {kernel_.typical, large_kernel_.typical, &packer()};
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan_band(SymbolValues symbols, Band band) const override {
    const int64_t height = fetched_.height.evaluate(symbols);
    if (height > most_rows) return nullptr;
    const int64_t down = divide_up(height, tile_.rows());
    const int64_t across = tiles_across(band, tile_.columns);
    const int64_t tiles = down * across;
    const int64_t multiprocessors = job().session.gpu.multiprocessors;
    if (tile_.is_small() && tiles > 8 * multiprocessors && problem_.group_width() > 64) {
      return make_launch({call(large_kernel_, large_tile, {}, band, symbols)});
    }
    Schedule schedule = schedule_;
    schedule.split = split_for(tiles);
    // The idle partners of an odd last row of tiles must not cost another wave.
    if (divide_up(round_up(down, 2) * across, multiprocessors) > divide_up(tiles, multiprocessors))
      schedule.pair = false;
    return make_launch({call(kernel_, tile_, schedule, band, symbols)});
  }

  [[nodiscard]] double effort(SymbolValues symbols) const override {
    const int64_t tiles =
        divide_up(fetched_.height.evaluate(symbols), tile_.rows()) * problem_.tiles_across(tile_.columns);
    const int64_t split = split_for(tiles);
    // A large tile that has a multiprocessor to itself is bound by arithmetic.
    const bool is_alone = tile_.has_producer_group() && !tile_.ping_pong && split == 1;
    return job().session.gpu.waves(tiles * split, is_alone ? 0.8 : 0.5, split) / static_cast<double>(split);
  }

 private:
  [[nodiscard]] int64_t split_for(int64_t tiles) const {
    int64_t split = schedule_.split;
    while (split > 1 && tiles * split > 2L * job().session.gpu.multiprocessors) split /= 2;
    return split;
  }

  [[nodiscard]] ProductKernel kernel_for(const Tile& tile, SymbolValues typical) const {
    const int64_t sums = tile.slabs * tile.columns / 2;
    const int64_t spare_bytes = 4 * (tile.registers() - sums - (tile.has_producer_group() ? 40 : 44));
    Definitions all(multiply_source(problem_.type, tile.columns));
    all.number("groups", tile.groups);
    all.number("resident", tile.resident);
    all.number("halo_taps", tile.halo_taps);
    all.number("halo_step", tile.halo_step);
    all.number("block_depth", problem_.block_depth());
    all.number("steps", std::min<int64_t>(divide_up(4 * problem_.channels, problem_.block_depth()), 4));
    all.number("row_bytes", problem_.row_bytes());
    all.flag("ping_pong", tile.ping_pong);
    all.flag("has_producer_group", tile.has_producer_group());
    all.flag("can_split", tile.is_small() || tile.splits);
    all.flag("can_pair", !tile.is_small() && !tile.splits);
    all.number("axes", std::ssize(fetched_.axes));
    all.flag("groups_apart", fetched_.has_groups_apart);
    return make_kernel("product/mainloop_sm90.cuh", std::move(all),
                       {.rows = tile.rows(),
                        .columns = tile.columns,
                        .warp_slabs = tile.slabs,
                        .warp_columns = tile.columns,
                        .spare_bytes = spare_bytes},
                       typical);
  }

  [[nodiscard]] KernelCall call(const ProductKernel& kernel, const Tile& tile, const Schedule& schedule, Band band,
                                SymbolValues symbols) const {
    const Gpu& gpu = job().session.gpu;
    const int64_t pair = schedule.pair ? 2 : 1;
    const int64_t down = divide_up(fetched_.height.evaluate(symbols), tile.rows() * pair);
    const int64_t across = tiles_across(band, tile.columns);
    const int64_t slots = gpu.multiprocessors * (tile.is_small() ? 8 : schedule.blocks_each) / pair;
    const bool holds = schedule.holds && problem_.height.evaluate(symbols) >= problem_.width && across <= slots;
    const int64_t clusters =
        schedule.split > 1 ? down * across : std::min(down * across, slots - (holds ? slots % across : 0));

    const int64_t scratch = scratch_bytes(job(), tile, schedule.split);
    const int64_t inbox = tile.splits ? tile.rows() * tile.columns * 4 : 0;
    const int64_t needed = divide_up(fetched_.depth(), schedule.split) * divide_up(down * across, clusters);
    int64_t stages = std::min(most_stages(gpu, problem_, tile, schedule.blocks_each, scratch), needed);
    if (holds) stages -= stages % fetched_.depth();

    TmaParams params = {common_params(fetched_.axes, band, symbols)};
    set_tiles(params, down, across, tile.columns);
    params.depth = static_cast<int>(fetched_.depth());
    params.depth_per_tap = static_cast<int>(problem_.depth() / problem_.taps);
    params.by_depth_per_tap = Divisor::of(params.depth_per_tap);
    params.line_width = problem_.axes.empty() ? 1 : static_cast<int>(problem_.axes[0].output.evaluate(symbols));
    params.last_top = std::max(params.height - static_cast<int>(tile.rows()), 0);
    params.stages = static_cast<int>(stages);
    params.by_stages = Divisor::of(stages);
    params.split_shift = std::countr_zero(static_cast<unsigned>(schedule.split));
    params.pair = static_cast<int>(pair);
    params.holds = holds ? 1 : 0;

    KernelCall result = make_call(kernel, std::make_shared<TmaParams>(params), {}, symbols);
    result.maps = {fetched_.encoder(tile.fetched_rows(), symbols)};
    result.geometry = blocks(clusters * pair * schedule.split, static_cast<unsigned>(tile.threads()));
    result.geometry.cluster = static_cast<unsigned>(pair * schedule.split);
    result.geometry.shared_bytes =
        static_cast<unsigned>(std::max((stages * tile.stage_bytes(problem_)) + 512 + scratch, inbox));
    return result;
  }

  const ProductProblem& problem_;
  ProductProblem fetched_;  // as the tile's rows are fetched
  Tile tile_;
  Schedule schedule_;
  ProductKernel kernel_;
  ProductKernel large_kernel_;
};

/// Whether tiles of another size are better so surely that this one is not worth compiling. Narrow products have few
/// tiles to choose from, and keep them all.
bool is_outclassed(const ProductProblem& problem, const Tile& tile, int64_t height, const Gpu& gpu) {
  if (problem.group_width() <= 160 || tile.halo_taps > 1) return false;
  const int64_t tiles = divide_up(height, large_tile.rows()) * problem.tiles_across(large_tile.columns);
  if (tiles >= gpu.multiprocessors) return tile.is_small() || tile.columns <= 64;
  if (tile.is_small()) return tile.columns <= 32 && 3 * tiles >= gpu.multiprocessors;
  return tile.columns > 128 || tile.columns == 96;
}

/// The ways worth timing to run that tile at the typical sizes.
std::vector<Schedule> schedules_for(const ProductProblem& problem, const Tile& tile, int64_t height, const Gpu& gpu) {
  const int64_t multiprocessors = gpu.multiprocessors;
  const int64_t tiles = divide_up(height, tile.rows()) * problem.tiles_across(tile.columns);
  if (problem.wastes_columns(tile.columns) || is_outclassed(problem, tile, height, gpu)) return {};
  if (tile.columns == 160 && problem.group_width() % tile.columns != 0) return {};
  std::vector<Schedule> schedules;
  if (tile.splits) {
    for (int64_t split = 2; split <= 8 && !problem.is_ragged() && height > 64; split *= 2) {
      const bool fills_gpu = tiles * split <= multiprocessors && 2 * tiles * split > multiprocessors;
      if (fills_gpu && problem.depth() >= 8 * split) schedules.push_back({1, split});
    }
    return schedules;
  }
  if (!tile.is_small()) {
    if (tiles < (tile.ping_pong || tile.resident > 1 ? multiprocessors : multiprocessors / 3)) return {};
    if (tile.columns <= 32 && problem.group_width() > 32) return {};
    schedules.push_back({tile.resident});
    if (problem.depth() * tile.halo_taps >= 4 && height >= 8 * tile.rows() && tile.columns >= 64)
      schedules.push_back({tile.resident, 1, true});
    for (int64_t blocks_each = tile.resident; blocks_each > 0 && !problem.is_ragged(); --blocks_each) {
      if (tiles < 2 * blocks_each * multiprocessors ||
          problem.depth() > most_stages(gpu, problem, tile, blocks_each, 0))
        continue;
      schedules.push_back({.blocks_each = blocks_each, .holds = true});
      break;
    }
    return schedules;
  }
  if (tiles > 8 * multiprocessors) return {};
  for (int64_t split = 8; split >= 1; split /= 2) {
    const int64_t count = tiles * split;
    if (split > 1 && (problem.is_ragged() || problem.depth() < 2 * split || count > multiprocessors * 3 / 2)) continue;
    schedules.push_back({2, split});
    if (count <= multiprocessors && problem.depth() > 4 * split) schedules.push_back({1, split});
    if (tile.resident > 2 && split == 1 && problem.depth() > 2) schedules.push_back({tile.resident, split});
  }
  return schedules;
}

}  // namespace

void offer_hopper_product(const Site& site, Tactics& tactics) {
  const Gpu& gpu = site.session.gpu;
  if (!gpu.has_wgmma || !suits_product_kernel(site.node, site.session.options.precision, gpu)) return;
  const auto job = std::make_shared<const ProductJob>(site);
  const auto offer = [&](const ProductProblem& problem, const Tile& tile) {
    if (job->gated && tile.columns % 64 != 0) return;
    for (const Schedule& schedule : schedules_for(problem, tile, problem.height.evaluate(site.typical), gpu)) {
      tactics.push_back(std::make_unique<HopperProduct>(site, job, tile, schedule));
    }
  };
  const ProductProblem& problem = job->problem;
  for (const Tile& tile : plain_tiles) offer(problem, tile);
  if (!problem.can_have_halo()) return;
  const ProductProblem padded = problem.with_halo();
  if (padded.height.evaluate(site.typical) * 7 > problem.height.evaluate(site.typical) * 8) return;
  for (Tile tile : halo_tiles) {
    tile.halo_taps = problem.axes[0].kernel;
    tile.halo_step = problem.axes[0].dilation;
    const bool fits = (2 * tile.stage_bytes(problem)) + 512 + scratch_bytes(*job, tile, 1) <= gpu.shared_bytes;
    const bool is_widest = tile.columns == 128 || problem.group_width() <= 2 * tile.columns;
    if (fits && is_widest && problem.group_width() <= 512) offer(padded, tile);
  }
}

}  // namespace propfan::cuda
