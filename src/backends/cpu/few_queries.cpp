// A task is a chunk of one group's keys, for all heads and queries that share it. The chunks' results are then merged
// in order. So neither the number of threads nor a cache's capacity changes a result.
#include "backends/cpu/few_queries.h"

#include <cmath>

#include "backends/cpu/simd/key_chunks.h"

namespace propfan::cpu {
namespace {

constexpr Index most_queries = 4;

/// Of a tensor [B, rows, heads, features], or of a mask [B, H, queries, keys].
using Strides = Shape;

class FewQueriesLaunch final : public runtime::Launch {
 public:
  FewQueriesLaunch(const Resources& resources, const ir::Node& node, SymbolValues symbols)
      : resources_(resources),
        attend_(choose_chunk_attention(resources.simd.lanes)),
        is_cached_(node.op == ir::Op::CachedAttention),
        slides_(is_cached_ && node.input(5).rank() == 2),
        has_sinks_(is_cached_ && node.input(7)),
        causal_(node.attributes.flag("causal")),
        zero_empty_rows_(node.attributes.flag("zero_empty_rows")),
        zero_nan_rows_(node.attributes.has("zero_nan_rows")),
        mask_input_(is_cached_ ? 6 : 3),
        keys_input_(is_cached_ ? 3 : 1),
        batch_(node.input(0).dim(0).evaluate(symbols)),
        queries_(node.input(0).dim(1).evaluate(symbols)),
        heads_(node.input(0).dim(2).evaluate(symbols)),
        groups_(node.input(1).dim(2).evaluate(symbols)),
        most_keys_(node.input(keys_input_).dim(is_cached_ ? 2 : 1).evaluate(symbols)) {
    for (std::size_t i = 0; i < keys_input_ + 2; ++i) {
      Strides& strides = strides_.emplace_back(strides_of(node.input(i), symbols));
      if (i >= 3) std::swap(strides[1], strides[2]);
    }
    const auto real = [&](const char* name) {
      return node.attributes.has(name) ? std::optional(static_cast<float>(node.attributes.real(name))) : std::nullopt;
    };
    chunk_ = {.key_stride = strides_[keys_input_][1],
              .value_stride = strides_[keys_input_ + 1][1],
              .key_size = node.input(0).dim(3).evaluate(symbols),
              .value_size = node.input(2).dim(3).evaluate(symbols),
              .scale = static_cast<float>(node.attributes.real("scale")),
              .cap = real("cap")};
    if (const ir::Expr mask = node.input(mask_input_)) {
      chunk_.replacing = real("replacing");
      mask_strides_ = strides_of(mask, symbols);
      for (int axis = 0; axis < 4; ++axis) mask_strides_[axis] *= mask.dim(axis).evaluate(symbols) == 1 ? 0 : 1;
      chunk_.mask_stride = mask_strides_[3];
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return batch_ * queries_ * heads_ * divide_up(most_keys_, chunk_keys) * part_floats() * float_bytes;
  }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    Index keys = 0;
    for (Index batch = 0; batch < batch_; ++batch) {
      PROPFAN_ASSERT(count_keys(arguments, batch) >= (is_cached_ ? queries_ : 0) &&
                     first_key(arguments, batch) + count_keys(arguments, batch) <= most_keys_);
      keys = std::max(keys, count_keys(arguments, batch));
      if (is_cached_) append(arguments, batch);
    }
    const Index chunks = divide_up(keys, chunk_keys);
    const Index rows = batch_ * queries_ * heads_;
    const auto work = static_cast<double>(rows * keys * (chunk_.key_size + chunk_.value_size));
    parallel_for(resources_.threads_for(work / 12), batch_ * groups_ * chunks, [&](Index task, int /*slot*/) {
      attend_chunk(arguments, task / chunks / groups_, task / chunks % groups_, task % chunks, chunks);
    });
    Split(resources_, rows, static_cast<double>(chunks * chunk_.value_size) / 4)
        .run([&](Index begin, Index end, int /*slot*/) {
          for (Index row = begin; row < end; ++row) merge(arguments, row, chunks);
        });
  }

 private:
  /// A chunk's result for one head of one query: the weighted values, the largest score and the sum of the weights.
  [[nodiscard]] Index part_floats() const { return chunk_.value_size + 2; }

  [[nodiscard]] Index count_keys(const Arguments& arguments, Index batch) const {
    return is_cached_ ? static_cast<const Index*>(arguments.inputs[5])[slides_ ? 2 * batch : batch] + queries_
                      : most_keys_;
  }

  [[nodiscard]] Index first_key(const Arguments& arguments, Index batch) const {
    return slides_ ? static_cast<const Index*>(arguments.inputs[5])[(2 * batch) + 1] : 0;
  }

  [[nodiscard]] Index count_visible(const Arguments& arguments, Index batch, Index query) const {
    return std::max<Index>(count_keys(arguments, batch) - (causal_ ? queries_ - 1 - query : 0), 0);
  }

  [[nodiscard]] float* row_of(const Arguments& arguments, std::size_t input, Index batch, Index row, Index head) const {
    const Strides& strides = strides_[input];
    return static_cast<float*>(arguments.inputs[input]) + (batch * strides[0]) + (row * strides[1]) +
           (head * strides[2]);
  }

