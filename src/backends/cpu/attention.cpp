// Attention, a few queries at a time, so that their scores never leave the cache. All inputs may be Views.
#include <cmath>

#include "backends/cpu/few_queries.h"
#include "backends/cpu/strided.h"

namespace propfan::cpu {
namespace {

constexpr Index block_queries = 6 * tile_rows;

class AttentionLaunch final : public runtime::Launch {
 public:
  AttentionLaunch(const Resources& resources, const ir::Node& node, SymbolValues symbols)
      : simd_(resources.simd),
        scale_(static_cast<float>(node.attributes.real("scale"))),
        causal_(node.attributes.flag("causal")),
        zero_nan_rows_(node.attributes.has("zero_nan_rows")),
        q_strides_(strides_of(node.input(0), symbols)),
        k_strides_(strides_of(node.input(1), symbols)),
        v_strides_(strides_of(node.input(2), symbols)) {
    const Shape q = shape_of(node.input(0), symbols);
    const Shape v = shape_of(node.input(2), symbols);
    batch_ = q[0];
    queries_ = q[1];
    heads_ = q[2];
    key_size_ = q[3];
    keys_ = v[1];
    groups_ = v[2];
    value_size_ = v[3];
    zero_empty_rows_ = node.attributes.flag("zero_empty_rows") || keys_ == 0;
    if (const ir::Expr mask = node.input(3)) {
      if (node.attributes.has("replacing")) replacing_ = static_cast<float>(node.attributes.real("replacing"));
      mask_strides_ = strides_of(mask, symbols);
      for (int axis = 0; axis < 4; ++axis) mask_strides_[axis] *= mask.dim(axis).evaluate(symbols) == 1 ? 0 : 1;
    }

    const double scores = static_cast<double>(batch_ * heads_ * (queries_ + 8)) * static_cast<double>(keys_);
    threads_ = resources.threads_for(scores * static_cast<double>(key_size_ + value_size_ + 32) / 100);
    blocks_ = divide_up(queries_, block_queries);
    // Each part of a group's work packs its keys and values again, which costs about half a block.
    const Index items = heads_ / groups_ * blocks_;
    const auto cost = [&](Index parts) {
      return divide_up(batch_ * groups_ * parts, threads_) * (2 * divide_up(items, parts) + 1);
    };
    for (Index parts = 2; parts <= std::min<Index>(items, threads_); ++parts) {
      if (cost(parts) < cost(parts_)) parts_ = parts;
    }
    score_stride_ = round_up(keys_, line_floats) | line_floats;  // an odd number of lines spreads rows over cache sets
    key_floats_ = round_up(keys_, line_floats) * key_size_;
    value_floats_ = keys_ * round_up(value_size_, line_floats);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return std::min<Index>(threads_, tasks()) * scratch_floats() * float_bytes;
  }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    parallel_for(threads_, tasks(), [&](Index task, int slot) {
      const Index batch = task / parts_ / groups_;
      const Index group = task / parts_ % groups_;
      float* scratch = workspace_floats(arguments) + slot * scratch_floats();
      pack(floats(arguments, 1) + batch * k_strides_[0] + group * k_strides_[2], {key_size_, k_strides_[3]},
           {keys_, k_strides_[1]}, scratch);
      pack(floats(arguments, 2) + batch * v_strides_[0] + group * v_strides_[2], {keys_, v_strides_[1]},
           {value_size_, v_strides_[3]}, scratch + key_floats_);
      // Parts take turns, since under a causal mask later queries cost more.
      const Index group_heads = heads_ / groups_;
      for (Index item = task % parts_; item < group_heads * blocks_; item += parts_) {
        attend(arguments, batch, group * group_heads + item / blocks_, item % blocks_, scratch);
      }
    });
  }

 private:
  [[nodiscard]] Index tasks() const { return batch_ * groups_ * parts_; }
  /// Packed keys, packed values, a block of scores, and a row of the mask.
  [[nodiscard]] Index scratch_floats() const {
    return key_floats_ + value_floats_ + (block_queries + 1) * score_stride_;
  }

  [[nodiscard]] Index visible_keys(Index query) const {
    return causal_ ? std::max<Index>(query + 1 + keys_ - queries_, 0) : keys_;
  }

