// Tactics for kernels/hopper_product.cuh: MatMul and Conv with constant weights, on tensor cores.
#include <algorithm>
#include <array>
#include <limits>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"
#include "backends/cuda/tactics/hopper.h"
#include "backends/cuda/tactics/plane.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// The node as a product of [height, taps x channels] and [taps x channels, width].
struct Problem {
  DataType type;  // of the operands
  Dim height;
  int64_t width = 0;
  int64_t channels = 0;
  int64_t taps = 1;
  Dim row_stride;              // between rows of a matrix, or pixels of an image
  std::optional<Plane> plane;  // absent for a plain matrix

  [[nodiscard]] int64_t block_depth() const { return 128 / static_cast<int64_t>(size_of(type)); }
  /// In blocks.
  [[nodiscard]] int64_t depth() const { return taps * divide_up(channels, block_depth()); }
  [[nodiscard]] bool is_ragged() const { return width % 8 != 0; }
};

/// The ranges that the copy engine has for windows.
bool fits_copy_engine(const PlaneAxis& axis) {
  return axis.before.is_constant() && axis.after.is_constant() && axis.before.constant() < 128 &&
         axis.after.constant() < 128 && (axis.kernel - 1) * axis.dilation < 128 && axis.stride <= 8;
}

std::optional<Problem> conv_problem(const ir::Node& node, Problem problem) {
  std::optional<Plane> plane = plane_of(node);
  if (!plane || node.attributes.integer("groups") != 1 || !fits_copy_engine(plane->x) || !fits_copy_engine(plane->y)) {
    return std::nullopt;
  }
  problem.channels = node.inputs[1].dim(-1).constant();
  problem.row_stride = problem.channels;
  PlaneAxis& x = plane->x;
  const auto is_pointwise = [](const PlaneAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.after == 0;
  };
  if (is_pointwise(x) && is_pointwise(plane->y)) return problem;
  // With few channels, a row of the kernel is read as one wide pixel that overlaps its neighbours.
  if (problem.channels < problem.block_depth() && x.dilation == 1 && x.before == 0 && x.after == 0) {
    problem.channels *= x.kernel;
    x.input = x.input - (x.kernel - 1);
    x.kernel = 1;
  }
  problem.taps = x.kernel * plane->y.kernel;
  problem.plane = plane;
  return problem;
}

std::optional<Problem> problem_of(const ir::Node& node) {
  if (node.op != ir::Op::MatMul && node.op != ir::Op::Conv) return std::nullopt;
  const ir::Expr weights = node.inputs[1];
  if (!weights.is(ir::Op::Constant) || product(weights.shape()) == 0) return std::nullopt;
  if (is_scaled_product(node) && !node.input(2)) return std::nullopt;
  const Dims& shape = node.type().shape;
  Problem problem{weights.element(), product(std::span(shape).first(shape.size() - 1)), shape.back().constant()};
  if (node.op == ir::Op::Conv) return conv_problem(node, problem);
  const std::optional<MatrixLayout> layout = matrix_layout(node, 0, strides_of(node.inputs[0]));
  if (weights.rank() != 2 || !layout || layout->column_stride != 1 || layout->row_stride == 0) return std::nullopt;
  problem.channels = weights.dim(0).constant();
  problem.row_stride = layout->row_stride;
  return problem;
}

/// What is compiled into a kernel.
struct Tile {
  int64_t groups;
  int64_t slabs;
  int64_t columns;
  bool alternate;
  int64_t resident;

  [[nodiscard]] int64_t rows() const { return 64 * slabs * (alternate ? 1 : groups); }
  [[nodiscard]] int64_t stage_bytes() const { return (rows() + columns) * 128; }
  [[nodiscard]] bool lends() const { return groups == 2 && resident == 1; }
  [[nodiscard]] int64_t threads() const { return (128 * groups) + (lends() ? 128 : 32); }
  /// Of a thread that multiplies.
  [[nodiscard]] int64_t registers() const { return lends() ? 232 : 512 / divide_up(resident * threads() / 32, 4); }
  [[nodiscard]] bool is_small() const { return groups * slabs == 1; }
};