  void append(const Arguments& arguments, Index batch) const {
    const Index first = first_key(arguments, batch) + count_keys(arguments, batch) - queries_;
    for (Index row = 0; row < queries_; ++row) {
      for (Index group = 0; group < groups_; ++group) {
        std::copy_n(row_of(arguments, 1, batch, row, group), chunk_.key_size,
                    row_of(arguments, 3, batch, first + row, group));
        std::copy_n(row_of(arguments, 2, batch, row, group), chunk_.value_size,
                    row_of(arguments, 4, batch, first + row, group));
      }
    }
  }

  void attend_chunk(const Arguments& arguments, Index batch, Index group, Index index, Index chunks) const {
    const Index first = index * chunk_keys;
    const Index group_heads = heads_ / groups_;
    KeyChunk chunk = chunk_;
    chunk.keys = row_of(arguments, keys_input_, batch, first_key(arguments, batch) + first, group);
    chunk.values = row_of(arguments, keys_input_ + 1, batch, first_key(arguments, batch) + first, group);
    for (Index query = 0; query < queries_; ++query) {
      chunk.count = std::min(chunk_keys, count_visible(arguments, batch, query) - first);
      for (Index head = group * group_heads; chunk.count > 0 && head < (group + 1) * group_heads; ++head) {
        // The heads share the work of fetching the next chunk.
        const Index ahead =
            query == 0 ? std::clamp<Index>(count_keys(arguments, batch) - first - chunk_keys, 0, chunk_keys) : 0;
        chunk.upcoming = chunk_keys + (ahead * (head % group_heads) / group_heads);
        chunk.upcoming_end = chunk_keys + (ahead * ((head % group_heads) + 1) / group_heads);
        chunk.query = row_of(arguments, 0, batch, query, head);
        if (!mask_strides_.empty()) {
          chunk.mask = floats(arguments, mask_input_) + (batch * mask_strides_[0]) + (head * mask_strides_[1]) +
                       (query * mask_strides_[2]) + (first * mask_strides_[3]);
        }
        const Index row = (((batch * queries_) + query) * heads_) + head;
        attend_(chunk, workspace_floats(arguments) + (((row * chunks) + index) * part_floats()));
      }
    }
  }

  void merge(const Arguments& arguments, Index row, Index chunks) const {
    const Index size = chunk_.value_size;
    const Index used =
        divide_up(count_visible(arguments, row / heads_ / queries_, row / heads_ % queries_), chunk_keys);
    const float* parts = workspace_floats(arguments) + (row * chunks * part_floats());
    const float sink = has_sinks_ ? floats(arguments, 7)[row % heads_] : -INFINITY;
    float largest = sink;
    for (Index i = 0; i < used; ++i) largest = std::max(largest, parts[(i * part_floats()) + size]);
    float* result = result_floats(arguments) + (row * size);
    std::fill_n(result, size, 0.0F);
    float sum = sink == -INFINITY ? 0 : std::exp(sink - largest);
    for (const float* part = parts; part != parts + (used * part_floats()); part += part_floats()) {
      const float factor = part[size] == largest ? 1 : std::exp(part[size] - largest);
      sum += factor * part[size + 1];
      for (Index column = 0; column < size; ++column) result[column] += factor * part[column];
    }
    if (zero_nan_rows_ && std::isnan(sum)) {
      std::fill_n(result, size, 0.0F);
    } else {
      resources_.simd.scale(result, size, sum == 0 && zero_empty_rows_ ? 0 : 1 / sum);
    }
  }

  const Resources& resources_;
  ChunkAttention attend_;
  bool is_cached_;
  bool slides_;
  bool has_sinks_;
  bool causal_;
  bool zero_empty_rows_;
  bool zero_nan_rows_;
  std::size_t mask_input_;
  std::size_t keys_input_;  // of all keys; the values follow
  Index batch_;
  Index queries_;
  Index heads_;
  Index groups_;
  Index most_keys_;
  std::vector<Strides> strides_;  // by input
  Strides mask_strides_;          // empty with no mask
  KeyChunk chunk_;                // what all chunks have in common
};

}  // namespace

bool has_few_queries(const ir::Node& node, SymbolValues symbols) {
  const auto has_dense_rows = [&](ir::Expr x) { return strides_of(x, symbols)[3] == 1; };
  return node.input(0).dim(1).evaluate(symbols) <= most_queries && node.input(1).dim(1).evaluate(symbols) > 0 &&
         std::ranges::all_of(std::span(node.inputs).first(3), has_dense_rows);
}

LaunchPtr plan_few_queries(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  return std::make_unique<FewQueriesLaunch>(resources, node, symbols);
}

KernelPtr make_cached_attention(const Resources& resources, const ir::Node& node) {
  const auto suits = [&](ir::Expr x) { return !x || x.element() == DataType::float32 || x == node.input(5); };
  if (!std::ranges::all_of(node.inputs, suits)) return nullptr;
  return make_kernel("chunks", [&](SymbolValues symbols) { return plan_few_queries(resources, node, symbols); });
}

}  // namespace propfan::cpu
