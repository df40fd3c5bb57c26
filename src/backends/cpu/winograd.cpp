// Convolution by Winograd's minimal filtering. The input is cut into overlapping tiles and transformed; each place in a
// tile is then one matrix product over the pieces and channels, and a last transform gives the tile's results.
#include <atomic>
#include <cmath>

#include "backends/cpu/rest.h"
#include "backends/cpu/weights.h"
#include "backends/cpu/winograd_guard.h"
#include "passes/quantise/float_integer_products.h"

namespace propfan::cpu {
namespace {

constexpr Index cache_floats = 128 << 10;     // half of a usual second-level cache
constexpr Index most_tiles = 16 * tile_rows;  // in one block

/// What a kernel and all its launches share.
struct WinogradProblem {
  WinogradProblem(const Routines& simd, const ir::Node& node, const WinogradMethod& method)
      : window(node, method),
        tap_uses(find_tap_uses(ir::peek_value(node.input(1)->attributes))),
        transforms(choose_winograd_routines(simd.lanes, method)),
        groups(node.attributes.integer("groups")),
        channels(node.input(1).dim(-1).constant()),
        outputs(node.input(1).dim(0).constant() / groups),
        places(method.places()),
        depth(std::ssize(window.pieces) * channels),
        columns(round_up(outputs, simd.lanes)) {}

  [[nodiscard]] Index weight_floats() const { return groups * places * depth * columns; }
  /// The weights are a packed matrix for each group and place.
  [[nodiscard]] Index panel_at(Index group, Index place, Index column) const {
    return ((((group * places) + place) * columns) + column) * depth;
  }

  WinogradWindow window;
  std::vector<TapUse> tap_uses;
  WinogradRoutines transforms;
  Index groups;
  Index channels;  // these two are of one group
  Index outputs;
  Index places;
  Index depth;  // these two are of one product
  Index columns;
  Packed packed = {};
};

void transform_panel(const Routines& simd, const WinogradProblem& problem, const float* weights, Index columns,
                     float* to) {
  const WinogradWindow& window = problem.window;
  const Index depth = window.taps() * problem.channels;
  const Index tap_floats = problem.channels * round_up(columns, simd.lanes);
  std::vector<float> plain((window.taps() + 1) * tap_floats);  // the last tap stays 0
  simd.pack_panel(weights, 1, depth, depth, columns, plain.data());
  for (const WinogradWindow::Piece& piece : window.pieces) {
    std::array<const float*, most_winograd_places> taps;
    taps.fill(&plain[window.taps() * tap_floats]);
    for_each_index(piece.taps, [&](const TileIndex& tap) {
      const Index row = window.method.axes == 2 ? tap[1] : 0;
      taps[(row * window.method.taps) + tap[window.column_axis]] =
          &plain[window.flat_tap(window.tap_of(piece, tap)) * tap_floats];
    });
    problem.transforms.transform_weights(taps.data(), tap_floats, std::exchange(to, to + tap_floats),
                                         problem.depth * problem.columns);
  }
}

Packed transform_weights(const Resources& resources, const ir::Node& node, const WinogradProblem& problem,
                         const std::string& name) {
  const Routines& simd = resources.simd;
  const ir::Expr weights = node.input(1);
  const float* data = constant_floats(weights);
  const Index panels = divide_up(problem.outputs, simd.panel_width);
  const auto pack = [&](float* packed) {
    parallel_for(resources.threads, problem.groups * panels, [&](Index task, int /*slot*/) {
      const Index group = task / panels;
      const Index column = task % panels * simd.panel_width;
      const float* from = data + (((group * problem.outputs) + column) * problem.window.taps() * problem.channels);
      transform_panel(simd, problem, from, std::min(simd.panel_width, problem.outputs - column),
                      packed + problem.panel_at(group, 0, column));
    });
  };
  // Nodes that share the weights may cut them differently.
  std::string form = text("{} {} {}", name, to_string(shape_of(weights, {})), problem.groups);
  for (const WinogradWindow::Axis& axis : problem.window.axes) form += text(" {} {}", axis.size, axis.tap_step);
  return resources.weights.get(weights->attributes.tensor("value"), form, problem.weight_floats(), pack);
}

class WinogradLaunch final : public BandedLaunch {
 public:
  WinogradLaunch(const Resources& resources, const ir::Node& node, SymbolValues symbols, const WinogradProblem& problem)
      : simd_(resources.simd),
        problem_(problem),
        tiles_(problem.window, Geometry(node, symbols, tile_rank)),
        guard_(simd_, tiles_, problem.tap_uses, problem.channels, problem.outputs),
        activation_(find_activation(simd_, node)),
        weights_(constant_floats(node.input(1))),
        depth_(round_up(problem.depth, line_floats)),
        width_(round_up(problem.outputs, line_floats)),
        task_columns_(columns_in_first_level(simd_, problem.depth)),
        threads_(resources.threads_for(static_cast<double>(tiles_.count()) *
                                       static_cast<double>(problem.weight_floats()) / 100)) {
    // Blocks are tall enough to pay for reading the weights, and else small enough to stay in a core's cache.
    const Index count = tiles_.count();
    const Index fitting = cache_floats / (problem.places * (depth_ + width_)) / tile_rows * tile_rows;
    const Index height = std::clamp(fitting, 6 * tile_rows, most_tiles);
    const bool has_few_weights = problem.weight_floats() / problem.groups <= 2 * cache_floats;
    const bool has_many_groups = problem.groups >= 4 * Index{threads_};
    private_blocks_ = has_many_groups || count >= (has_few_weights ? tile_rows : height) * threads_;
    blocks_ = private_blocks_ && !has_many_groups ? round_up(divide_up(count, height), threads_)
                                                  : divide_up(count, most_tiles);
    // The extra line keeps the places of a tile out of one cache set.
    input_stride_ = (divide_up(count, blocks_) * depth_) + line_floats;
    output_stride_ = (divide_up(count, blocks_) * width_) + line_floats;
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return (private_blocks_ ? threads_ : 1) * block_floats() * float_bytes;
  }

