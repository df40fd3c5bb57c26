// Tactics for kernels/exact_product.cuh: MatMul and Conv with constant weights, in FP32 arithmetic.
#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"
#include "backends/cuda/tactics/product_problem.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

constexpr int64_t tile_columns = 64;
constexpr int64_t step_depth = 16;
constexpr int64_t tall_tile = 128;
constexpr int64_t most_few_rows = 16;

/// The node as a convolution.
struct Problem {
  Plane plane;
  Dim height;
  int64_t width = 0;
  int64_t channels = 0;
  Dim pixel_stride = 0;

  [[nodiscard]] int64_t depth() const { return plane.x.kernel * plane.y.kernel * channels; }
  [[nodiscard]] bool comes_in_fours() const { return channels % 4 == 0 && pixel_stride.known_divisor() % 4 == 0; }
  [[nodiscard]] int64_t steps() const { return divide_up(depth(), step_depth); }
  [[nodiscard]] int64_t tiles(int64_t tile_rows, SymbolValues symbols) const {
    return divide_up(height.evaluate(symbols), tile_rows) * divide_up(width, tile_columns);
  }
};

std::optional<Problem> as_convolution(const ir::Node& node) {
  const std::optional<ProductProblem> sizes = ProductProblem::sizes_of(node);
  if (!sizes || sizes->type != DataType::float32 || sizes->groups != 1) return std::nullopt;
  const std::optional<Plane> plane = is_conv(node) ? plane_of(node) : Plane{{}, {sizes->height, sizes->height}};
  if (!plane) return std::nullopt;
  return Problem{*plane, sizes->height, sizes->width, sizes->channels, sizes->row_stride};
}

const Function& compile(const Site& site, const Problem& problem, const char* name, int64_t rows_each,
                        int64_t block_columns = tile_columns) {
  return site.session.compiler.from_file(
      "exact_product.cuh", name,
      input_definition(site.node) +
          text("constexpr int rows_each = {}, block_columns = {}, piece = {};\nconstexpr bool ragged = {};\n"
               "INLINE float activate(float x) {{ return {}(x); }}",
               rows_each, block_columns, problem.comes_in_fours() ? 4 : 1, problem.width % 4 != 0,
               activation_function(site.node)));
}

class ExactProduct final : public Tactic {
 public:
  ExactProduct(const Site& site, Problem problem, int64_t tile_rows, int64_t slices)
      : Tactic(text("exact {}x{}{}", tile_rows, tile_columns, slices > 1 ? text(" split={}", slices) : "")),
        session_(site.session),
        node_(site.node),
        problem_(std::move(problem)),
        tile_rows_(tile_rows),
        slices_(slices),
        function_(compile(site, problem_, "product", tile_rows / 16)),
        tall_function_(compile(site, problem_, "product", tall_tile / 16)),
        joiner_(compile(site, problem_, "join_slices", tall_tile / 16)),
        packer_(session_.compiler.from_file("pack.cuh", "pack_for_exact", "")) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    return {&function_, &tall_function_, &joiner_, &packer_};
  }

  [[nodiscard]] std::size_t packed_bytes() const override {
    return static_cast<std::size_t>(problem_.steps() * step_depth * round_up(problem_.width, tile_columns)) * 4;
  }

  [[nodiscard]] std::string packed_form() const override { return text("exact {}", to_string(core_of(node_)->op)); }

  void pack(Queue& queue, const void* weights, void* packed) const override {
    const auto count = static_cast<int64_t>(packed_bytes() / 4);
    const bool by_filters = is_conv(node_);
    const KernelCall call{&packer_,
                          threads_for(count),
                          {Parameter::pointer(weights), Parameter::pointer(packed), count, problem_.width,
                           problem_.depth(), by_filters ? problem_.depth() : 1, by_filters ? 1 : problem_.width}};
    call.run(queue);
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const auto value = [&](const Dim& dim) { return dim.evaluate(symbols); };
    const auto& [y, x] = problem_.plane;
    const int64_t height = value(problem_.height);
    const auto extent = [&](const PlaneAxis& axis) { return value(axis.input + axis.before + axis.after); };
    if (std::max({height, extent(x), extent(y)}) > std::numeric_limits<int>::max() / 2) return nullptr;
    const int64_t multiprocessors = session_.gpu.multiprocessors;
    const bool is_large = problem_.tiles(tall_tile, symbols) > 12 * multiprocessors;
    const int64_t tiles = problem_.tiles(is_large ? tall_tile : tile_rows_, symbols);
    const int64_t slice_bytes = height * problem_.width * 4;
    const auto fitting = static_cast<int64_t>(session_.options.workspace_bytes / static_cast<std::size_t>(slice_bytes));
    const int64_t slices = std::max<int64_t>(std::min({slices_, 12 * multiprocessors / tiles, fitting}), 1);

    const bool joins = slices > 1;
    KernelCall product{is_large ? &tall_function_ : &function_,
                       blocks(tiles, 128),
                       {Parameter::input(0),
                        Parameter::input(1),
                        joins ? 0 : Parameter::input(ir::ProductInput::bias),
                        joins ? 0 : Parameter::input(ir::ProductInput::residual),
                        joins ? Parameter::workspace() : Parameter::output(),
                        height,
                        problem_.width,
                        problem_.steps(),
                        problem_.channels,
                        value(problem_.pixel_stride),
                        value(x.input),
                        value(y.input),
                        value(x.output),
                        value(y.output),
                        x.kernel,
                        y.kernel,
                        x.stride,
                        y.stride,
                        value(x.before),
                        value(y.before),
                        x.dilation,
                        y.dilation}};
    product.geometry.grid[1] = static_cast<unsigned>(slices);
    if (!joins) return make_launch({product});
    const KernelCall join{
        &joiner_,
        threads_for(height * divide_up(problem_.width, 4)),
        {Parameter::workspace(), Parameter::input(ir::ProductInput::bias), Parameter::input(ir::ProductInput::residual),
         Parameter::output(), height, problem_.width, slices}};
    return make_launch({product, join}, slices * slice_bytes);
  }

 private:
  Session& session_;
  const ir::Node& node_;
  Problem problem_;
  int64_t tile_rows_;
  int64_t slices_;
  const Function& function_;
  const Function& tall_function_;
  const Function& joiner_;
  const Function& packer_;
};

