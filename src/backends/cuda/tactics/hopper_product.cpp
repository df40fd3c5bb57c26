// Tactics for kernels/hopper_product.cuh: MatMul and Conv with constant weights, on tensor cores.
#include <algorithm>
#include <array>
#include <limits>

#include "backends/cuda/codegen/inline_function.h"
#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/kernels/product_params.cuh"
#include "backends/cuda/passes/absorb_regions.h"
#include "backends/cuda/tactics/hopper.h"
#include "backends/cuda/tactics/hopper_problem.h"
#include "backends/cuda/tactics/product.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// What is compiled into a kernel.
struct Tile {
  int64_t groups = 2;
  int64_t slabs = 1;
  int64_t columns = 0;
  bool alternate = false;
  int64_t resident = 1;
  int64_t halo_taps = 1;
  int64_t halo_step = 0;
  bool splits = false;  // only for split-K, which small tiles can always do

  [[nodiscard]] int64_t rows() const { return 64 * slabs * (alternate ? 1 : groups); }
  [[nodiscard]] int64_t fetched_rows() const { return rows() + ((halo_taps - 1) * halo_step); }
  [[nodiscard]] int64_t stage_bytes() const { return (round_up(fetched_rows(), 8) + (halo_taps * columns)) * 128; }
  [[nodiscard]] bool lends() const { return groups == 2 && resident == 1; }
  [[nodiscard]] int64_t threads() const { return (128 * groups) + (lends() ? 128 : 32); }
  /// Of a thread that multiplies.
  [[nodiscard]] int64_t registers() const { return lends() ? 232 : 512 / divide_up(resident * threads() / 32, 4); }
  [[nodiscard]] bool is_small() const { return groups * slabs == 1; }
};

/// For sizes far above those that a small tile was chosen for.
constexpr Tile large_tile = {.columns = 128};

constexpr std::array plain_tiles = {Tile{.slabs = 2, .columns = 128, .alternate = true},
                                    Tile{.columns = 256},
                                    Tile{.columns = 192},
                                    Tile{.columns = 160},
                                    large_tile,
                                    Tile{.columns = 128, .resident = 2},
                                    Tile{.slabs = 2, .columns = 96, .alternate = true},
                                    Tile{.columns = 96, .resident = 2},
                                    Tile{.columns = 64, .resident = 2},
                                    Tile{.slabs = 2, .columns = 32, .resident = 2},
                                    Tile{.columns = 128, .splits = true},
                                    Tile{.columns = 256, .splits = true},
                                    Tile{.groups = 1, .columns = 64, .resident = 4},
                                    Tile{.groups = 1, .columns = 32, .resident = 4},
                                    Tile{.groups = 1, .columns = 96, .resident = 2},
                                    Tile{.groups = 1, .columns = 128, .resident = 2}};

/// A halo pays where fetching the image takes longer than multiplying it, which is with few columns.
constexpr std::array halo_tiles = {Tile{.slabs = 2, .columns = 128, .alternate = true},
                                   Tile{.slabs = 2, .columns = 128},
                                   Tile{.slabs = 2, .columns = 96},
                                   Tile{.slabs = 2, .columns = 64, .alternate = true},
                                   Tile{.slabs = 2, .columns = 64},
                                   Tile{.slabs = 2, .columns = 32, .alternate = true},
                                   Tile{.slabs = 2, .columns = 32}};

/// What is chosen at launch.
struct Schedule {
  int64_t blocks_each = 1;  // shared memory is sized for as many on a multiprocessor
  int64_t split = 1;
  bool pair = false;
  bool holds = false;  // gives up stages and blocks so that the weights are fetched only once
};

/// How many blocks of the depth fit in a block's shared memory.
int64_t most_stages(const Gpu& gpu, const Tile& tile, int64_t blocks_each, int64_t scratch) {
  const int64_t room = gpu.shared_bytes_each(blocks_each) - 512 - scratch;
  return std::clamp<int64_t>(room / tile.stage_bytes(), 2, 32);
}

/// What all the tactics of a node have in common.
struct Job {
  Job(const Site& site, HopperProblem found)
      : session(site.session),
        node(site.node),
        region(site.region),
        problem(std::move(found)),
        epilogue(InlineFunction::epilogue(site)),
        result(site.whole().node.type().element),
        gated(region != nullptr && is_gate(*region)),
        guard(session.register_guard(site.whole().node)) {}

  [[nodiscard]] double real(const char* name) const { return is_scaled_product(node) ? node.attributes.real(name) : 1; }

  /// Of shared memory, beside the stages.
  [[nodiscard]] int64_t scratch_bytes(const Tile& tile, int64_t split) const {
    if (problem.is_ragged()) return tile.groups * 32 * (tile.columns + 8) * static_cast<int64_t>(size_of(result));
    return split > 1 && tile.groups == 1 ? 256 * tile.columns : 0;
  }

