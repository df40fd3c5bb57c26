// Matrix product and implicit-GEMM convolution in FP32 arithmetic: out = activate(a w + bias + residual).
//
// A block of 128 threads computes 16 * rows_each rows by 64 columns, 16 of the depth at a time. With several slices of
// the depth along the grid's y, `out` receives the sums of each, and `join_slices` adds them in order.
//
// The includer defines Input, activate(), and these constants:
//   rows_each  for a thread, which has every sixteenth row and two runs of four columns
//   piece      4 if the channels come in aligned fours, else 1
//   ragged     the width is not a multiple of 4
// `few_rows` is a MatMul on the same packed weights, for when reading them takes longer than multiplying. It needs a
// piece of 4, and block_columns; each of its threads has all the block's rows.

/// Finishes four adjacent results of a row that starts at `row_start`.
INLINE void store_four(const float* sums, const float* bias, const float* residual, float* out, int64 row_start,
                       int column, int width, bool activates) {
  constexpr int count = ragged ? 1 : 4;
#pragma unroll
  for (int first = 0; first < 4; first += count) {
    if (column + first >= width) return;
    const auto offsets = Elements<types::float32, count>::load(bias + column + first, bias != nullptr);
    const auto added =
        Elements<types::float32, count>::load(residual + row_start + column + first, residual != nullptr);
    Vector<float, count> results;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float value = sums[first + i] + offsets[i] + added[i];
      results.at[i] = activates ? activate(value) : value;
    }
    store_vector(out + row_start + column + first, results);
  }
}

#ifdef KERNEL_join_slices
extern "C" __global__ void join_slices(Late<const float> late_sums, Late<const float> late_bias,
                                       Late<const float> late_residual, Late<float> late_out, int height, int width,
                                       int slices) {
  const int fours = (width + 3) / 4;
  const int item = static_cast<int>(thread_index());
  const Waited waited = begin_kernel();
  auto* sums = late_sums.after(waited);
  auto* bias = late_bias.after(waited);
  auto* residual = late_residual.after(waited);
  auto* out = late_out.after(waited);
  if (item >= height * fours) return;
  const int64 row_start = item / fours * width;
  const int column = item % fours * 4;
  float totals[4] = {};
#pragma unroll 4
  for (int slice = 0; slice < slices; ++slice) {
    const float* from = sums + static_cast<int64>(slice) * height * width + row_start + column;
    const auto four = Elements<types::float32, 4>::load(from, !ragged);
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += !ragged ? four[i] : column + i < width ? from[i] : 0;
  }
  store_four(totals, bias, residual, out, row_start, column, width, true);
}
#endif

#ifdef KERNEL_product
constexpr int tile_rows = 16 * rows_each;
constexpr int pitch = 20;  // of a row in shared memory, which spreads a warp's four over the banks
constexpr int stages = 3;

/// Where a row's window starts.
struct alignas(16) Window {
  int64 offset;
  int x;
  int y;
};