  void run_bands(const Arguments& arguments, const Finish& finish) const override {
    std::vector<std::atomic<Index>> done_groups(finish ? blocks_ : 0);
    parallel_for(private_blocks_ ? threads_ : 1, blocks_ * problem_.groups, [&](Index task, int slot) {
      const int threads = private_blocks_ ? 1 : threads_;
      const Index block = task / problem_.groups;
      const Index first = tiles_.count() * block / blocks_;
      const Index count = (tiles_.count() * (block + 1) / blocks_) - first;
      std::array<WinogradTile, most_tiles> tiles;
      for (Index tile = 0; tile < count; ++tile) tiles[tile] = tiles_.locate(first + tile);
      run_block(threads, std::span(tiles).first(count), task % problem_.groups, arguments,
                workspace_floats(arguments) + (slot * block_floats()));
      if (!finish || ++done_groups[block] < problem_.groups) return;
      parallel_for(threads, threads, [&](Index part, int helper) {
        tiles_.for_each_stretch(
            first + (count * part / threads), first + (count * (part + 1) / threads),
            [&](Index offset, Index length) { finish(result_floats(arguments) + offset, length, slot + helper); });
      });
    });
  }

 private:
  [[nodiscard]] Index block_floats() const { return problem_.places * (input_stride_ + output_stride_); }

  void run_block(int threads, std::span<const WinogradTile> tiles, Index group, const Arguments& arguments,
                 float* inputs) const {
    float* outputs = inputs + (problem_.places * input_stride_);
    const float* input = floats(arguments, 0) + (group * problem_.channels);
    const float* weights = weights_ + (group * problem_.outputs * problem_.window.taps() * problem_.channels);
    const Destination to = destination(arguments, activation_).at(0, group * problem_.outputs);
    const Index count = std::ssize(tiles);
    std::array<WinogradGuard::Verdict, most_tiles> verdicts;
    parallel_for(threads, count, [&](Index tile, int /*slot*/) {
      verdicts[tile] = transform_input(tiles[tile], input, inputs + (tile * depth_));
    });
    const Index panels = divide_up(problem_.outputs, task_columns_);
    parallel_for(threads, problem_.places * panels, [&](Index task, int /*slot*/) {
      const Index place = task / panels;
      multiply(group, place, task % panels * task_columns_, count, inputs + (place * input_stride_),
               outputs + (place * output_stride_));
    });
    parallel_for(threads, count, [&](Index tile, int /*slot*/) {
      const Destination own = to.at(tiles_.result_offset(tiles[tile]), 0);
      if (verdicts[tile].has_outlier) return guard_.convolve_plainly(tiles[tile], input, weights, own);
      problem_.transforms.transform_output(outputs + (tile * width_), output_stride_, problem_.outputs, own,
                                           tiles_.results_of(tiles[tile]));
      if (verdicts[tile].empty_windows.any()) guard_.clear_empty(tiles[tile], verdicts[tile], own);
    });
  }