constexpr std::array<Tile, 13> all_tiles = {{{2, 2, 128, true, 1},
                                             {2, 1, 256, false, 1},
                                             {2, 1, 192, false, 1},
                                             {2, 1, 128, false, 1},
                                             {2, 1, 128, false, 2},
                                             {2, 2, 96, true, 1},
                                             {2, 1, 96, false, 2},
                                             {2, 1, 64, false, 2},
                                             {2, 2, 32, false, 2},
                                             {1, 1, 64, false, 4},
                                             {1, 1, 32, false, 4},
                                             {1, 1, 96, false, 2},
                                             {1, 1, 128, false, 2}}};
/// For sizes far above those that a small tile was chosen for.
constexpr Tile large_tile = all_tiles[3];

/// What is chosen at launch.
struct Schedule {
  int64_t blocks_each = 1;  // shared memory is sized for as many on a multiprocessor
  int64_t split = 1;
  bool pair = false;
  bool holds = false;  // gives up stages and blocks so that the weights are fetched only once
};

/// How many blocks of the depth fit in a block's shared memory.
int64_t most_stages(const Gpu& gpu, const Tile& tile, int64_t blocks_each, int64_t scratch) {
  // Each block costs 1 KiB beside what it asks for.
  const int64_t room = ((gpu.shared_bytes + 1024) / blocks_each) - 1024 - 512 - scratch;
  return std::clamp<int64_t>(room / tile.stage_bytes(), 2, 32);
}