  /// A kernel's definitions, apart from the epilogue's.
  [[nodiscard]] std::string definitions(const Tile& tile, int64_t adjacent) const {
    const auto type_of = [&](std::size_t input) { return node.input(input) ? node.inputs[input].element() : result; };
    const int64_t sums = tile.slabs * tile.columns / 2;
    const int64_t spare_bytes = 4 * (tile.registers() - sums - (tile.lends() ? 40 : 44));
    std::string all = input_definition(node) + multiply_source(problem.type, tile.columns);
    const auto type = [&](const char* name, const std::string& value) { all += text("using {} = {};\n", name, value); };
    const auto number = [&](const char* name, int64_t value) { all += text("constexpr int {} = {};\n", name, value); };
    const auto flag = [&](const char* name, bool value) { all += text("constexpr bool {} = {};\n", name, value); };
    type("Type", type_name(result));
    type("BiasType", type_name(type_of(2)));
    type("ResidualType", type_name(type_of(3)));
    type("Sum", wide_name(problem.type));
    number("groups", tile.groups);
    number("slabs", tile.slabs);
    number("columns", tile.columns);
    number("resident", tile.resident);
    number("halo_taps", tile.halo_taps);
    number("halo_step", tile.halo_step);
    number("block_depth", problem.block_depth());
    number("steps", std::min<int64_t>(divide_up(4 * problem.channels, problem.block_depth()), 4));
    number("adjacent", adjacent);
    flag("alternate", tile.alternate);
    flag("lends", tile.lends());
    flag("can_split", tile.is_small() || tile.splits);
    flag("has_activation", node.attributes.has("activation"));
    flag("grouped", problem.groups > 1);
    flag("is_volume", problem.axes.size() == 3);
    flag("ragged", problem.is_ragged());
    flag("has_residual", static_cast<bool>(node.input(3)));
    flag("early_residual", spare_bytes >= sums * static_cast<int64_t>(size_of(type_of(3))));
    flag("scaled", is_scaled_product(node));
    flag("rescales", real("output_scale") != 1);
    flag("has_epilogue", region != nullptr);
    flag("gated", gated);
    flag("guarded", guard != 0);
    return all + text("INLINE float activate(float x) {{ return {}(x); }}\n#define PREFETCH_EXTRAS(prefetch){}\n",
                      activation_function(node), prefetches());
  }

  /// Of the region's inputs that are as large as its result, and so are most likely read in its order.
  [[nodiscard]] std::string prefetches() const {
    std::string calls;
    for (std::size_t i = core_inputs; region != nullptr && i < region->inputs.size(); ++i) {
      if (product(region->inputs[i].shape()) == product(region->type().shape)) calls += text(" prefetch(in{});", i);
    }
    return calls;
  }

  Session& session;
  const ir::Node& node;
  const ir::Node* region;
  HopperProblem problem;
  InlineFunction epilogue;
  DataType result;
  bool gated;
  int guard;
};

