// Sorts in one kernel, for values of up to 32 bits: short lines, and the first few of long ones. A key holds the value
// and the position, so no two are equal, and an element's place is the number of smaller keys.

class Line {
 public:
  INLINE Line(const Type::Stored* x, int length, int descending)
      : x_(x), flip_(descending ? ~0U : 0), position_bits_((39 - __clz(length)) / 8 * 8) {}

  /// A multiple of 8.
  [[nodiscard]] INLINE int key_bits() const { return 32 + position_bits_; }
  [[nodiscard]] INLINE uint64 key(int position) const {
    return static_cast<uint64>(ordered(Type::decode(x_[position])) ^ flip_) << position_bits_ | position;
  }

  INLINE void store(uint64 key, Type::Stored* value, int64* index) const {
    *index = key & ((1ULL << position_bits_) - 1);
    *value = x_[key & ((1ULL << position_bits_) - 1)];
  }

 private:
  /// With NaN last and both zeros equal.
  template <class Wide>
  static INLINE unsigned ordered(Wide value) {
    constexpr unsigned top = 1U << 31;
    if constexpr (scalar::is_real<Wide>) {
      const unsigned bits = value == 0 ? 0 : __float_as_uint(value);
      return value != value ? ~0U : (bits & top) != 0 ? ~bits : bits | top;
    } else {
      return scalar::has_sign<Wide> ? value ^ top : value;
    }
  }

  const Type::Stored* x_;
  unsigned flip_;
  int position_bits_;
};

#ifdef KERNEL_sort_short_lines
/// A thread for each element.
extern "C" __global__ void sort_short_lines(Late<const Type::Stored> late_x, Late<Type::Stored> late_values,
                                            Late<int64> late_indices, int64 lines, int length, int kept,
                                            int descending) {
  const Waited waited = begin_kernel();
  const int64 number = thread_index() / length;
  if (number >= lines) return;
  const Line line(late_x.after(waited) + number * length, length, descending);
  const uint64 own = line.key(thread_index() - number * length);
  int place = 0;
#pragma unroll 8
  for (int other = 0; other < length; ++other) place += line.key(other) < own;
  const int64 to = number * kept + place;
  if (place < kept) line.store(own, late_values.after(waited) + to, late_indices.after(waited) + to);
}
#endif

#ifdef KERNEL_select_top
/// A block for each line. Histograms of the keys' bytes, from the highest on, narrow it down to `room` candidates.
extern "C" __global__ void __launch_bounds__(1024)
    select_top(Late<const Type::Stored> late_x, Late<Type::Stored> late_values, Late<int64> late_indices, int length,
               int kept, int room, int descending) {
  extern __shared__ uint64 candidates[];
  __shared__ int histogram[256];
  __shared__ int found;
  const int lane = threadIdx.x % 32;
  if (threadIdx.x == 0) found = 0;
  const Waited waited = begin_kernel();
  const Line line(late_x.after(waited) + static_cast<int64>(blockIdx.x) * length, length, descending);

  // `below` keys start with less than `prefix`, and `within` with it.
  uint64 prefix = 0;
  int shift = line.key_bits();
  int below = 0;
  int within = length;
  do {
    shift -= 8;
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (int position = threadIdx.x; position < length; position += blockDim.x) {
      const uint64 start = line.key(position) >> shift;
      if (start >> 8 == prefix) atomicAdd(&histogram[start & 255], 1);
    }
    __syncthreads();
    // Each warp finds the byte of the last key that is kept.
    int counts[8];
    int own = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) own += counts[i] = histogram[8 * lane + i];
    int through = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(~0U, through, step);
      if (lane >= step) through += earlier;
    }
    const int owner = __ffs(__ballot_sync(~0U, below + through >= kept)) - 1;
    below += through - own;
    int byte = 8 * lane;
    within = counts[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) {
      if (below + within >= kept) break;
      below += within;
      within = counts[i];
      ++byte;
    }
    below = __shfl_sync(~0U, below, owner);
    within = __shfl_sync(~0U, within, owner);
    prefix = prefix << 8 | __shfl_sync(~0U, byte, owner);
    __syncthreads();
  } while (below + within > room);

#pragma unroll 4
  for (int position = threadIdx.x; position < length; position += blockDim.x) {
    const uint64 key = line.key(position);
    if (key >> shift <= prefix) candidates[atomicAdd(&found, 1)] = key;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < below + within; i += blockDim.x) {
    const uint64 own = candidates[i];
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < below + within; ++other) place += candidates[other] < own;
    const int64 to = static_cast<int64>(blockIdx.x) * kept + place;
    if (place < kept) line.store(own, late_values.after(waited) + to, late_indices.after(waited) + to);
  }
}
#endif
