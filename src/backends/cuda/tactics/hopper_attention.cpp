// Tactics for kernels/hopper_attention.cuh.
#include <algorithm>
#include <limits>

#include "backends/cuda/tactic.h"
#include "backends/cuda/tactics/hopper.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

class HopperAttention final : public ReversibleTactic {
 public:
  HopperAttention(const Site& site, int64_t groups, int64_t step_keys, int64_t split, bool persistent)
      : ReversibleTactic(text("hopper {} queries by {} keys{}{}", 64 * groups, step_keys,
                              persistent ? " persistent" : "", split > 1 ? text(" split={}", split) : "")),
        gpu_(site.session.gpu),
        node_(site.node),
        groups_(groups),
        step_keys_(step_keys),
        split_(split),
        persistent_(persistent),
        value_depth_(node_.inputs[2].dim(3).constant()),
        function_(site.session.compiler.from_file("hopper_attention.cuh", "attention", definitions())) {}

  [[nodiscard]] std::vector<const Function*> functions() const override { return {&function_}; }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const Shape q = evaluate(node_.inputs[0].shape(), symbols);
    const Shape k = evaluate(node_.inputs[1].shape(), symbols);
    if (k[1] == 0 || std::max(q[0] * q[1] * q[2], k[1]) > std::numeric_limits<int>::max() / 16) return nullptr;
    const int64_t count = q[0] * q[2] * divide_up(q[1], 64 * groups_);
    const int64_t steps = divide_up(k[1], step_keys_);
    const int64_t split = count > 4L * gpu_.multiprocessors ? 1 : std::min(split_, steps);

    const int64_t stage_bytes = stage_size();
    const int64_t query_bytes = query_size();
    const int64_t room = ((gpu_.shared_bytes + 1024) / resident()) - 1024 - barrier_bytes - query_bytes;
    const int64_t stages = std::clamp<int64_t>(std::min(room / stage_bytes, divide_up(steps, split) + 1), 2, 8);
    const int64_t state_bytes = split > 1 ? ((value_depth_ / 8) + 1) * 128 * groups_ * 16 : 0;
    const int64_t barrier_offset = query_bytes + std::max(stages * stage_bytes, state_bytes);

    KernelCall call{&function_,
                    blocks(persistent_ ? std::min(count, resident() * gpu_.multiprocessors) : count * split,
                           static_cast<unsigned>(128 * groups_)),
                    {Parameter::input(3), Parameter::output(), q[1], k[1], q[2], q[2] / k[2],
                     Parameter::real(node_.attributes.real("scale"))}};
    call.geometry.cluster = static_cast<unsigned>(split);
    call.geometry.shared_bytes = static_cast<unsigned>(barrier_offset + barrier_bytes);
    const ir::Expr mask = node_.input(3);
    for (std::size_t axis = 0; axis < 3; ++axis) {
      call.parameters.emplace_back(!mask || mask.shape()[axis] == 1 ? 0 : strides_of(mask)[axis].evaluate(symbols));
    }
    call.parameters.insert(call.parameters.end(), {stages, split, count, query_bytes, barrier_offset, backwards(),
                                                   Parameter::real(output_factor(node_))});
    for (std::size_t input = 0; input < 3; ++input) {
      const Shape shape = evaluate(node_.inputs[input].shape(), symbols);
      const Shape strides = evaluate(strides_of(node_.inputs[input]), symbols);
      if (std::ranges::min(strides) == 0) return nullptr;
      call.maps.push_back(tile_encoder(input, node_.inputs[0].element(), {shape[3], shape[1], shape[2], shape[0]},
                                       {strides[1], strides[2], strides[0]}, input == 0 ? 64 * groups_ : step_keys_));
    }
    return make_launch({std::move(call)});
  }

 private:
  static constexpr int64_t barrier_bytes = 128;

  [[nodiscard]] int64_t held_columns() const { return value_depth_ > 64 ? 128 : value_depth_; }

  [[nodiscard]] int64_t key_panels() const { return divide_up(node_.inputs[0].dim(3).constant(), 64); }
  [[nodiscard]] int64_t stage_size() const { return (key_panels() + divide_up(value_depth_, 64)) * step_keys_ * 128; }
  [[nodiscard]] int64_t query_size() const {
    return std::max(key_panels(), divide_up(value_depth_, 64)) * groups_ * 64 * 128 * (persistent_ ? 2 : 1);
  }

  /// As many blocks as the registers allow, and shared memory with enough stages.
  [[nodiscard]] int64_t resident() const {
    const int64_t registers = (step_keys_ * 3 / 4) + (held_columns() / 2) + (node_.input(3) ? 48 : 40);
    const int64_t bytes =
        query_size() + (stage_size() * (persistent_ && step_keys_ <= 64 ? 3 : 2)) + barrier_bytes + 1024;
    return std::max<int64_t>(std::min(512 / round_up(registers, 8) / groups_, (gpu_.shared_bytes + 1024) / bytes), 1);
  }

  [[nodiscard]] std::string definitions() const {
    const DataType type = node_.inputs[0].element();
    return text("{}\nconstexpr int groups = {}, step_keys = {}, resident = {};\nconstexpr bool persistent = {};\n{}{}",
                attention_definitions(node_, 4 * groups_), groups_, step_keys_, resident(), persistent_,
                multiply_source(type, step_keys_), multiply_held_source(type, std::min<int64_t>(value_depth_, 64)));
  }

  const Gpu& gpu_;
  const ir::Node& node_;
  int64_t groups_;
  int64_t step_keys_;
  int64_t split_;
  bool persistent_;
  int64_t value_depth_;
  const Function& function_;
};

}  // namespace

void offer_hopper_attention(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (site.session.gpu.architecture != 90 || !is_fused_attention(node) || !suits_tensor_cores(node)) return;
  const Shape q = evaluate(node.inputs[0].shape(), site.typical);
  const int64_t keys = node.inputs[1].dim(1).evaluate(site.typical);
  // Beside the round sizes, the step that pads the keys least.
  std::vector<int64_t> step_sizes = {64, 128};
  int64_t snug = 128;
  for (int64_t size = 112; size >= 32; size -= 16) {
    const auto cost = [&](int64_t step) { return divide_up(keys, step) * (step + 16); };
    if (cost(size) < cost(snug)) snug = size;
  }
  if (snug != 64 && snug != 128) step_sizes.push_back(snug);
  for (const int64_t step_keys : step_sizes) {
    for (const int64_t groups : {2, 1}) {
      if (groups > 1 && q[1] <= 64) continue;
      const int64_t count = q[0] * q[2] * divide_up(q[1], 64 * groups);
      if (!node.attributes.flag("causal") && count * groups > 3L * site.session.gpu.multiprocessors) {
        tactics.push_back(std::make_unique<HopperAttention>(site, groups, step_keys, 1, true));
      }
      for (const int64_t split : {1, 2, 3, 4}) {
        if (split > 1 && (split > divide_up(keys, step_keys) || count * split > 4L * site.session.gpu.multiprocessors))
          break;
        tactics.push_back(std::make_unique<HopperAttention>(site, groups, step_keys, split, false));
      }
    }
  }
}

}  // namespace propfan::cuda
