// How kernels/streaming_product.cuh shares out its tiles and its shared memory.
#include "backends/cuda/tactics/streaming_product.h"

#include "backends/cuda/codegen/inline_function.h"
#include "backends/cuda/tactics/product.h"
#include "core/types.h"
#include "passes/fuse/absorb_regions.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// The kernel's constants of the same names.
struct Config {
  explicit Config(const Site& site)
      : type(site.node.inputs[0].element()), slot_bytes(site.session.gpu.shared_bytes * 44 / 100) {
    const ir::Node& node = site.node;
    const Gpu& gpu = site.session.gpu;
    depth = node.inputs[0].dim(-1).constant();
    width = node.type().shape.back().constant();
    height = product(std::span(node.type().shape).first(node.type().shape.size() - 1));
    rows = ir::has_quantised_rows(node.attributes) ? ir::QuantisedRows::read(node.attributes)
                                                   : ir::QuantisedRows{.columns = depth, .bits = 16, .block = depth};
    gated = site.region != nullptr && passes::is_gate(*site.region);
    // bfloat16 has no room for a byte in its mantissa.
    const bool fits_bfloat = type == DataType::bfloat16 && rows.bits != 8 && gpu.has_bf16;
    on_tensor_cores = rows.bits >= 4 && (type == DataType::float16 || fits_bfloat);
    if (height.evaluate(site.typical) > 1) most_rows = on_tensor_cores ? 8 : 4;
    share_tiles(gpu.multiprocessors);
    const int64_t room = slot_bytes - shared_bytes(std::min(height.evaluate(site.typical), most_rows), 0);
    stages = std::min(std::clamp<int64_t>(room / (warps * stage_bytes()), 3, 16), items());
    if (rows_in_pass(1, gpu) == 0) stages = std::min<int64_t>(stages, 2);
  }

  /// Takes the number of warps on a tile that leaves the busiest multiprocessor the least to do.
  void share_tiles(int64_t multiprocessors) {
    int64_t best_ways = 1;
    double least = HUGE_VAL;
    for (ways = 1; ways <= warps / (gated ? 2 : 1); ways *= 2) {
      // A round's end costs about a third of a step.
      const double cost =
          static_cast<double>(divide_up(rounds(), multiprocessors)) * (static_cast<double>(turns()) + 0.3);
      if (cost < least) best_ways = ways;
      least = std::min(least, cost);
    }
    ways = best_ways;
    blocks = divide_up(rounds(), divide_up(rounds(), multiprocessors));
  }

  [[nodiscard]] int64_t step_depth() const { return 1024 / rows.bits; }
  [[nodiscard]] int64_t turns() const { return divide_up(divide_up(depth, step_depth()), ways); }
  [[nodiscard]] int64_t rounds() const { return divide_up(width, 16 * warps / ways); }
  /// Steps of the busiest warp.
  [[nodiscard]] int64_t items() const { return divide_up(rounds(), blocks) * turns(); }

  [[nodiscard]] int64_t stage_bytes() const {
    const int64_t scales = rows.blocks() == 1 ? 1 : divide_up(step_depth(), rows.block);
    const int64_t scale_bytes = round_up(scales * static_cast<int64_t>(size_of(rows.scale_type)), 16);
    return 16 * (128 + (rows.bits == 16 ? 0 : scale_bytes * (rows.has_zero_points ? 2 : 1)));
  }

  [[nodiscard]] int64_t shared_bytes(int64_t rows_in_pass, int64_t ring) const {
    const int64_t row_bytes = (round_up(depth, step_depth()) * static_cast<int64_t>(size_of(type))) + 64;
    return (warps * ((ring * stage_bytes()) + (2 * most_rows * 64))) + (rows_in_pass * row_bytes);
  }

  /// As many as fit; 0 if none does.
  [[nodiscard]] int64_t rows_in_pass(int64_t wanted, const Gpu& gpu) const {
    int64_t count = std::min(wanted, most_rows);
    while (count > 0 && shared_bytes(count, stages) > gpu.shared_bytes - 128) --count;
    return count == 0 ? 0 : divide_up(wanted, divide_up(wanted, count));
  }

  /// Each pass reads the weights again, so beyond a few of them a tiled product is faster.
  [[nodiscard]] int64_t most_height() const { return most_rows * (rows.bits == 16 ? 2 : 8); }

  DataType type;
  /// Two kernels share a multiprocessor, so that one fetches while the other runs, and leave room for the small ones
  /// between them.
  int64_t slot_bytes;
  Dim height;
  int64_t depth = 0;
  int64_t width = 0;
  ir::QuantisedRows rows;
  bool gated = false;
  bool on_tensor_cores = false;
  int64_t most_rows = 1;
  int64_t warps = 8;
  int64_t ways = 1;
  int64_t blocks = 1;
  int64_t stages = 2;
};

