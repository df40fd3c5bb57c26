// Tactics for kernels/hopper_attention.cuh.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cuda/tactics/attention.h"
#include "backends/cuda/tactics/hopper.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

constexpr int64_t most_stages = 8;
constexpr int64_t barrier_bytes = 16 * most_stages;

/// A step's time, in that of one key.
constexpr int64_t step_cost(int64_t keys) { return keys + 16; }

/// What is compiled into a kernel, and the room that it takes.
struct Block {
  int64_t depth = 0;
  int64_t value_depth = 0;
  bool has_mask = false;
  bool skips = false;
  bool is_uneven = false;
  int64_t groups = 1;
  int64_t step_keys = 64;
  bool persistent = false;

  [[nodiscard]] int64_t key_panels() const { return divide_up(depth, 64); }
  [[nodiscard]] int64_t value_panels() const { return divide_up(value_depth, 64); }
  [[nodiscard]] int64_t row_bytes() const { return box_row_bytes(2 * std::max({depth, value_depth, int64_t{32}})); }
  [[nodiscard]] int64_t stage_bytes() const { return (key_panels() + value_panels()) * step_keys * row_bytes(); }
  [[nodiscard]] int64_t query_bytes() const {
    return std::max(key_panels(), value_panels()) * groups * 64 * row_bytes() * (persistent ? 2 : 1);
  }
  /// In which the blocks of a cluster leave their results for each other.
  [[nodiscard]] int64_t state_bytes() const { return ((value_depth / 8) + 1) * 128 * groups * 16; }
  [[nodiscard]] int64_t registers() const {
    const int64_t held_columns = value_depth > 64 ? 64 * value_panels() : value_depth;
    return round_up((step_keys * 3 / 4) + (held_columns / 2) + (has_mask ? 48 : 40), 8);
  }

  [[nodiscard]] bool fits(const Gpu& gpu, int64_t split) const {
    const int64_t ring = std::max(2 * stage_bytes(), split > 1 ? state_bytes() : 0);
    return registers() <= (groups > 2 ? 176 : 256) && query_bytes() + ring + barrier_bytes <= gpu.shared_bytes;
  }

  /// As many blocks as the registers allow, and shared memory with enough stages.
  [[nodiscard]] int64_t resident(const Gpu& gpu) const {
    const int64_t bytes =
        query_bytes() + (stage_bytes() * (persistent && step_keys <= 64 ? 3 : 2)) + barrier_bytes + 1024;
    return std::max<int64_t>(std::min(512 / registers() / groups, (gpu.shared_bytes + 1024) / bytes), 1);
  }

  /// Blocks that share a multiprocessor overlap by themselves.
  [[nodiscard]] bool plays_ping_pong(const Gpu& gpu) const { return groups > 1 && resident(gpu) == 1; }

  [[nodiscard]] std::string definitions(const Gpu& gpu, DataType type) const {
    return text(
        "constexpr int groups = {}, step_keys = {}, row_bytes = {}, resident = {}, most_stages = {};\n"
        "constexpr bool persistent = {}, skips = {}, is_uneven = {}, ping_pong = {};\n{}{}",
        groups, step_keys, row_bytes(), resident(gpu), most_stages, persistent, skips, is_uneven, plays_ping_pong(gpu),
        multiply_source(type, step_keys), multiply_held_source(type, std::min<int64_t>(value_depth, 64)));
  }
};

class HopperAttention final : public ReversibleTactic {
 public:
  HopperAttention(const Site& site, std::shared_ptr<const InlineFunction> mask, const Block& block, int64_t split)
      : ReversibleTactic(text("hopper {} queries by {} keys{}{}", 64 * block.groups, block.step_keys,
                              block.persistent ? " persistent" : "", split > 1 ? text(" split={}", split) : "")),
        gpu_(site.session.gpu),
        node_(site.node),
        block_(block),
        split_(split),
        function_(site, std::move(mask), "hopper_attention.cuh", 4 * block.groups,
                  block.definitions(gpu_, node_.inputs[0].element())) {}

  [[nodiscard]] std::vector<const Function*> functions() const override { return {&function_.typical()}; }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const Shape q = evaluate(node_.inputs[0].shape(), symbols);
    const Shape k = evaluate(node_.inputs[1].shape(), symbols);
    if (k[1] == 0 || std::max(q[0] * q[1] * q[2], k[1]) > std::numeric_limits<int>::max() / 16) return nullptr;
    const int64_t rows = 64 * block_.groups;
    const int64_t count = count_tiles(q);
    // So many tiles follow one another with the same queries if they are uneven, and else with the same head.
    const int64_t line = block_.is_uneven ? q[0] * q[2] : divide_up(q[1], rows);
    const int64_t steps = divide_up(k[1], block_.step_keys);
    const int64_t split = split_for(count, steps);

    const int64_t resident = block_.resident(gpu_);
    const int64_t query_bytes = block_.query_bytes();
    const int64_t room = gpu_.shared_bytes_each(resident) - barrier_bytes - query_bytes;
    // A persistent block's shortest tile takes as many steps as fill the ring.
    const bool has_short_tiles = block_.persistent && (block_.skips || node_.attributes.flag("causal"));
    const int64_t stages = std::clamp<int64_t>(std::min(room / block_.stage_bytes(), divide_up(steps, split) + 1), 2,
                                               has_short_tiles ? 3 : most_stages);
    const int64_t barrier_offset =
        query_bytes + std::max(stages * block_.stage_bytes(), split > 1 ? block_.state_bytes() : 0);

