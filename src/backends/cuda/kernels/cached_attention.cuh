// CachedAttention in FP32 arithmetic, for a few queries: the heads of a group share each key that is read, and the
// keys are split over blocks. How many there are is read on the device, so one launch serves every length.
//
// `lanes` threads share a key, with eight elements each, and keep a running softmax of their own. A block merges those
// of its threads. With several splits it leaves that unnormalised, and `merge_splits` finishes.
//
// The includer defines Type and Mask, and the constants depth and value_depth (multiples of 8), lanes, rows (queries
// times heads in a block), has_mask, causal, zero_empty_rows, zero_nan_rows, replaces, replacing and cap_factor.

using Stored = Type::Stored;

constexpr int warps = 8;
constexpr int teams = 32 * warps / lanes;
constexpr int keys_each = 4;                  // that a team has in flight
constexpr int state_pitch = value_depth + 4;  // the weighted values, the largest score and the sum of the weights

/// By how much weights that are relative to `own` shrink when they are made relative to `top`.
INLINE float shrinkage(float own, float top) { return __expf(own - (top == -infinity() ? 0 : top)); }

/// Merges four columns of Count states or fewer, `stride` apart. Returns the largest score and the sum of the weights.
template <int Count>
INLINE float2 merge_states(const float* states, int count, int stride, int column, float (&values)[4]) {
  float2 totals[Count];
  Vector<float, 4> parts[Count];
  float top = -infinity();
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float* own = states + min(i, count - 1) * stride;
    totals[i] = *reinterpret_cast<const float2*>(own + value_depth);
    parts[i] = load_vector<4>(own + column);
    top = fmaxf(top, totals[i].x);
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (i >= count) break;
    const float factor = shrinkage(totals[i].x, top);
    total += totals[i].y * factor;
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] += parts[i].at[j] * factor;
  }
  return {top, total};
}

INLINE void store_result(Stored* to, float (&values)[4], float total) {
  const float factor = total == 0 && zero_empty_rows ? 0 : 1 / total;
#pragma unroll
  for (float& value : values) value = zero_nan_rows && total != total ? 0 : value * factor;
  store_elements<Type, 4>(to, values);
}

#ifdef KERNEL_cached_attention
/// Where a batch, a query and a head start in an operand.
struct Strides {
  [[nodiscard]] INLINE int64 at(int b, int s, int h) const { return b * batch + s * query + h * head; }
  int64 batch;
  int64 query;
  int64 head;
};

