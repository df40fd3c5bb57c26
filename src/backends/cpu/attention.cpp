// Attention, a few queries at a time, so that their scores never leave the cache. All inputs may be Views.
#include <cmath>

#include "backends/cpu/attention_masks.h"
#include "backends/cpu/few_queries.h"

namespace propfan::cpu {
namespace {

constexpr Index block_queries = 6 * tile_rows;
/// Of a computed mask that all heads share. Keys and values are packed again for each such stage.
constexpr Index stage_floats = Index{1} << 20;
constexpr Index least_stage_blocks = 8;
/// No score makes up for a mask this low, as one of 1e9 would for the usual -1e9.
constexpr float hiding = -1e30F;

struct Span {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - begin; }
};

/// The work of one parallel loop.
struct Stage {
  Span batches;
  Span blocks;
  const float* mask;  // from the first query of the first batch item on
};

class AttentionLaunch final : public runtime::Launch {
 public:
  /// Without a `mask` to compute, it reads the node's.
  AttentionLaunch(const Resources& resources, const ir::Node& node, const ir::Graph* mask, SymbolValues symbols)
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
    if (const ir::Expr added = mask != nullptr ? mask->outputs()[0].value : node.input(3)) {
      if (node.attributes.has("replacing")) replacing_ = static_cast<float>(node.attributes.real("replacing"));
      mask_strides_ = strides_of(added, symbols);
      for (int axis = 0; axis < 4; ++axis) mask_strides_[axis] *= added.dim(axis).evaluate(symbols) == 1 ? 0 : 1;
    }
    if (mask != nullptr) mask_rows_.emplace(resources, node, *mask, symbols);