  void pack(const float* from, const Axis& depth, const Axis& columns, float* to) const {
    for (Index column = 0; column < columns.size; column += simd_.panel_width) {
      simd_.pack_panel(from + column * columns.stride, depth.stride, columns.stride, depth.size,
                       std::min(simd_.panel_width, columns.size - column), to + column * depth.size);
    }
  }

  /// Uses the first `used_depth` of the packed rows, and at least the first `used_columns` of the columns.
  void multiply(std::span<const float* const> rows, const float* packed, Index depth, Index used_depth, Index columns,
                Index used_columns, float* to, Index stride) const {
    const Run run{0, used_depth};
    for (Index column = 0; column < used_columns; column += simd_.panel_width) {
      simd_.multiply({.rows = rows,
                      .runs = std::span(&run, used_depth > 0 ? 1 : 0),
                      .panel = packed + column * depth,
                      .columns = std::min(simd_.panel_width, columns - column),
                      .to = {to + column},
                      .stride = stride});
    }
  }

  const float* mask_row(const float* mask, Index batch, Index head, Index query, float* buffer) const {
    if (mask_strides_.empty()) return nullptr;
    const float* row = mask + batch * mask_strides_[0] + head * mask_strides_[1] + query * mask_strides_[2];
    if (mask_strides_[3] == 1) return row;
    for (Index key = 0; key < keys_; ++key) buffer[key] = row[key * mask_strides_[3]];
    return buffer;
  }

  void attend(const Arguments& arguments, Index batch, Index head, Index block, float* scratch) const {
    const Index first = block * block_queries;
    const Index count = std::min(block_queries, queries_ - first);
    const Index keys = visible_keys(first + count - 1);
    float* scores = scratch + key_floats_ + value_floats_;
    std::array<const float*, block_queries> pointers;
    const std::span rows = std::span(pointers).first(count);

    const float* q = floats(arguments, 0) + batch * q_strides_[0] + head * q_strides_[2];
    for (Index row = 0; row < count; ++row) rows[row] = q + (first + row) * q_strides_[1];
    multiply(rows, scratch, key_size_, key_size_, round_up(keys_, simd_.lanes), keys, scores, score_stride_);

    std::array<float, block_queries> sums;
    for (Index row = 0; row < count; ++row) {
      float* weights = scores + row * score_stride_;
      const Index visible = visible_keys(first + row);
      const float* mask =
          mask_row(floats(arguments, 3), batch, head, first + row, scores + block_queries * score_stride_);
      sums[row] = simd_.weigh_scores(weights, mask, visible, scale_, replacing_);
      const bool is_cleared = zero_nan_rows_ && std::isnan(sums[row]);
      if (is_cleared) sums[row] = 0;
      std::fill(weights + (is_cleared ? 0 : visible), weights + keys, 0.0F);
      rows[row] = weights;
    }

    const Index stride = heads_ * value_size_;
    float* result = result_floats(arguments) + (batch * queries_ + first) * stride + head * value_size_;
    multiply(rows, scratch + key_floats_, keys_, keys, value_size_, value_size_, result, stride);
    for (Index row = 0; row < count; ++row) {
      simd_.scale(result + row * stride, value_size_, sums[row] == 0 && zero_empty_rows_ ? 0 : 1 / sums[row]);
    }
  }

  const Routines& simd_;
  float scale_;
  bool causal_;
  bool zero_nan_rows_;
  bool zero_empty_rows_;
  std::optional<float> replacing_;
  Shape q_strides_;
  Shape k_strides_;
  Shape v_strides_;
  Shape mask_strides_;  // empty with no mask
  Index batch_;
  Index queries_;
  Index keys_;
  Index heads_;
  Index groups_;
  Index key_size_;
  Index value_size_;
  int threads_;
  Index blocks_;
  Index parts_ = 1;  // the tasks for one group of one batch item
  Index score_stride_;
  Index key_floats_;
  Index value_floats_;
};

}  // namespace

KernelPtr make_attention(const Resources& resources, const ir::Node& node) {
  return make_kernel("blocked", [&](SymbolValues symbols) -> LaunchPtr {
    if (has_few_queries(node, symbols)) return plan_few_queries(resources, node, symbols);
    return std::make_unique<AttentionLaunch>(resources, node, symbols);
  });
}

}  // namespace propfan::cpu