/// The grid is [batch, group, tile of rows] by split.
extern "C" __global__ void __launch_bounds__(32 * warps)
    cached_attention(Late<const Stored> late_q, Late<const Stored> late_k, Late<const Stored> late_v,
                     Late<Stored> late_keys, Late<Stored> late_values, Late<const int64> late_lengths,
                     Late<const Mask::Stored> late_mask, Late<Stored> late_out, Late<float> late_states, int queries,
                     int groups, int heads_per_group, int capacity, float scale, int64 q_batch, int64 q_query,
                     int64 q_head, int64 k_batch, int64 k_query, int64 k_head, int64 v_batch, int64 v_query,
                     int64 v_head, int64 mask_batch, int64 mask_query, int64 mask_head, int mask_key) {
  extern __shared__ __align__(16) float states[];  // [warp][row][state_pitch]
  const int all_rows = queries * heads_per_group;
  const int tiles = (all_rows + rows - 1) / rows;
  const int first_row = blockIdx.x % tiles * rows;
  const int group = blockIdx.x / tiles % groups;
  const int batch = blockIdx.x / tiles / groups;
  const int element = threadIdx.x % lanes * 8;
  const int first_key = blockIdx.y * teams + threadIdx.x / lanes;
  const int key_step = gridDim.y * teams;
  const int64 cache = static_cast<int64>(blockIdx.x / tiles) * capacity;
  const auto query_of = [&](int i) { return min(first_row + i, all_rows - 1) / heads_per_group; };
  const auto head_of = [&](int i) {
    return group * heads_per_group + min(first_row + i, all_rows - 1) % heads_per_group;
  };

  release_successor();
  // A capacity doubles, so its first half is nearly always in use.
  if (first_row == 0 && element * sizeof(Stored) % 128 == 0) {
    for (int key = first_key, i = 0; key < max(capacity / 2, 256) && key < capacity && i < 2 * keys_each;
         key += key_step, ++i) {
      if (element < depth) late_keys.prefetch((cache + key) * depth + element);
      if (element < value_depth) late_values.prefetch((cache + key) * value_depth + element);
    }
  }
  const Waited waited = await_predecessor();
  const int past = max(min(late_lengths.after(waited)[batch], static_cast<int64>(capacity - queries)), 0LL);
  const int end = past + queries;
  Stored* const keys = late_keys.after(waited) + cache * depth + element;
  Stored* const values = late_values.after(waited) + cache * value_depth + element;
  const Stored* const new_keys = late_k.after(waited) + Strides{k_batch, 0, k_head}.at(batch, 0, group) + element;
  const Stored* const new_values = late_v.after(waited) + Strides{v_batch, 0, v_head}.at(batch, 0, group) + element;

  Elements<Type, 8> q[rows];
  float result[rows][8] = {};
  float total[rows] = {};
  float largest[rows];
#pragma unroll
  for (int i = 0; i < rows; ++i) {
    const int64 start = Strides{q_batch, q_query, q_head}.at(batch, query_of(i), head_of(i));
    q[i] = Elements<Type, 8>::load(late_q.after(waited) + start + element, element < depth);
    largest[i] = -infinity();
  }

  // The teams of a warp keep in step, for their shuffles.
  for (int start = first_key; start - static_cast<int>(threadIdx.x % 32 / lanes) < end; start += keys_each * key_step) {
    Elements<Type, 8> k[keys_each];
    Elements<Type, 8> v[keys_each];
    float added[rows][keys_each] = {};
#pragma unroll
    for (int j = 0; j < keys_each; ++j) {
      const int64 key = start + j * key_step;
      k[j] = Elements<Type, 8>::load(key < past ? keys + key * depth : new_keys + (key - past) * k_query,
                                     key < end && element < depth);
      v[j] = Elements<Type, 8>::load(key < past ? values + key * value_depth : new_values + (key - past) * v_query,
                                     key < end && element < value_depth);
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        const int64 row = Strides{mask_batch, mask_query, mask_head}.at(batch, query_of(i), head_of(i));
        if (has_mask && key < end) added[i][j] = Mask::decode(late_mask.after(waited)[row + key * mask_key]);
      }
    }
#pragma unroll
    for (int j = 0; j < keys_each; ++j) {
      const int64 key = start + j * key_step;
      if (first_row != 0 || key < past || key >= end) continue;
      using Raw = Elements<Type, 8>::Raw;
      if (element < depth) *reinterpret_cast<Raw*>(keys + key * depth) = k[j].raw;
      if (element < value_depth) *reinterpret_cast<Raw*>(values + key * value_depth) = v[j].raw;
    }
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      const int seen = causal ? past + query_of(i) + 1 : end;
      float scores[keys_each];
      float top = largest[i];
#pragma unroll
      for (int j = 0; j < keys_each; ++j) {
        float product = 0;
#pragma unroll
        for (int d = 0; d < 8; ++d) product += q[i][d] * k[j][d];
        product = reduce_across<lanes>(product, [](float a, float b) { return a + b; });
        if (cap_factor != 0) product = tanhf(product * cap_factor);
        const float score = replaces && added[i][j] <= replacing ? added[i][j] : fmaf(product, scale, added[i][j]);
        scores[j] = start + j * key_step < seen ? score : -infinity();
        top = fmaxf(top, scores[j]);
      }
      const float shrink = shrinkage(largest[i], top);
      largest[i] = top;
      total[i] *= shrink;
#pragma unroll
      for (float& value : result[i]) value *= shrink;
#pragma unroll
      for (int j = 0; j < keys_each; ++j) {
        const float weight = shrinkage(scores[j], top);
        total[i] += weight;
#pragma unroll
        for (int d = 0; d < 8; ++d) result[i][d] += weight * v[j][d];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < rows; ++i) {
    float top = largest[i];
#pragma unroll
    for (int step = lanes; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, step));
    const float shrink = shrinkage(largest[i], top);
    const auto over_teams = [&](float value) {
      value *= shrink;
#pragma unroll
      for (int step = lanes; step < 32; step *= 2) value += __shfl_xor_sync(~0U, value, step);
      return value;
    };
    const float sum = over_teams(total[i]);
#pragma unroll
    for (float& value : result[i]) value = over_teams(value);
    float* const own = states + (threadIdx.x / 32 * rows + i) * state_pitch;
    if (threadIdx.x % 32 < lanes && element < value_depth) store_elements<types::float32, 8>(own + element, result[i]);
    if (threadIdx.x % 32 == 0) store_elements<types::float32, 2>(own + value_depth, {top, sum});
  }
  __syncthreads();

  for (int item = threadIdx.x; item < rows * value_depth / 4; item += 32 * warps) {
    const int i = item / (value_depth / 4);
    const int column = item % (value_depth / 4) * 4;
    if (first_row + i >= all_rows) break;
    float merged[4] = {};
    const float2 totals = merge_states<warps>(states + i * state_pitch, warps, rows * state_pitch, column, merged);
    const int64 row = (static_cast<int64>(batch) * queries + query_of(i)) * groups * heads_per_group + head_of(i);
    if (gridDim.y == 1) {
      store_result(late_out.after(waited) + row * value_depth + column, merged, totals.y);
      continue;
    }
    float* const own = late_states.after(waited) + (row * gridDim.y + blockIdx.y) * state_pitch;
    store_elements<types::float32, 4>(own + column, merged);
    if (column == 0) store_elements<types::float32, 2>(own + value_depth, {totals.x, totals.y});
  }
}
#endif

#ifdef KERNEL_merge_splits
/// A thread for each four results. The includer also defines most_splits.
extern "C" __global__ void __launch_bounds__(64)
    merge_splits(Late<const float> late_states, Late<Stored> late_out, int64 count, int splits) {
  const Waited waited = begin_kernel();
  if (thread_index() >= count) return;
  const float* states = late_states.after(waited) + thread_index() / (value_depth / 4) * splits * state_pitch;
  float merged[4] = {};
  const int column = thread_index() % (value_depth / 4) * 4;
  const float2 totals = merge_states<most_splits>(states, splits, state_pitch, column, merged);
  store_result(late_out.after(waited) + 4 * thread_index(), merged, totals.y);
}
#endif