class HopperProduct final : public ReversibleTactic {
 public:
  HopperProduct(const Site& site, std::shared_ptr<const Job> job, const Tile& tile, const Schedule& schedule)
      : ReversibleTactic(text("hopper {}x{}{}{} blocks={}{}{}{}", tile.rows(), tile.columns,
                              tile.alternate ? " alternating" : "", tile.halo_taps > 1 ? " halo" : "",
                              schedule.blocks_each, schedule.split > 1 ? text(" split={}", schedule.split) : "",
                              schedule.pair ? " paired" : "", schedule.holds ? " holding" : "")),
        job_(std::move(job)),
        problem_(job_->problem),
        fetched_(tile.halo_taps > 1 ? problem_.with_halo() : problem_),
        tile_(tile),
        schedule_(schedule),
        adjacent_(size_of(job_->result) == 1 && problem_.width % 16 == 0 && tile.columns % 64 == 0 ? 16 : 8),
        is_narrow_(job_->epilogue.fits_32_bits(site.typical)),
        function_(compile(tile, site.typical)),
        large_function_(tile.is_small() ? compile(large_tile, site.typical) : function_),
        packer_(job_->session.compiler.from_file("pack.cuh", "pack_for_hopper",
                                                 text("using Type = {};", type_name(problem_.type)))) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    return {&function_, &large_function_, &packer_};
  }

  /// The last tile of the last block reads past the last column.
  [[nodiscard]] std::size_t packed_bytes() const override {
    return static_cast<std::size_t>((problem_.depth() * packed_width()) + 256) * 128;
  }

  [[nodiscard]] std::string packed_form() const override {
    return text("hopper {} {} {} {} {}", to_string(job_->node.op), problem_.groups, problem_.taps, adjacent_,
                job_->gated);
  }

  void pack(Queue& queue, const void* weights, void* packed) const override {
    const auto count = static_cast<int64_t>(packed_bytes() / 16);
    const bool is_conv = job_->node.op == ir::Op::Conv;
    const KernelCall call{
        &packer_,
        threads_for(count),
        {Parameter::pointer(weights), Parameter::pointer(packed), count, packed_width(), problem_.width, problem_.taps,
         problem_.channels, is_conv ? problem_.taps * problem_.channels : 1, is_conv ? 1 : problem_.width, adjacent_,
         problem_.groups, job_->gated ? 1 : 0}};
    call.run(queue);
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const int64_t height = fetched_.height.evaluate(symbols);
    if (height > std::numeric_limits<int>::max() - 1024) return nullptr;
    const int64_t tiles = divide_up(height, tile_.rows()) * problem_.tiles_across(tile_.columns);
    const int64_t multiprocessors = job_->session.gpu.multiprocessors;
    if (tile_.is_small() && tiles > 8 * multiprocessors && problem_.group_width() > 64) {
      return make_launch({call(large_function_, large_tile, {}, symbols)});
    }
    Schedule schedule = schedule_;
    while (schedule.split > 1 && tiles * schedule.split > 2 * multiprocessors) schedule.split /= 2;
    return make_launch({call(function_, tile_, schedule, symbols)});
  }

  [[nodiscard]] double utilisation(SymbolValues symbols) const override {
    const int64_t height = fetched_.height.evaluate(symbols);
    const int64_t across = problem_.tiles_across(tile_.columns) * schedule_.split;
    const int64_t tiles = round_up(divide_up(height, tile_.rows()) * across, job_->session.gpu.multiprocessors);
    return static_cast<double>(height * across) / static_cast<double>(std::max<int64_t>(tiles * tile_.rows(), 1));
  }

 private:
  [[nodiscard]] int64_t packed_width() const {
    return problem_.groups * round_up(problem_.group_width(), 4 * adjacent_);
  }

  [[nodiscard]] const Function& compile(const Tile& tile, SymbolValues symbols) const {
    return job_->session.compiler.from_file("hopper_product.cuh", "product",
                                            job_->definitions(tile, adjacent_) + job_->epilogue.definitions(symbols));
  }

  [[nodiscard]] ProductParams problem_params(SymbolValues symbols) const {
    const auto value = [&](const Dim& dim) { return static_cast<int>(dim.evaluate(symbols)); };
    const auto axis = [&](std::size_t i) -> ProductParams::Axis {
      if (i >= fetched_.axes.size()) return {};
      const PlaneAxis& own = fetched_.axes[i];
      return {.positions = value(own.output),
              .taps = value(own.kernel),
              .stride = value(own.stride),
              .padding = value(own.before),
              .dilation = value(own.dilation)};
    };
    return {.height = value(problem_.height),
            .width = value(problem_.width),
            .packed_width = value(packed_width()),
            .group_width = value(problem_.group_width()),
            .packed_group_width = value(packed_width() / problem_.groups),
            .group_channels = value(problem_.channels),
            .depth = value(fetched_.depth()),
            .depth_per_tap = value(problem_.depth() / problem_.taps),
            .is_image = problem_.axes.empty() ? 0 : 1,
            .x = axis(0),
            .y = axis(1),
            .z = axis(2),
            .line_width = problem_.axes.empty() ? 1 : value(problem_.axes[0].output),
            .backwards = value(backwards().value),
            .residual_scale = static_cast<float>(job_->real("residual_scale")),
            .output_factor = static_cast<float>(1 / job_->real("output_scale")),
            .guard = job_->guard};
  }

  /// `typical` is the tile's kernel for the typical sizes.
  [[nodiscard]] KernelCall call(const Function& typical, const Tile& tile, const Schedule& schedule,
                                SymbolValues symbols) const {
    const Gpu& gpu = job_->session.gpu;
    const int64_t pair = schedule.pair ? 2 : 1;
    const int64_t down = divide_up(fetched_.height.evaluate(symbols), tile.rows() * pair);
    const int64_t across = problem_.tiles_across(tile.columns);
    const int64_t slots = gpu.multiprocessors * (tile.is_small() ? 8 : schedule.blocks_each) / pair;
    const bool holds = schedule.holds && problem_.height.evaluate(symbols) >= problem_.width && across <= slots;
    const int64_t clusters =
        schedule.split > 1 ? down * across : std::min(down * across, slots - (holds ? slots % across : 0));

    const int64_t scratch = job_->scratch_bytes(tile, schedule.split);
    const int64_t inbox = tile.splits ? tile.rows() * tile.columns * 4 : 0;
    const int64_t needed = divide_up(fetched_.depth(), schedule.split) * divide_up(down * across, clusters);
    int64_t stages = std::min(most_stages(gpu, tile, schedule.blocks_each, scratch), needed);
    if (holds) stages -= stages % fetched_.depth();

    const auto params = std::make_shared<ProductParams>(problem_params(symbols));
    params->stages = static_cast<int>(stages);
    params->split = static_cast<int>(schedule.split);
    params->pair = static_cast<int>(pair);
    params->tiles_down = static_cast<int>(down);
    params->tiles_across = static_cast<int>(across);
    params->holds = holds ? 1 : 0;

    KernelCall result{!is_narrow_ || job_->epilogue.fits_32_bits(symbols) ? &typical : &compile(tile, symbols),
                      blocks(clusters * pair * schedule.split, static_cast<unsigned>(tile.threads())),
                      {Parameter::input(1), Parameter::input(2), Parameter::input(3), Parameter::input(4),
                       Parameter::output(), Parameter::reports()},
                      {fetched_.encoder(tile.fetched_rows(), symbols)},
                      params};
    result.geometry.cluster = static_cast<unsigned>(pair * schedule.split);
    result.geometry.shared_bytes =
        static_cast<unsigned>(std::max((stages * tile.stage_bytes()) + 512 + scratch, inbox));
    job_->epilogue.add_parameters(result, symbols);
    return result;
  }

  std::shared_ptr<const Job> job_;
  const HopperProblem& problem_;
  HopperProblem fetched_;  // as the tile's rows are fetched
  Tile tile_;
  Schedule schedule_;
  int64_t adjacent_;
  bool is_narrow_;  // whether the epilogue has 32-bit indices at the typical sizes
  const Function& function_;
  const Function& large_function_;
  const Function& packer_;
};

