// Squeeze-and-excitation in two kernels. A mean and the product after it are linear, so `squeeze` leaves each block's
// share of the hidden layer, and each block of `excite` adds those of its image, computes the gates of its own
// channels, and applies them.
//
// A block has one chunk of the channels, and takes parts of images in turn. Its threads are `lanes` across, with eight
// channels each, and `depth` down: over the pixels, and over the hidden layer for their weights.
//
// The includer defines Source, Weight, Type, the layers' activations activate() and gate(), InlineFunction::excited,
// and the constants channels, hidden, lanes and guarded. Both layers' weights are [hidden][channels].

constexpr int threads = 256;
constexpr int depth = threads / lanes;
constexpr int chunk = 8 * lanes;
constexpr int chunks = (channels + chunk - 1) / chunk;
constexpr int turns = 4;  // loads that a thread has on their way
constexpr int held = (hidden + depth - 1) / depth;

constexpr int ways_for(int columns) {
  int ways = 1;
  while (ways < 32 && 2 * ways * columns <= threads) ways *= 2;
  return ways;
}

/// Calls `take(column, sum)` for each column of `element(row, column)`, with the whole block. Each thread has the loads
/// for Batch rows of the block on their way together. The kernels are short, so that fetching their code takes much of
/// their time, and little is unrolled.
template <int Columns, int Batch, class Element, class Take>
INLINE void sum_columns(int rows, const Element& element, const Take& take) {
  constexpr int ways = ways_for(Columns);
  constexpr int each = (Batch + ways - 1) / ways;
#pragma unroll 1
  for (int first = 0; first < Columns; first += threads / ways) {
    const int column = first + threadIdx.x / ways;
    float sum = 0;
#pragma unroll 1
    for (int row = threadIdx.x % ways; row < rows; row += each * ways) {
#pragma unroll
      for (int i = 0; i < each; ++i)
        sum += column < Columns && row + i * ways < rows ? element(row + i * ways, column) : 0;
    }
    sum = reduce_across<ways>(sum, [](float a, float b) { return a + b; });
    if (column < Columns && threadIdx.x % ways == 0) take(column, sum);
  }
}

/// A thread's place, and its weights.
struct Member {
  INLINE explicit Member(const Weight::Stored* all) {
#pragma unroll
    for (int i = 0; i < held; ++i)
      weights[i] = Elements<Weight, 8>::load(all + unit(i) * channels + channel, is_active && unit(i) < hidden);
  }

  [[nodiscard]] INLINE int unit(int i) const { return down + i * depth; }

  /// Replaces the values with `finish(column, sum)` of their sums over all the threads of the lane.
  template <class Finish>
  INLINE void sum_down(float (&values)[8], const Finish& finish) const {
    __shared__ __align__(16) float parts[depth][chunk + 4];
    __shared__ __align__(16) float totals[chunk];
    if (down < depth) store_elements<types::float32, 8>(&parts[down][8 * lane], values);
    __syncthreads();
    sum_columns<chunk, depth>(
        depth, [&](int row, int column) { return parts[row][column]; },
        [&](int column, float sum) { totals[column] = finish(column, sum); });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = totals[8 * lane + i];
  }

  int lane = threadIdx.x % lanes;
  int down = threadIdx.x / lanes;
  int channel = blockIdx.x % chunks * chunk + 8 * lane;
  bool is_active = down < depth && channel < channels;
  Elements<Weight, 8> weights[held];
};

/// One of the `parts` of an image: `count` rows of the whole tensor.
struct Part {
  INLINE Part(int item, int parts, Divisor by_parts, int pixels, int pixels_each)
      : image(quotient(item, by_parts)),
        first(static_cast<int64>(image) * pixels + (item - image * parts) * pixels_each),
        count(min(pixels_each, pixels - (item - image * parts) * pixels_each)) {}

  int image;
  int64 first;
  int count;
};

