// Sort and Scatter. But for a Scatter of integers, both sort entries of a key and a position with a bitonic network, in
// lines padded to a power of two. Positions break ties, so the order is stable, and updates to one row apply in their
// order with no atomics.

struct alignas(16) Entry {
  uint64 key;
  int64 position;
};

INLINE bool is_after(const Entry& a, const Entry& b) {
  return a.key != b.key ? a.key > b.key : a.position > b.position;
}

#ifdef KERNEL_sort_entries
constexpr int chunk = 2048;

/// One comparator of the step at `distance` in the merge of runs of `run`. All runs ascend: a merge's first step
/// mirrors.
INLINE void compare(Entry* entries, int64 count, int64 comparator, int64 run, int64 distance) {
  const int64 low = (comparator & ~(distance - 1)) * 2 + (comparator & (distance - 1));
  const int64 high = 2 * distance == run ? low ^ (run - 1) : low + distance;
  if (high >= count) return;
  const Entry a = entries[low];
  const Entry b = entries[high];
  if (is_after(a, b)) {
    entries[low] = b;
    entries[high] = a;
  }
}

/// With `distance` of a chunk or more, that one step for runs of `last_run`. Otherwise all the steps within a chunk for
/// the runs from `first_run` to `last_run`.
extern "C" __global__ void __launch_bounds__(chunk / 2)
    sort_entries(Late<Entry> late_entries, int64 count, int64 first_run, int64 last_run, int64 distance) {
  __shared__ Entry near[chunk];
  const Waited waited = begin_kernel();
  auto* entries = late_entries.after(waited);
  if (distance >= chunk) return compare(entries, count, thread_index(), last_run, distance);
  entries += static_cast<int64>(blockIdx.x) * chunk;
  count = min(count - static_cast<int64>(blockIdx.x) * chunk, static_cast<int64>(chunk));
  for (int i = threadIdx.x; i < count; i += chunk / 2) near[i] = entries[i];
  for (int64 run = first_run; run <= last_run; run *= 2) {
    for (int64 step = min(run, static_cast<int64>(chunk)) / 2; step > 0; step /= 2) {
      __syncthreads();
      compare(near, count, threadIdx.x, run, step);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += chunk / 2) entries[i] = near[i];
}
#endif

#ifdef KERNEL_sort_keys
/// An unsigned number in the order of the values, with NaN last and both zeros equal.
template <class Wide>
INLINE uint64 ordered(Wide value) {
  constexpr uint64 top = 1ULL << 63;
  if constexpr (scalar::is_real<Wide>) {
    if (value != value) return ~0ULL;
    const uint64 bits = value == 0 ? 0 : __double_as_longlong(value);
    return (bits & top) != 0 ? ~bits : bits | top;
  } else {
    return scalar::has_sign<Wide> ? static_cast<uint64>(static_cast<int64>(value)) ^ top : value;
  }
}

extern "C" __global__ void sort_keys(Late<const Type::Stored> late_x, Late<Entry> late_entries, int64 count,
                                     int64 padded, int64 length, int descending) {
  const Waited waited = begin_kernel();
  auto* x = late_x.after(waited);
  auto* entries = late_entries.after(waited);
  const int64 item = thread_index();
  if (item >= count) return;
  const int64 position = item % padded;
  const uint64 key = position < length ? ordered(Type::decode(x[item / padded * length + position])) : 0;
  entries[item] = {position >= length ? ~0ULL : descending ? ~key : key, position};
}
#endif

#ifdef KERNEL_sort_results
extern "C" __global__ void sort_results(Late<const Type::Stored> late_x, Late<const Entry> late_entries,
                                        Late<Type::Stored> late_values, Late<int64> late_indices, int64 count,
                                        int64 padded, int64 length, int64 kept) {
  const Waited waited = begin_kernel();
  auto* x = late_x.after(waited);
  auto* entries = late_entries.after(waited);
  auto* values = late_values.after(waited);
  auto* indices = late_indices.after(waited);
  const int64 item = thread_index();
  if (item >= count) return;
  const int64 position = entries[item / kept * padded + item % kept].position;
  values[item] = x[item / kept * length + position];
  indices[item] = position;
}
#endif

#ifdef KERNEL_scatter_keys
extern "C" __global__ void scatter_keys(Late<const int64> late_rows, Late<Entry> late_entries, int64 padded,
                                        int64 count, int64 height, Late<Reports> late_reports, int fault) {
  const Waited waited = begin_kernel();
  auto* rows = late_rows.after(waited);
  auto* entries = late_entries.after(waited);
  auto* reports = late_reports.after(waited);
  const int64 item = thread_index();
  if (item >= padded) return;
  entries[item] = {item < count ? IndexCheck(reports, fault)(rows[item], height, true) : ~0ULL, item};
}
#endif

#ifdef KERNEL_scatter_rows
// The includer defines combine() and columns_each. A row has `pieces` threads, each of which takes every so many of its
// columns.
extern "C" __global__ void scatter_rows(Late<const Type::Stored> late_x, Late<const Type::Stored> late_updates,
                                        Late<const Entry> late_entries, Late<Type::Stored> late_out, int64 height,
                                        int64 width, int64 pieces, int64 count, Late<Reports> late_reports, int site) {
  const Waited waited = begin_kernel();
  auto* x = late_x.after(waited);
  auto* updates = late_updates.after(waited);
  auto* entries = late_entries.after(waited);
  auto* out = late_out.after(waited);
  const int64 row = thread_index() / pieces;
  const int64 first = thread_index() - row * pieces;
  if (row >= height) return;
  int64 entry = 0;
  for (int64 high = count; entry < high;) {
    const int64 middle = (entry + high) / 2;
    entries[middle].key < row ? entry = middle + 1 : high = middle;
  }
  const auto column = [&](int i) { return min(first + i * pieces, width - 1); };
  Type::Wide values[columns_each];
#pragma unroll
  for (int i = 0; i < columns_each; ++i) values[i] = Type::decode(x[row * width + column(i)]);
  for (; entry < count && entries[entry].key == row; ++entry) {
    const auto* const update = updates + entries[entry].position * width;
#pragma unroll
    for (int i = 0; i < columns_each; ++i) values[i] = combine(values[i], Type::decode(update[column(i)]));
  }
#pragma unroll
  for (int i = 0; i < columns_each; ++i) {
    if (first + i * pieces >= width) break;
    check_range({static_cast<float>(values[i])}, late_reports.after(waited), site);
    out[row * width + column(i)] = Type::encode(values[i]);
  }
}
#endif

#ifdef KERNEL_copy_elements
extern "C" __global__ void copy_elements(Late<const Type::Stored> late_x, Late<Type::Stored> late_out, int64 count) {
  const Waited waited = begin_kernel();
  if (thread_index() < count) late_out.after(waited)[thread_index()] = late_x.after(waited)[thread_index()];
}
#endif

#ifdef KERNEL_scatter_atomically
// For integers, whose result does not depend on the order. The includer defines combine(), atomic(), the type Word
// that this takes, and is_sum.
extern "C" __global__ void scatter_atomically(Late<const int64> late_rows, Late<const Type::Stored> late_updates,
                                              Late<Type::Stored> late_out, int64 elements, int64 height, int64 width,
                                              Late<Reports> late_reports, int fault) {
  const Waited waited = begin_kernel();
  const bool is_real = thread_index() < elements;
  const int64 item = is_real ? thread_index() : elements - 1;
  IndexCheck checked(late_reports.after(waited), fault);
  const int64 place = checked(late_rows.after(waited)[item / width], height, true) * width + item % width;
  const Type::Wide value = late_updates.after(waited)[item];
  // Of a run of updates to one place, as of the positions that NonZero discards, few need to reach the memory.
  const int64 next_place = __shfl_down_sync(~0U, is_real ? place : -1, 1);
  const Type::Wide next = __shfl_down_sync(~0U, value, 1);
  const bool is_outdone = !is_sum && threadIdx.x % 32 < 31 && next_place == place && combine(value, next) == next;
  if (is_real && !is_outdone) atomic(reinterpret_cast<Word*>(late_out.after(waited) + place), static_cast<Word>(value));
}
#endif