/// The ways worth timing to run that tile at the typical sizes.
std::vector<Schedule> schedules_for(const HopperProblem& problem, const Tile& tile, int64_t height, const Gpu& gpu) {
  const int64_t multiprocessors = gpu.multiprocessors;
  const int64_t tiles = divide_up(height, tile.rows()) * problem.tiles_across(tile.columns);
  const int64_t padded = round_up(problem.group_width(), tile.columns);
  if (padded * 3 > round_up(problem.group_width(), 32) * 4) return {};
  if (tile.columns == 160 && padded != problem.group_width()) return {};
  std::vector<Schedule> schedules;
  if (tile.splits) {
    for (int64_t split = 2; split <= 8 && !problem.is_ragged() && height > 64; split *= 2) {
      const bool fills_gpu = tiles * split <= multiprocessors && 2 * tiles * split > multiprocessors;
      if (fills_gpu && problem.depth() >= 8 * split) schedules.push_back({1, split});
    }
    return schedules;
  }
  if (!tile.is_small()) {
    if (tiles < (tile.alternate || tile.resident > 1 ? multiprocessors : multiprocessors / 3)) return {};
    if (tile.columns <= 32 && problem.group_width() > 32) return {};
    schedules.push_back({tile.resident});
    if (problem.depth() * tile.halo_taps >= 4 && height >= 8 * tile.rows() && tile.columns >= 64)
      schedules.push_back({tile.resident, 1, true});
    for (int64_t blocks_each = tile.resident; blocks_each > 0 && !problem.is_ragged(); --blocks_each) {
      if (tiles < 2 * blocks_each * multiprocessors || problem.depth() > most_stages(gpu, tile, blocks_each, 0))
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
  const auto job = std::make_shared<const Job>(site, HopperProblem::of(site.node).value_or(HopperProblem{}));
  const auto offer = [&](const HopperProblem& problem, const Tile& tile) {
    if (job->gated && tile.columns % 64 != 0) return;
    for (const Schedule& schedule : schedules_for(problem, tile, problem.height.evaluate(site.typical), gpu)) {
      tactics.push_back(std::make_unique<HopperProduct>(site, job, tile, schedule));
    }
  };
  const HopperProblem& problem = job->problem;
  for (const Tile& tile : plain_tiles) offer(problem, tile);
  if (!problem.can_have_halo()) return;
  const HopperProblem padded = problem.with_halo();
  if (padded.height.evaluate(site.typical) * 7 > problem.height.evaluate(site.typical) * 8) return;
  for (Tile tile : halo_tiles) {
    tile.halo_taps = problem.axes[0].kernel;
    tile.halo_step = problem.axes[0].dilation;
    const bool fits = (2 * tile.stage_bytes()) + 512 + job->scratch_bytes(tile, 1) <= gpu.shared_bytes;
    const bool is_widest = tile.columns == 128 || problem.group_width() <= 2 * tile.columns;
    if (fits && is_widest && problem.group_width() <= 512) offer(padded, tile);
  }
}

}  // namespace propfan::cuda