#ifdef KERNEL_squeeze
/// `shares` are [image][part][chunk][hidden].
extern "C" __global__ void __launch_bounds__(threads)
    squeeze(Late<const Source::Stored> late_x, InputOf<true, Weight::Stored> weights, Late<float> late_shares,
            int items, int parts, Divisor by_parts, int pixels, int pixels_each, float weight, int backwards) {
  __shared__ float dots[hidden][lanes | 1];
  release_successor();
  const Member own(weights.early());
  const Waited waited = await_predecessor();
#pragma unroll 1
  for (int number = blockIdx.x / chunks; number < items; number += gridDim.x / chunks) {
    const int item = backwards ? items - 1 - number : number;
    const Part part(item, parts, by_parts, pixels, pixels_each);
    const Source::Stored* x = late_x.after(waited) + (part.first + own.down) * channels + own.channel;
    float sums[8] = {};
#pragma unroll 1
    for (int row = own.down; own.is_active && row < part.count; row += turns * depth, x += turns * depth * channels) {
      Elements<Source, 8> loaded[turns];
#pragma unroll
      for (int i = 0; i < turns; ++i)
        loaded[i] = Elements<Source, 8>::load(x + i * depth * channels, row + i * depth < part.count);
#pragma unroll
      for (int i = 0; i < 8 * turns; ++i) sums[i % 8] += loaded[i / 8][i % 8];
    }
    own.sum_down(sums, [&](int, float sum) { return sum * weight; });
#pragma unroll
    for (int i = 0; i < held; ++i) {
      float dot = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) dot += sums[j] * own.weights[i][j];
      if (own.down < depth && own.unit(i) < hidden) dots[own.unit(i)][own.lane] = dot;
    }
    __syncthreads();
    float* const share = late_shares.after(waited) + (static_cast<int64>(item) * chunks + blockIdx.x % chunks) * hidden;
    sum_columns<hidden, lanes>(
        lanes, [&](int lane, int unit) { return dots[unit][lane]; }, [&](int unit, float sum) { share[unit] = sum; });
  }
}
#endif

#ifdef KERNEL_excite
/// An image has `count` shares.
extern "C" __global__ void __launch_bounds__(threads)
    excite(Late<const float> late_shares, InputOf<true, float> first_bias, InputOf<true, Weight::Stored> weights,
           InputOf<true, float> second_bias, Late<Type::Stored> late_out, int items, int parts, Divisor by_parts,
           int pixels, int pixels_each, int count, Late<Reports> overflow_reports, int site GENERATED_PARAMETERS) {
  __shared__ float layer[hidden];
  __shared__ float first_biases[hidden];
  __shared__ float second_biases[chunk];
  release_successor();
  const Member own(weights.early());
  for (int unit = threadIdx.x; unit < hidden; unit += threads) first_biases[unit] = first_bias.early()[unit];
  if (threadIdx.x < chunk)
    second_biases[threadIdx.x] = second_bias.early()[min(blockIdx.x % chunks * chunk + threadIdx.x, channels - 1U)];
  __syncthreads();
  const Waited waited = await_predecessor();
  GENERATED_FUNCTION;
#pragma unroll 1
  for (int item = blockIdx.x / chunks; item < items; item += gridDim.x / chunks) {
    const Part part(item, parts, by_parts, pixels, pixels_each);
    const float* const shares = late_shares.after(waited) + static_cast<int64>(part.image) * count * hidden;
    sum_columns<hidden, 8 * ways_for(hidden)>(
        count, [&](int share, int unit) { return shares[share * hidden + unit]; },
        [&](int unit, float sum) { layer[unit] = activate(sum + first_biases[unit]); });
    __syncthreads();
    float gates[8] = {};
#pragma unroll
    for (int i = 0; i < held; ++i) {
      const float value = own.unit(i) < hidden ? layer[own.unit(i)] : 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) gates[j] += value * own.weights[i][j];
    }
    own.sum_down(gates, [&](int column, float sum) { return gate(sum + second_biases[column]); });
    Type::Stored* out = late_out.after(waited) + (part.first + own.down) * channels + own.channel;
#pragma unroll 1
    for (int row = own.down; own.is_active && row < part.count; row += turns * depth, out += turns * depth * channels) {
      float results[turns][8];
#pragma unroll
      for (int i = 0; i < turns; ++i)
        excited(static_cast<Index>(part.first) + min(row + i * depth, part.count - 1), own.channel / 8, gates,
                results[i]);
      if (guarded) check_range(reinterpret_cast<float (&)[8 * turns]>(results), overflow_reports.after(waited), site);
#pragma unroll
      for (int i = 0; i < turns; ++i) {
        if (row + i * depth < part.count) store_elements<Type, 8>(out + i * depth * channels, results[i]);
      }
    }
  }
}
#endif