    KernelCall call{nullptr,
                    blocks(block_.persistent ? std::min(count, resident * gpu_.multiprocessors) : count * split,
                           static_cast<unsigned>(128 * block_.groups)),
                    {Parameter::input(4), Parameter::output(), q[1], k[1], q[2], line,
                     Parameter::real(last_scale(node_)), spans_stride(node_, symbols), stages, split, count,
                     query_bytes, barrier_offset, backwards(), Parameter::divisor(split), Parameter::divisor(line),
                     Parameter::divisor(q[2]), Parameter::divisor(q[2] / k[2]), Parameter::real(output_factor(node_))}};
    function_.complete(call, symbols);
    call.geometry.cluster = static_cast<unsigned>(split);
    call.geometry.shared_bytes = static_cast<unsigned>(barrier_offset + barrier_bytes);
    for (std::size_t input = 0; input < 3; ++input) {
      const Shape shape = evaluate(node_.inputs[input].shape(), symbols);
      const Shape strides = evaluate(strides_of(node_.inputs[input]), symbols);
      if (std::ranges::min(strides) == 0) return nullptr;
      call.maps.push_back(tile_encoder(input, node_.inputs[0].element(), {shape[3], shape[1], shape[2], shape[0]},
                                       {strides[1], strides[2], strides[0]}, input == 0 ? rows : block_.step_keys,
                                       block_.row_bytes()));
    }
    return make_launch({std::move(call)});
  }

  [[nodiscard]] double effort(SymbolValues symbols) const override {
    const Shape q = evaluate(node_.inputs[0].shape(), symbols);
    const int64_t count = count_tiles(q);
    const int64_t steps = std::max<int64_t>(divide_up(node_.inputs[1].dim(1).evaluate(symbols), block_.step_keys), 1);
    const int64_t split = split_for(count, steps);
    // Blocks wait more than they compute, so those that fit on a multiprocessor together take little longer than one.
    const double each = gpu_.waves(count * split, 0, split);
    const double rounds = std::ceil(each / static_cast<double>(block_.resident(gpu_)));
    // In keys. A tile's start and end take about as long as 128.
    return ((1.5 * rounds) + each + 0.25) *
           static_cast<double>((divide_up(steps, split) * step_cost(block_.step_keys)) + 128);
  }

 private:
  [[nodiscard]] int64_t count_tiles(const Shape& q) const { return q[0] * q[2] * divide_up(q[1], 64 * block_.groups); }

  [[nodiscard]] int64_t split_for(int64_t tiles, int64_t steps) const {
    return tiles > 4L * gpu_.multiprocessors ? 1 : std::min(split_, steps);
  }

  const Gpu& gpu_;
  const ir::Node& node_;
  Block block_;
  int64_t split_;
  AttentionFunction function_;
};

std::vector<int64_t> step_sizes(int64_t keys, int64_t depth) {
  if (depth > 256) return {48, 32};
  if (depth > 128) return {64, 80, 48};
  // Beside the round sizes, the step that pads the keys least.
  int64_t snug = 128;
  for (int64_t size = 112; size >= 32; size -= 16) {
    const auto cost = [&](int64_t step) { return divide_up(keys, step) * step_cost(step); };
    if (cost(size) < cost(snug)) snug = size;
  }
  if (snug == 64 || snug == 128) return {64, 128};
  return {64, 128, snug};
}

}  // namespace

void offer_hopper_attention(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  const Gpu& gpu = site.session.gpu;
  if (!gpu.has_wgmma || !is_fused_attention(node, gpu) || !suits_tensor_cores(node, gpu)) return;
  const Shape q = evaluate(node.inputs[0].shape(), site.typical);
  const int64_t keys = node.inputs[1].dim(1).evaluate(site.typical);
  const auto mask = std::make_shared<const InlineFunction>(InlineFunction::mask(site));
  // To skip keys, a block must read its spans before it fetches any.
  Block block{.depth = q[3],
              .value_depth = node.inputs[2].dim(3).constant(),
              .has_mask = static_cast<bool>(node.input(3)),
              .skips = node.input(4) && keys > 256};
  block.is_uneven = node.attributes.flag("causal") || (block.skips && node.input(3).dim(2) != 1);
  for (const int64_t step_keys : step_sizes(keys, std::max(block.depth, block.value_depth))) {
    for (const int64_t groups : {2, 1, 3}) {
      block.step_keys = step_keys;
      block.groups = groups;
      const int64_t count = q[0] * q[2] * divide_up(q[1], 64 * groups);
      if ((groups > 1 && q[1] <= 64) || (groups > 2 && (keys < 512 || count < gpu.multiprocessors))) continue;
      block.persistent = true;
      if (count * groups > 3L * gpu.multiprocessors && block.fits(gpu, 1)) {
        tactics.push_back(std::make_unique<HopperAttention>(site, mask, block, 1));
      }
      block.persistent = false;
      for (int64_t split = 1; split <= 4 && block.fits(gpu, split); ++split) {
        if (split > 1 && (split > divide_up(keys, step_keys) || count * split > 4L * gpu.multiprocessors)) break;
        tactics.push_back(std::make_unique<HopperAttention>(site, mask, block, split));
      }
    }
  }
}

}  // namespace propfan::cuda