class StreamingProduct final : public Tactic {
 public:
  /// `tiles` packs the weights and takes over for more rows. It is null for quantised weights, which are not packed.
  StreamingProduct(const Site& site, const NormPrologue* prologue, const Config& config, std::unique_ptr<Tactic> tiles)
      : Tactic(text("streaming {} by {} columns", config.most_rows, 16 * config.warps / config.ways)),
        gpu_(site.session.gpu),
        config_(config),
        tiles_(std::move(tiles)),
        epilogue_(InlineFunction::epilogue(site)),
        row_stride_(matrix_layout(site.node, 0, strides_of(site.node.inputs[0])).value_or(MatrixLayout{}).row_stride),
        gain_(prologue != nullptr ? prologue->gain() : 0),
        shift_(prologue != nullptr ? prologue->shift() : 0),
        guard_(site.session.register_guard(site.whole().node)),
        function_(site.session.compiler.from_file("streaming_product.cuh", "streaming", definitions(site, prologue))) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    std::vector<const Function*> all = tiles_ ? tiles_->functions() : std::vector<const Function*>{};
    all.push_back(&function_);
    return all;
  }

  [[nodiscard]] std::size_t packed_bytes() const override { return tiles_ ? tiles_->packed_bytes() : 0; }
  [[nodiscard]] std::string packed_form() const override { return tiles_ ? tiles_->packed_form() : ""; }
  void pack(Queue& queue, const void* weights, void* packed) const override { tiles_->pack(queue, weights, packed); }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const int64_t height = config_.height.evaluate(symbols);
    if (height > config_.most_height() || !epilogue_.fits_32_bits(symbols))
      return tiles_ ? tiles_->plan(symbols) : nullptr;
    const int64_t rows = config_.rows_in_pass(height, gpu_);
    KernelCall call{&function_,
                    blocks(config_.blocks, static_cast<unsigned>(32 * config_.warps)),
                    {Parameter::input(0), Parameter::input(1), Parameter::input(ir::ProductInput::bias),
                     Parameter::input(ir::ProductInput::residual), gain_, shift_, Parameter::output(),
                     Parameter::reports(), guard_, height, rows, row_stride_.evaluate(symbols)}};
    call.geometry.grid[1] = static_cast<unsigned>(divide_up(height, rows));
    call.geometry.shared_bytes = static_cast<unsigned>(config_.shared_bytes(rows, config_.stages));
    if (gpu_.has_early_launch && rows == height) {
      // Each block then takes the place of one of the last kernel but one. Otherwise some multiprocessors get two, and
      // as one can fetch only about 44 GB/s, they finish long after the rest.
      call.geometry.grid[0] = static_cast<unsigned>(gpu_.multiprocessors);
      call.geometry.shared_bytes = std::max(call.geometry.shared_bytes, static_cast<unsigned>(config_.slot_bytes));
    }
    call.streamed_bytes = tiles_ ? packed_bytes() : static_cast<std::size_t>(config_.width * config_.rows.row_bytes());
    epilogue_.add_parameters(call, symbols);
    return make_launch({call});
  }

 private:
  [[nodiscard]] std::string definitions(const Site& site, const NormPrologue* prologue) const {
    const ir::Node& node = site.node;
    Definitions all(input_definition(node) + epilogue_.definitions(site.typical));
    all.type("Type", config_.type).type("Result", site.whole().node.type().element);
    all.number("depth", config_.depth).number("width", config_.width).number("most_rows", config_.most_rows);
    all.number("warps", config_.warps).number("ways", config_.ways).number("stages", config_.stages);
    all.flag("on_tensor_cores", config_.on_tensor_cores).flag("is_bfloat", config_.type == DataType::bfloat16);
    all.flag("has_bias", static_cast<bool>(terms_of(node).bias))
        .flag("has_residual", static_cast<bool>(terms_of(node).residual));
    all.flag("has_epilogue", site.region != nullptr)
        .flag("gated", config_.gated)
        .flag("normalises", prologue != nullptr);
    define_norm(all, prologue, config_.type);
    define_rows(all, config_.rows);
    return all.line(text("INLINE float activate(float x) {{ return {}(x); }}", activation_function(node))).source();
  }

  const Gpu& gpu_;
  Config config_;
  std::unique_ptr<Tactic> tiles_;
  InlineFunction epilogue_;
  Dim row_stride_;
  Parameter gain_;
  Parameter shift_;
  int guard_;
  const Function& function_;
};

/// Whether each word of codes has one scale, and a step of the kernel has whole blocks or lies within one.
bool has_regular_blocks(const ir::QuantisedRows& rows) {
  return rows.blocks() == 1 || (rows.block >= 16 && std::has_single_bit(static_cast<std::uint64_t>(rows.block)));
}

}  // namespace

bool suits_streaming(const ir::Node& node) {
  // With fewer weights a launch takes as long whatever it does.
  constexpr int64_t least_weights = 1 << 16;
  if (!is_matmul(node) || !node.inputs[1].is(ir::Op::Constant) || node.inputs[1].rank() != 2) return false;
  const std::optional<MatrixLayout> layout = matrix_layout(node, 0, strides_of(node.inputs[0]));
  if (!layout || layout->column_stride != 1 || layout->row_stride.known_divisor() % 8 != 0) return false;
  if (ir::has_quantised_rows(node.attributes)) return has_regular_blocks(ir::QuantisedRows::read(node.attributes));
  return is_half(node.inputs[0].element()) && node.inputs[1].dim(0).constant() % 8 == 0 &&
         product(node.inputs[1].shape()).constant() >= least_weights;
}

void offer_streaming(const Site& site, const NormPrologue* prologue, Tactics& tactics) {
  if (!suits_streaming(site.node)) return;
  const Config config(site);
  if (config.height.evaluate(site.typical) > config.most_height() || config.rows_in_pass(1, site.session.gpu) == 0)
    return;
  std::unique_ptr<Tactic> tiles;
  if (config.rows.bits == 16) {
    Tactics all;
    offer_tiled_products(site, all);
    if (all.empty() || !config.on_tensor_cores) return;
    tiles = prologue != nullptr ? after_norm(site, *prologue, std::move(all[0])) : std::move(all[0]);
  }
  tactics.push_back(std::make_unique<StreamingProduct>(site, prologue, config, std::move(tiles)));
}

}  // namespace propfan::cuda