/// Hands more rows over to the tiles.
class FewRows final : public Tactic {
 public:
  FewRows(const Site& site, const Problem& problem, int64_t rows, int64_t columns)
      : Tactic(text("exact few {}x{}", rows, columns)),
        problem_(problem),
        rows_(rows),
        columns_(columns),
        function_(compile(site, problem, "few_rows", rows, columns)),
        tiles_(site, problem, 32, std::max<int64_t>(problem.steps() / 4, 1)) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    std::vector<const Function*> all = tiles_.functions();
    all.push_back(&function_);
    return all;
  }

  [[nodiscard]] std::size_t packed_bytes() const override { return tiles_.packed_bytes(); }
  [[nodiscard]] std::string packed_form() const override { return tiles_.packed_form(); }
  void pack(Queue& queue, const void* weights, void* packed) const override { tiles_.pack(queue, weights, packed); }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const int64_t height = problem_.height.evaluate(symbols);
    if (height > most_few_rows) return tiles_.plan(symbols);
    KernelCall call{&function_,
                    blocks(divide_up(problem_.width, columns_), 512),
                    {Parameter::input(0), Parameter::input(1), Parameter::input(ir::ProductInput::bias),
                     Parameter::input(ir::ProductInput::residual), Parameter::output(), height, problem_.width,
                     problem_.steps(), problem_.channels, problem_.pixel_stride.evaluate(symbols)}};
    call.geometry.grid[1] = static_cast<unsigned>(divide_up(height, rows_));
    return make_launch({call});
  }

 private:
  Problem problem_;
  int64_t rows_;
  int64_t columns_;
  const Function& function_;
  ExactProduct tiles_;
};

void offer_few_rows(const Site& site, const Problem& problem, Tactics& tactics) {
  constexpr int64_t least_weights = 1 << 18;
  const int64_t height = problem.height.evaluate(site.typical);
  if (!is_matmul(site.node) || height > most_few_rows || !problem.comes_in_fours()) return;
  if (problem.width * problem.depth() < least_weights) return;
  const int64_t rows = height <= 4 ? 4 : 8;
  // The widest blocks that occupy most multiprocessors, and the next wider.
  int64_t columns = tile_columns;
  while (columns > 2 * rows && 4 * problem.width < 3 * columns * site.session.gpu.multiprocessors) columns /= 2;
  for (const int64_t each : {columns, 2 * columns}) {
    if (each <= tile_columns) tactics.push_back(std::make_unique<FewRows>(site, problem, rows, each));
  }
}

}  // namespace

void offer_exact_product(const Site& site, Tactics& tactics) {
  // Below so many multiply-adds, a run takes as long as its launch whatever does it.
  constexpr double least_work = 1 << 20;
  const std::optional<Problem> problem = as_convolution(site.node);
  if (!problem || site.region != nullptr) return;
  if (site.session.gpu.has_tf32 && uses_tensor_cores(site.node, site.session.options.precision)) return;
  offer_few_rows(site, *problem, tactics);
  const auto height = static_cast<double>(problem->height.evaluate(site.typical));
  if (height * static_cast<double>(problem->width * problem->depth()) < least_work) return;
  const int64_t multiprocessors = site.session.gpu.multiprocessors;
  for (const int64_t tile_rows : {64, 128, 32}) {
    const int64_t tiles = problem->tiles(tile_rows, site.typical);
    if (tile_rows != tall_tile && problem->tiles(tall_tile, site.typical) > 12 * multiprocessors) continue;
    // As many slices as put so many blocks on every multiprocessor.
    int64_t previous = 0;
    for (const int64_t blocks_each : {4, 3, 2, 1}) {
      const int64_t slices =
          std::max<int64_t>(std::min(blocks_each * multiprocessors / tiles, problem->steps() / 4), 1);
      if (slices != std::exchange(previous, slices)) {
        tactics.push_back(std::make_unique<ExactProduct>(site, *problem, tile_rows, slices));
      }
    }
  }
}

}  // namespace propfan::cuda