// A plain matrix is an image of one line under a window of one pixel. `weights` is [64 columns][depth][64].
extern "C" __global__ void __launch_bounds__(128, rows_each == 8 ? 3 : 4)
    product(Late<const float> late_input, Input<1, float> packed, Late<const float> late_bias,
            Late<const float> late_residual, Late<float> late_out, int height, int width, int steps, int channels,
            int64 pixel_stride, int in_width, int in_height, int out_width, int out_height, int kernel_width,
            int kernel_height, int stride_x, int stride_y, int pad_x, int pad_y, int dilation_x, int dilation_y) {
  __shared__ __align__(16) float input_tiles[stages][tile_rows * pitch];
  __shared__ __align__(16) float weight_tiles[stages][16 * 64];
  __shared__ Window windows[tile_rows];

  const int thread = threadIdx.x;
  const int tiles_across = (width + 63) / 64;
  const int first_row = blockIdx.x / tiles_across * tile_rows;
  const int across = blockIdx.x % tiles_across;
  const int first_step = static_cast<int64>(blockIdx.y) * steps / gridDim.y;
  const int count = static_cast<int64>(blockIdx.y + 1) * steps / gridDim.y - first_step;
  if (thread < tile_rows) {
    const int row = min(first_row + thread, height - 1);
    const int line = row / out_width;
    const int x = row % out_width * stride_x - pad_x;
    const int y = line % out_height * stride_y - pad_y;
    windows[thread] = {((static_cast<int64>(line / out_height) * in_height + y) * in_width + x) * pixel_stride, x, y};
  }
  __syncthreads();

  // Each thread fetches the same place in the depth for several rows.
  constexpr int pieces = 16 / piece;
  const int place = thread % pieces * piece;
  int channel = (first_step * 16 + place) % channels;
  int tap_x = (first_step * 16 + place) / channels % kernel_width;
  int tap_y = (first_step * 16 + place) / channels / kernel_width;
  const float* weights = packed.early() + (static_cast<int64>(across) * steps + first_step) * 1024 + thread * 4;
  const auto fetch = [&](const float* input, int stage) {
    const int x = tap_x * dilation_x;
    const int y = tap_y * dilation_y;
    const float* const from = input + (static_cast<int64>(y) * in_width + x) * pixel_stride + channel;
#pragma unroll
    for (int pass = 0; pass < tile_rows * pieces / 128; ++pass) {
      const int row = pass * (128 / pieces) + thread / pieces;
      const Window window = windows[row];
      const bool is_real = tap_y < kernel_height && static_cast<unsigned>(window.x + x) < in_width &&
                           static_cast<unsigned>(window.y + y) < in_height;
      copy_later<4 * piece>(input_tiles[stage] + row * pitch + place, is_real ? from + window.offset : input, is_real);
    }
    copy_later<16>(weight_tiles[stage] + thread * 4, weights, true);
    copy_later<16>(weight_tiles[stage] + thread * 4 + 512, weights + 512, true);
    weights += 1024;
    for (channel += 16; channel >= channels; channel -= channels) {
      if (++tap_x == kernel_width) {
        tap_x = 0;
        ++tap_y;
      }
    }
  };
  const Waited waited = begin_kernel();
  auto* input = late_input.after(waited);
  auto* bias = late_bias.after(waited);
  auto* residual = late_residual.after(waited);
  auto* out = late_out.after(waited);
#pragma unroll 1
  for (int stage = 0; stage < stages - 1; ++stage) {
    if (stage < count) fetch(input, stage);
    commit_copies();
  }

  float sums[rows_each][8] = {};
#pragma unroll 1
  for (int step = 0, stage = 0; step < count; ++step, stage = stage == stages - 1 ? 0 : stage + 1) {
    await_copies<stages - 2>();
    __syncthreads();
    if (step + stages - 1 < count) fetch(input, stage == 0 ? stages - 1 : stage - 1);
    commit_copies();
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      Vector<float, 4> left[rows_each];
#pragma unroll
      for (int i = 0; i < rows_each; ++i) {
        left[i] = load_vector<4>(input_tiles[stage] + (i * 16 + thread / 8) * pitch + first);
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float* const line = weight_tiles[stage] + (first + k) * 64 + thread % 8 * 4;
        const Vector<float, 4> right[2] = {load_vector<4>(line), load_vector<4>(line + 32)};
#pragma unroll
        for (int i = 0; i < rows_each * 8; ++i) sums[i / 8][i % 8] += left[i / 8].at[k] * right[i / 4 % 2].at[i % 4];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < rows_each * 2; ++i) {
    const int row = first_row + i / 2 * 16 + thread / 8;
    if (row >= height) break;
    store_four(sums[i / 2] + i % 2 * 4, bias, residual, out, (static_cast<int64>(blockIdx.y) * height + row) * width,
               across * 64 + i % 2 * 32 + thread % 8 * 4, width, gridDim.y == 1);
  }
}
#endif

#ifdef KERNEL_few_rows
constexpr int threads = 512;
constexpr int across = block_columns / 4;
constexpr int down = threads / across;
// Of the depth. The input goes through shared memory, since a load from outside would queue behind the weights.
constexpr int stretch = 8192 / rows_each;
static_assert(stretch % (8 * down) == 0);

// A thread takes squares of 4 by 4 weights down the depth, and has two on their way at a time.
extern "C" __global__ void __launch_bounds__(threads)
    few_rows(Late<const float> late_input, Input<1, float> packed, Late<const float> late_bias,
             Late<const float> late_residual, Late<float> late_out, int height, int width, int steps, int depth,
             int64 row_stride) {
  using Four = Elements<types::float32, 4>;
  __shared__ union {
    float inputs[rows_each * stretch];
    Vector<float, 4> sums[threads / 32][rows_each][across];
  } shared;

  const int thread = threadIdx.x;
  const int first_row = blockIdx.y * rows_each;
  const int column = blockIdx.x * block_columns + thread % across * 4;
  const float* const weights = packed.early() + static_cast<int64>(column / 64) * steps * 1024 + column % 64;
  Four squares[2][4];
  const auto fetch = [&](int slot, int place) {
#pragma unroll
    for (int k = 0; k < 4; ++k)
      squares[slot][k] = Four::load(weights + static_cast<int64>(place + k) * 64, place < depth);
  };
  const int first_place = thread / across * 4;
  fetch(0, first_place);
  fetch(1, first_place + 4 * down);
  const Waited waited = begin_kernel();
  auto* input = late_input.after(waited);
  auto* bias = late_bias.after(waited);
  auto* residual = late_residual.after(waited);
  auto* out = late_out.after(waited);

  float sums[rows_each][4] = {};
#pragma unroll 1
  for (int start = 0; start < depth; start += 8 * down) {
    if (start % stretch == 0) {
      __syncthreads();
#pragma unroll
      for (int pass = 0; pass < rows_each * stretch / (4 * threads); ++pass) {
        const int item = 4 * (pass * threads + thread);
        const int row = first_row + item / stretch;
        const int place = start + item % stretch;
        const bool is_real = row < height && place < depth;
        copy_later<16>(shared.inputs + item, is_real ? input + row * row_stride + place : input, is_real);
      }
      commit_copies();
      await_copies<0>();
      __syncthreads();
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int place = start + slot * 4 * down + first_place;
#pragma unroll
      for (int row = 0; row < rows_each; ++row) {
        const Vector<float, 4> left = load_vector<4>(shared.inputs + row * stretch + place % stretch);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[row][i % 4] += left.at[i / 4] * squares[slot][i / 4][i % 4];
      }
      fetch(slot, place + 8 * down);
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < rows_each * 4; ++i) {
    float sum = sums[i / 4][i % 4];
#pragma unroll
    for (int distance = across; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    if (thread % 32 < across) shared.sums[thread / 32][i / 4][thread % 32].at[i % 4] = sum;
  }
  __syncthreads();
  const int row = thread / across;
  if (row >= rows_each || first_row + row >= height) return;
  float totals[4] = {};
#pragma unroll
  for (int warp = 0; warp < threads / 32; ++warp) {
    const Vector<float, 4> four = shared.sums[warp][row][thread % across];
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += four.at[i];
  }
  store_four(totals, bias, residual, out, static_cast<int64>(first_row + row) * width, column, width, true);
}
#endif