  WinogradGuard::Verdict transform_input(const WinogradTile& tile, const float* input, float* to) const {
    WinogradTiles::Pixels witness;
    WinogradTiles::Pixels other;
    float strongest = 0;
    for (const WinogradWindow::Piece& piece : problem_.window.pieces) {
      WinogradTiles::Pixels& pixels = &piece == guard_.witness() ? witness : other;
      tiles_.find_pixels(tile, piece, input, guard_.zeros(), pixels);
      const float energy = problem_.transforms.transform_input(
          pixels.data(), problem_.channels, std::exchange(to, to + problem_.channels), input_stride_);
      if (energy > strongest || std::isnan(energy)) strongest = energy;
    }
    return guard_.judge(tile, input, strongest, witness);
  }

  void multiply(Index group, Index place, Index column, Index count, const float* inputs, float* outputs) const {
    std::array<const float*, most_tiles> rows;
    for (Index row = 0; row < count; ++row) rows[row] = inputs + (row * depth_);
    const Run run{.offset = 0, .length = problem_.depth};
    const Index width = std::min(task_columns_, problem_.columns - column);
    const Index start = problem_.panel_at(group, place, column);
    const Index next = (start + (width * run.length)) % problem_.weight_floats();
    const Index next_floats = std::min(task_columns_ * run.length, problem_.weight_floats() - next);
    simd_.multiply({.rows = std::span(rows).first(count),
                    .runs = std::span(&run, 1),
                    .panel = problem_.packed.get() + start,
                    .columns = width,
                    .to = {.data = outputs + column},
                    .stride = width_,
                    .upcoming = std::as_bytes(std::span(problem_.packed.get() + next, next_floats))});
  }

  const Routines& simd_;
  const WinogradProblem& problem_;
  WinogradTiles tiles_;
  WinogradGuard guard_;
  Activation activation_;
  const float* weights_;
  Index depth_;  // those of a product, rounded up to whole cache lines
  Index width_;
  Index task_columns_;
  int threads_;
  bool private_blocks_;  // whether each thread takes whole blocks, or all share each step of one
  Index blocks_;
  Index input_stride_;  // between the places of a tile
  Index output_stride_;
};

/// The transforms add about a quarter to the work for that many tiles.
Index with_transforms(Index tiles) { return tiles * 5 / 4; }

/// Whether it saves a fifth of the work, with a panel of weights that stays in the cache.
bool pays(const WinogradWindow& window, Index channels) {
  constexpr Index most_depth = 4096;
  const WinogradMethod& method = window.method;
  const Index pieces = std::ssize(window.pieces);
  const Index results = method.axes == 2 ? method.size * method.size : method.size;
  return (pieces == 1 || pieces * channels <= most_depth) &&
         5 * with_transforms(pieces * method.places()) <= 4 * results * window.taps();
}

Tactic make_tactic(const WinogradMethod& method) {
  const std::string name =
      method.axes == 2 ? text("winograd {0}x{0}", method.size) : text("winograd 1x{}", method.size);
  const auto make = [=](const Resources& resources, const ir::Node& node) {
    const auto problem = std::make_shared<WinogradProblem>(resources.simd, node, method);
    problem->packed = transform_weights(resources, node, *problem, name);
    const auto plan = [&resources, &node, problem](SymbolValues symbols) -> LaunchPtr {
      return std::make_unique<WinogradLaunch>(resources, node, symbols, *problem);
    };
    return make_kernel(name, plan, true);
  };
  return {.name = name, .make = make};
}

}  // namespace

bool suits_winograd(const ir::Node& node) {
  constexpr Index least_channels = 16;
  const ir::Expr weights = node.input(1);
  return !passes::has_plain_sums(node) && weights.is(ir::Op::Constant) &&
         std::cmp_less_equal(weights.rank() - 2, tile_rank) &&
         weights.dim(0).constant() / node.attributes.integer("groups") >= least_channels &&
         weights.dim(-1).constant() >= least_channels;
}

std::vector<CostedTactic> winograd_tactics(const ir::Node& node, SymbolValues typical) {
  std::vector<CostedTactic> tactics;
  // Without a tap that all filters use, the guard could not tell what is an outlier.
  if (std::ranges::count(find_tap_uses(ir::peek_value(node.input(1)->attributes)), TapUse::all) == 0) return tactics;
  for (const WinogradMethod& method : winograd_methods) {
    const WinogradWindow window(node, method);
    if (!pays(window, node.input(1).dim(-1).constant())) continue;
    const Index tiles = WinogradTiles(window, Geometry(node, typical, tile_rank)).count();
    tactics.push_back({.tactic = make_tactic(method),
                       .cost = estimate_cost(std::ssize(window.pieces) * method.places(), with_transforms(tiles))});
  }
  return tactics;
}

}  // namespace propfan::cpu