class HopperProduct final : public ReversibleTactic {
 public:
  HopperProduct(const Site& site, Problem problem, const Tile& tile, const Schedule& schedule)
      : ReversibleTactic(text("hopper {}x{}{} blocks={}{}{}{}", tile.rows(), tile.columns,
                              tile.alternate ? " alternating" : "", schedule.blocks_each,
                              schedule.split > 1 ? text(" split={}", schedule.split) : "",
                              schedule.pair ? " paired" : "", schedule.holds ? " holding" : "")),
        session_(site.session),
        node_(site.node),
        problem_(std::move(problem)),
        tile_(tile),
        schedule_(schedule),
        adjacent_(size_of(node_.type().element) == 1 && problem_.width % 16 == 0 && tile.columns % 64 == 0 ? 16 : 8),
        function_(compile(tile)),
        large_function_(tile.is_small() ? compile(large_tile) : function_),
        packer_(session_.compiler.from_file("pack.cuh", "pack_for_hopper",
                                            text("using Type = {};", type_name(problem_.type)))) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    return {&function_, &large_function_, &packer_};
  }

  /// The last tile of the last block reads past the last column.
  [[nodiscard]] std::size_t packed_bytes() const override {
    return static_cast<std::size_t>((problem_.depth() * packed_width()) + 256) * 128;
  }

  [[nodiscard]] std::string packed_form() const override { return text("hopper {}", adjacent_); }

  void pack(Queue& queue, const void* weights, void* packed) const override {
    const auto count = static_cast<int64_t>(packed_bytes() / 16);
    const bool is_conv = node_.op == ir::Op::Conv;
    const KernelCall call{
        &packer_,
        threads_for(count),
        {Parameter::pointer(weights), Parameter::pointer(packed), count, packed_width(), problem_.width, problem_.taps,
         problem_.channels, is_conv ? problem_.taps * problem_.channels : 1, is_conv ? 1 : problem_.width, adjacent_}};
    call.run(queue);
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const int64_t height = problem_.height.evaluate(symbols);
    if (height > std::numeric_limits<int>::max() - 1024) return nullptr;
    const int64_t tiles = divide_up(height, tile_.rows()) * divide_up(problem_.width, tile_.columns);
    const int64_t multiprocessors = session_.gpu.multiprocessors;
    if (tile_.is_small() && tiles > 8 * multiprocessors && problem_.width > 64) {
      return make_launch({call(large_function_, large_tile, {}, symbols)});
    }
    Schedule schedule = schedule_;
    while (schedule.split > 1 && tiles * schedule.split > 2 * multiprocessors) schedule.split /= 2;
    return make_launch({call(function_, tile_, schedule, symbols)});
  }

 private:
  [[nodiscard]] int64_t packed_width() const { return round_up(problem_.width, 4 * adjacent_); }

  [[nodiscard]] double real(const char* name) const {
    return is_scaled_product(node_) ? node_.attributes.real(name) : 1;
  }

  [[nodiscard]] const Function& compile(const Tile& tile) const {
    const DataType type = node_.type().element;
    const auto type_of = [&](std::size_t input) { return node_.input(input) ? node_.inputs[input].element() : type; };
    const int64_t sums = tile.slabs * tile.columns / 2;
    const int64_t spare_bytes = 4 * (tile.registers() - sums - (tile.lends() ? 40 : 44));
    const int64_t steps = std::min<int64_t>(divide_up(4 * problem_.channels, problem_.block_depth()), 4);
    return session_.compiler.from_file(
        "hopper_product.cuh", "product",
        input_definition(node_) +
            text("using Type = {};\nusing BiasType = {};\nusing ResidualType = {};\nusing Sum = {};\n"
                 "constexpr int groups = {}, slabs = {}, columns = {}, resident = {}, block_depth = {}, steps = {}, "
                 "adjacent = {};\n"
                 "constexpr bool alternate = {}, has_residual = {}, early_residual = {}, ragged = {}, can_split = {}, "
                 "scaled = {}, rescales = {}, lends = {};\nINLINE float activate(float x) {{ return {}(x); }}\n{}",
                 type_name(type), type_name(type_of(2)), type_name(type_of(3)), wide_name(problem_.type), tile.groups,
                 tile.slabs, tile.columns, tile.resident, problem_.block_depth(), steps, adjacent_, tile.alternate,
                 static_cast<bool>(node_.input(3)), spare_bytes >= sums * static_cast<int64_t>(size_of(type_of(3))),
                 problem_.is_ragged(), tile.is_small(), is_scaled_product(node_), real("output_scale") != 1,
                 tile.lends(), activation_function(node_), multiply_source(problem_.type, tile.columns)));
  }

  [[nodiscard]] KernelCall call(const Function& function, const Tile& tile, const Schedule& schedule,
                                SymbolValues symbols) const {
    const int64_t height = problem_.height.evaluate(symbols);
    const int64_t pair = schedule.pair ? 2 : 1;
    const int64_t down = divide_up(height, tile.rows() * pair);
    const int64_t across = divide_up(problem_.width, tile.columns);
    const int64_t slots = session_.gpu.multiprocessors * (tile.is_small() ? 8 : schedule.blocks_each) / pair;
    const bool holds = schedule.holds && height >= problem_.width && across <= slots;
    const int64_t clusters =
        schedule.split > 1 ? down * across : std::min(down * across, slots - (holds ? slots % across : 0));

    const int64_t scratch = problem_.is_ragged() ? tile.groups * 32 * (tile.columns + 8) *
                                                       static_cast<int64_t>(size_of(node_.type().element))
                            : schedule.split > 1 ? 256 * tile.columns
                                                 : 0;
    const int64_t needed = divide_up(problem_.depth(), schedule.split) * divide_up(down * across, clusters);
    int64_t stages = std::min(most_stages(session_.gpu, tile, schedule.blocks_each, scratch), needed);
    if (holds) stages -= stages % problem_.depth();

    Geometry geometry = blocks(clusters * pair * schedule.split, static_cast<unsigned>(tile.threads()));
    geometry.cluster = static_cast<unsigned>(pair * schedule.split);
    geometry.shared_bytes = static_cast<unsigned>((stages * tile.stage_bytes()) + 512 + scratch);
    const Plane plane = problem_.plane.value_or(Plane{});
    KernelCall result{&function, geometry, {}};
    const auto add = [&](std::initializer_list<Parameter> more) {
      result.parameters.insert(result.parameters.end(), more);
    };
    add({Parameter::input(1), Parameter::input(2), Parameter::input(3), Parameter::input(4), Parameter::output()});
    add({Parameter::real(real("residual_scale")), Parameter::real(1 / real("output_scale"))});
    add({height, problem_.width, packed_width(), problem_.depth(), stages, schedule.split, pair, down, across});
    add({problem_.depth() / problem_.taps, problem_.plane ? plane.x.kernel : 0});
    add({plane.x.output.evaluate(symbols), plane.y.output.evaluate(symbols), plane.x.stride, plane.y.stride});
    add({plane.x.before.constant(), plane.y.before.constant(), plane.x.dilation, plane.y.dilation, backwards(),
         holds ? 1 : 0});
    result.maps = {problem_.plane ? image_encoder(plane, tile, symbols)
                                  : tile_encoder(0, problem_.type, {problem_.channels, height},
                                                 {problem_.row_stride.evaluate(symbols)}, tile.rows())};
    return result;
  }

  static cuuint64_t value_of(const Dim& dim, SymbolValues symbols) {
    return static_cast<cuuint64_t>(dim.evaluate(symbols));
  }

  [[nodiscard]] MapEncoder image_encoder(const Plane& plane, const Tile& tile, SymbolValues symbols) const {
    const ir::Expr x = node_.inputs[0];
    const std::array sizes = {static_cast<cuuint64_t>(problem_.channels), value_of(plane.x.input, symbols),
                              value_of(plane.y.input, symbols), value_of(x.dim(0), symbols)};
    const cuuint64_t pixel = size_of(problem_.type) * value_of(problem_.row_stride, symbols);
    const cuuint64_t line = pixel * value_of(x.dim(-2), symbols);
    const std::array strides = {pixel, line, line * sizes[2]};
    // The corners of the box in which windows start, relative to the image's.
    const auto low = [](const PlaneAxis& axis) { return static_cast<int>(-axis.before.constant()); };
    const auto high = [](const PlaneAxis& axis) {
      return static_cast<int>(axis.after.constant() - ((axis.kernel - 1) * axis.dilation));
    };
    const std::array lower = {low(plane.x), low(plane.y)};
    const std::array upper = {high(plane.x), high(plane.y)};
    const std::array<cuuint32_t, 4> steps = {1, static_cast<cuuint32_t>(plane.x.stride),
                                             static_cast<cuuint32_t>(plane.y.stride), 1};
    const auto rows = static_cast<cuuint32_t>(tile.rows());
    const auto depth = static_cast<cuuint32_t>(problem_.block_depth());
    const CUtensorMapDataType type = copied_type(problem_.type);
    return [=](CUtensorMap& map, const runtime::Arguments& arguments) {
      check(driver().cuTensorMapEncodeIm2col(&map, type, 4, arguments.inputs[0], sizes.data(), strides.data(),
                                             lower.data(), upper.data(), depth, rows, steps.data(),
                                             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            "describe an image");
    };
  }

  Session& session_;
  const ir::Node& node_;
  Problem problem_;
  Tile tile_;
  Schedule schedule_;
  int64_t adjacent_;
  const Function& function_;
  const Function& large_function_;
  const Function& packer_;
};