    const double scores = static_cast<double>(batch_ * heads_ * (queries_ + 8)) * static_cast<double>(keys_);
    threads_ = resources.threads_for(scores * static_cast<double>(key_size_ + value_size_ + 32) / 100);
    score_stride_ = round_up(keys_, line_floats) | line_floats;  // an odd number of lines spreads rows over cache sets
    key_floats_ = round_up(keys_, line_floats) * key_size_;
    value_floats_ = keys_ * round_up(value_size_, line_floats);
    plan_stages();
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return ((slots() * scratch_floats()) + (shares_mask() ? shared_rows() * keys_ : 0)) * float_bytes;
  }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    const Index blocks = divide_up(queries_, block_queries);
    for (Index batch = 0; batch < batch_; batch += stage_batches_) {
      for (Index block = 0; block < blocks; block += stage_blocks_) {
        Stage stage{.batches = {.begin = batch, .end = std::min(batch + stage_batches_, batch_)},
                    .blocks = {.begin = block, .end = std::min(block + stage_blocks_, blocks)},
                    .mask = floats(arguments, 3)};
        if (shares_mask()) stage.mask = compute_shared_mask(arguments, stage);
        run_stage(arguments, stage);
      }
    }
  }

 private:
  /// Whether a computed mask is the same for all heads. If not, each block computes its own rows.
  [[nodiscard]] bool shares_mask() const { return mask_rows_ && mask_strides_[1] == 0; }
  [[nodiscard]] Index shared_rows() const {
    return (mask_strides_[0] == 0 ? 1 : stage_batches_) * std::min(stage_blocks_ * block_queries, queries_);
  }
  [[nodiscard]] Index slots() const { return std::min<Index>(threads_, stage_batches_ * groups_ * parts_); }
  [[nodiscard]] Index own_mask_floats() const {
    return (mask_rows_ && !shares_mask() ? block_queries : 1) * score_stride_;
  }
  /// Packed keys, packed values, a block of scores, rows of the mask, and what computing those takes.
  [[nodiscard]] Index scratch_floats() const {
    return key_floats_ + value_floats_ + (block_queries * score_stride_) + own_mask_floats() +
           (mask_rows_ ? mask_rows_->scratch_floats() : 0);
  }

  void plan_stages() {
    stage_batches_ = batch_;
    stage_blocks_ = divide_up(queries_, block_queries);
    if (shares_mask()) {
      const Index most_blocks = std::max(stage_floats / keys_ / block_queries, least_stage_blocks);
      if (mask_strides_[0] != 0) stage_batches_ = std::clamp<Index>(most_blocks / stage_blocks_, 1, batch_);
      stage_blocks_ = divide_up(stage_blocks_, divide_up(stage_blocks_, most_blocks));
    }
    // Each part of a group's work packs its keys and values again, which costs about half a block.
    const Index items = heads_ / groups_ * stage_blocks_;
    const auto cost = [&](Index parts) {
      return divide_up(stage_batches_ * groups_ * parts, threads_) * ((2 * divide_up(items, parts)) + 1);
    };
    for (Index parts = 2; parts <= std::min<Index>(items, threads_); ++parts) {
      if (cost(parts) < cost(parts_)) parts_ = parts;
    }
  }

  [[nodiscard]] const float* compute_shared_mask(const Arguments& arguments, const Stage& stage) const {
    const Span batches = mask_strides_[0] == 0 ? Span{.begin = 0, .end = 1} : stage.batches;
    const Index first = (batches.begin * queries_) + (stage.blocks.begin * block_queries);
    const Index rows = ((batches.end - 1) * queries_) + std::min(stage.blocks.end * block_queries, queries_) - first;
    float* mask = workspace_floats(arguments) + (slots() * scratch_floats());
    parallel_for(static_cast<int>(slots()), divide_up(rows, block_queries), [&](Index task, int slot) {
      const Index row = task * block_queries;
      mask_rows_->compute(arguments, first + row, std::min(block_queries, rows - row), mask + (row * keys_),
                          workspace_floats(arguments) + (slot * scratch_floats()));
    });
    return mask;
  }

  void run_stage(const Arguments& arguments, const Stage& stage) const {
    parallel_for(threads_, stage.batches.size() * groups_ * parts_, [&](Index task, int slot) {
      const Index batch = stage.batches.begin + (task / parts_ / groups_);
      const Index group = task / parts_ % groups_;
      float* scratch = workspace_floats(arguments) + (slot * scratch_floats());
      pack(floats(arguments, 1) + (batch * k_strides_[0]) + (group * k_strides_[2]), {key_size_, k_strides_[3]},
           {keys_, k_strides_[1]}, scratch);
      pack(floats(arguments, 2) + (batch * v_strides_[0]) + (group * v_strides_[2]), {keys_, v_strides_[1]},
           {value_size_, v_strides_[3]}, scratch + key_floats_);
      // Parts take turns, since under a causal mask later queries cost more.
      const Index group_heads = heads_ / groups_;
      const Index blocks = stage.blocks.size();
      for (Index item = task % parts_; item < group_heads * blocks; item += parts_) {
        const Index first = (stage.blocks.begin + (item % blocks)) * block_queries;
        attend(arguments, stage, batch, (group * group_heads) + (item / blocks), first, scratch);
      }
    });
  }

  void pack(const float* from, const Axis& depth, const Axis& columns, float* to) const {
    for (Index column = 0; column < columns.size; column += simd_.panel_width) {
      simd_.pack_panel(from + (column * columns.stride), depth.stride, columns.stride, depth.size,
                       std::min(simd_.panel_width, columns.size - column), to + (column * depth.size));
    }
  }

  /// Uses those of the packed rows, and at least those of the columns.
  void multiply(std::span<const float* const> rows, const float* packed, Index depth, Span used_depth, Index columns,
                Span used_columns, float* to, Index stride) const {
    const Run run{.offset = used_depth.begin, .length = used_depth.size()};
    const Index panel_width = simd_.panel_width;
    const Index end = std::min(round_up(used_columns.end, panel_width), columns);
    const Index step = run.length == depth ? columns_in_first_level(simd_, depth) : panel_width;
    for (Index column = used_columns.begin / panel_width * panel_width; column < end; column += step) {
      const Index width = std::min(step, end - column);
      simd_.multiply({.rows = rows,
                      .runs = std::span(&run, run.length > 0 ? 1 : 0),
                      .panel = packed + (column * depth) + (run.offset * round_up(width, simd_.lanes)),
                      .columns = width,
                      .to = {to + column},
                      .stride = stride});
    }
  }

  /// The mask's row for the block's first query, or null.
  const float* find_mask(const Arguments& arguments, const Stage& stage, Index batch, Index head, Index first,
                         float* buffer) const {
    if (mask_strides_.empty()) return nullptr;
    if (!mask_rows_ || shares_mask()) {
      return stage.mask + ((batch - stage.batches.begin) * mask_strides_[0]) + (head * mask_strides_[1]) +
             ((first - (stage.blocks.begin * block_queries)) * mask_strides_[2]);
    }
    const Index row = ((((mask_strides_[0] == 0 ? 0 : batch) * heads_) + head) * queries_) + first;
    mask_rows_->compute(arguments, row, std::min(block_queries, queries_ - first), buffer, buffer + own_mask_floats());
    return buffer;
  }

  /// The keys that can get any weight, from the start of a vector. A finite number hides a key only beside one that is
  /// seen, so a row that is hidden as a whole keeps them all.
  [[nodiscard]] Span open_keys(const float* mask, Index query) const {
    const Span visible{.begin = 0, .end = causal_ ? std::max<Index>(query + 1 + keys_ - queries_, 0) : keys_};
    if (mask == nullptr || mask_strides_[3] != 1) return visible;
    const auto [begin, end] = simd_.trim(mask, visible.end, hiding);
    if (begin == end || !(std::max(mask[begin], mask[end - 1]) > hiding / 2)) return visible;
    return {.begin = begin / simd_.lanes * simd_.lanes, .end = end};
  }

  /// Turns a row's scores into weights, which are 0 for the other keys of the block, and returns their sum.
  float weigh(float* weights, const float* mask, Span open, Span keys, float* buffer) const {
    if (mask != nullptr && mask_strides_[3] != 1) {
      for (Index key = 0; key < open.end; ++key) buffer[key] = mask[key * mask_strides_[3]];
      mask = buffer;
    }
    const float sum = simd_.weigh_scores(weights + open.begin, mask != nullptr ? mask + open.begin : nullptr,
                                         open.size(), scale_, replacing_);
    const bool is_cleared = zero_nan_rows_ && std::isnan(sum);
    std::fill(weights + keys.begin, weights + open.begin, 0.0F);
    std::fill(weights + (is_cleared ? open.begin : open.end), weights + keys.end, 0.0F);
    return is_cleared ? 0 : sum;
  }

  void attend(const Arguments& arguments, const Stage& stage, Index batch, Index head, Index first,
              float* scratch) const {
    const Index count = std::min(block_queries, queries_ - first);
    float* scores = scratch + key_floats_ + value_floats_;
    float* buffer = scores + (block_queries * score_stride_);
    const float* mask = find_mask(arguments, stage, batch, head, first, buffer);
    const auto mask_row = [&](Index row) { return mask != nullptr ? mask + (row * mask_strides_[2]) : nullptr; };
    const bool are_rows_alike = !causal_ && (mask == nullptr || mask_strides_[2] == 0);
    std::array<Span, block_queries> open;
    Span keys{.begin = keys_, .end = 0};
    for (Index row = 0; row < count; ++row) {
      open[row] = row > 0 && are_rows_alike ? open[0] : open_keys(mask_row(row), first + row);
      keys = {.begin = std::min(keys.begin, open[row].begin), .end = std::max(keys.end, open[row].end)};
    }

    std::array<const float*, block_queries> pointers;
    const std::span rows = std::span(pointers).first(count);
    const float* q = floats(arguments, 0) + (batch * q_strides_[0]) + (head * q_strides_[2]);
    for (Index row = 0; row < count; ++row) rows[row] = q + ((first + row) * q_strides_[1]);
    multiply(rows, scratch, key_size_, {.end = key_size_}, round_up(keys_, simd_.lanes), keys, scores, score_stride_);

    std::array<float, block_queries> sums;
    for (Index row = 0; row < count; ++row) {
      rows[row] = scores + (row * score_stride_);
      sums[row] = weigh(scores + (row * score_stride_), mask_row(row), open[row], keys, buffer);
    }

    const Index stride = heads_ * value_size_;
    float* result = result_floats(arguments) + (((batch * queries_) + first) * stride) + (head * value_size_);
    multiply(rows, scratch + key_floats_, keys_, keys, value_size_, {.end = value_size_}, result, stride);
    for (Index row = 0; row < count; ++row) {
      simd_.scale(result + (row * stride), value_size_, sums[row] == 0 && zero_empty_rows_ ? 0 : 1 / sums[row]);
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
  std::optional<MaskRows> mask_rows_;
  Index batch_;
  Index queries_;
  Index keys_;
  Index heads_;
  Index groups_;
  Index key_size_;
  Index value_size_;
  int threads_;
  Index stage_batches_ = 0;
  Index stage_blocks_ = 0;
  Index parts_ = 1;  // the tasks for one group of one batch item
  Index score_stride_;
  Index key_floats_;
  Index value_floats_;
};

}  // namespace

KernelPtr make_attention(const Resources& resources, const ir::Node& node) {
  const ir::GraphPtr mask = can_compute_mask(node) ? cut_mask(node) : nullptr;
  return make_kernel("blocked", [&resources, &node, mask](SymbolValues symbols) -> LaunchPtr {
    if (has_few_queries(node, symbols)) return plan_few_queries(resources, node, symbols);
    const bool computes = mask && node.input(3).dim(2).evaluate(symbols) < node.input(0).dim(1).evaluate(symbols);
    return std::make_unique<AttentionLaunch>(resources, node, computes ? mask.get() : nullptr, symbols);
  });
}

}  // namespace propfan::cpu