/// The ways worth timing to run that tile at the typical sizes.
std::vector<Schedule> schedules_for(const Problem& problem, const Tile& tile, int64_t height, const Gpu& gpu) {
  const int64_t multiprocessors = gpu.multiprocessors;
  const int64_t tiles = divide_up(height, tile.rows()) * divide_up(problem.width, tile.columns);
  const int64_t padded = round_up(problem.width, tile.columns);
  if (padded * 3 > round_up(problem.width, 32) * 4) return {};
  std::vector<Schedule> schedules;
  if (!tile.is_small()) {
    if (tiles < (tile.alternate || tile.resident > 1 ? multiprocessors : multiprocessors / 3)) return {};
    if (tile.columns <= 32 && problem.width > 32) return {};
    schedules.push_back({tile.resident});
    if (problem.depth() >= 4 && height >= 8 * tile.rows() && tile.columns >= 64)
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
  if (site.session.gpu.architecture != 90) return;
  const std::optional<Problem> problem = problem_of(site.node);
  if (!problem || !uses_tensor_cores(site.node, site.session.options.precision)) return;
  if (problem->row_stride.known_divisor() % (problem->block_depth() / 8) != 0) return;
  const int64_t height = problem->height.evaluate(site.typical);
  for (const Tile& tile : all_tiles) {
    for (const Schedule& schedule : schedules_for(*problem, tile, height, site.session.gpu)) {
      tactics.push_back(std::make_unique<HopperProduct>(site, *problem, tile, schedule));
    }
  }
}

}  // namespace propfan::cuda
