// 3x3 convolution by Winograd's minimal filtering. The input is cut into overlapping tiles and transformed; each place
// in a tile is then one matrix product over the channels, and a last transform gives the tile's results.
#include "backends/cpu/conv.h"
#include "backends/cpu/rest.h"
#include "backends/cpu/weights.h"
#include "backends/cpu/winograd_guard.h"
#include "passes/quantise/float_integer_products.h"

namespace propfan::cpu {
namespace {

constexpr Index cache_floats = 128 << 10;  // half of a usual second-level cache
constexpr Index most_places = 36;
constexpr Index most_tiles = 16 * tile_rows;  // in one block

const WinogradRoutines& transforms(const Routines& simd, Index size) { return simd.winograd[size / 2 - 1]; }

/// For each place in a tile, a packed matrix of input by output channels.
Packed transform_weights(const Resources& resources, ir::Expr weights, Index size) {
  const Routines& simd = resources.simd;
  const float* data = constant_floats(weights);
  const Index columns = weights.dim(0).constant();
  const Index depth = weights.dim(-1).constant();
  const Index place_floats = depth * round_up(columns, simd.lanes);
  const auto pack = [&](float* packed) {
    parallel_for(resources.threads, divide_up(columns, simd.panel_width), [&](Index panel, int /*slot*/) {
      const Index column = panel * simd.panel_width;
      const Index count = std::min(simd.panel_width, columns - column);
      const Index tap_floats = depth * round_up(count, simd.lanes);
      std::vector<float> taps(9 * tap_floats);
      simd.pack_panel(data + column * 9 * depth, 1, 9 * depth, 9 * depth, count, taps.data());
      transforms(simd, size).transform_weights(taps.data(), tap_floats, packed + column * depth, place_floats);
    });
  };
  return resources.weights.get(weights->attributes.tensor("value"), text("winograd {} {} {}", size, depth, columns),
                               (size + 2) * (size + 2) * place_floats, pack);
}

class WinogradLaunch final : public BandedLaunch {
 public:
  WinogradLaunch(const Resources& resources, const ir::Node& node, SymbolValues symbols, Index size,
                 const float* packed)
      : simd_(resources.simd),
        geometry_(node, symbols),
        activation_(find_activation(simd_, node)),
        weights_(constant_floats(node.input(1))),
        has_filler_taps_(has_filler_taps(node)),
        packed_(packed),
        size_(size),
        places_((size + 2) * (size + 2)),
        depth_(round_up(geometry_.input_channels, line_floats)),
        width_(round_up(geometry_.output_channels, line_floats)),
        tiles_down_(divide_up(geometry_.output[0], size)),
        tiles_across_(divide_up(geometry_.output[1], size)),
        tiles_(geometry_.batch * tiles_down_ * tiles_across_),
        threads_(
            resources.threads_for(static_cast<double>(tiles_ * places_) * static_cast<double>(depth_ * width_) / 100)),
        zeros_(depth_) {
    // Blocks are tall enough to pay for reading the weights, and else small enough to stay in a core's cache.
    const Index fitting = cache_floats / (places_ * (depth_ + width_)) / tile_rows * tile_rows;
    const Index height = std::clamp(fitting, 6 * tile_rows, most_tiles);
    const bool has_few_weights = places_ * depth_ * width_ <= 2 * cache_floats;
    private_blocks_ = tiles_ >= (has_few_weights ? tile_rows : height) * threads_;
    blocks_ = private_blocks_ ? round_up(divide_up(tiles_, height), threads_) : divide_up(tiles_, most_tiles);
    // The extra line keeps the places of a tile out of one cache set.
    input_stride_ = divide_up(tiles_, blocks_) * depth_ + line_floats;
    output_stride_ = divide_up(tiles_, blocks_) * width_ + line_floats;
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return (private_blocks_ ? threads_ : 1) * block_floats() * float_bytes;
  }

  void run_bands(const Arguments& arguments, const Finish& finish) const override {
    if (private_blocks_) {
      parallel_for(threads_, blocks_, [&](Index block, int slot) {
        run_block(1, block, arguments, workspace_floats(arguments) + slot * block_floats());
        if (finish) finish_block(1, block, arguments, finish, slot);
      });
    } else {
      for (Index block = 0; block < blocks_; ++block) {
        run_block(threads_, block, arguments, workspace_floats(arguments));
        if (finish) finish_block(threads_, block, arguments, finish, 0);
      }
    }
  }

 private:
  struct Corner {
    Index image;
    Index y;
    Index x;
  };

  [[nodiscard]] Index block_floats() const { return places_ * (input_stride_ + output_stride_); }
  [[nodiscard]] Corner corner_of(Index tile) const {
    return {tile / tiles_across_ / tiles_down_, tile / tiles_across_ % tiles_down_ * size_,
            tile % tiles_across_ * size_};
  }

  void run_block(int threads, Index block, const Arguments& arguments, float* inputs) const {
    const Index first = tiles_ * block / blocks_;
    const Index count = tiles_ * (block + 1) / blocks_ - first;
    float* outputs = inputs + places_ * input_stride_;
    const Destination to = destination(arguments, activation_);
    std::array<bool, most_tiles> is_done;
    parallel_for(threads, count, [&](Index tile, int /*slot*/) {
      is_done[tile] = start_tile(corner_of(first + tile), floats(arguments, 0), inputs + tile * depth_, to);
    });
    const Index panels = divide_up(geometry_.output_channels, simd_.panel_width);
    parallel_for(threads, places_ * panels, [&](Index task, int /*slot*/) {
      const Index place = task / panels;
      multiply(place, task % panels * simd_.panel_width, count, inputs + place * input_stride_,
               outputs + place * output_stride_);
    });
    parallel_for(threads, count, [&](Index tile, int /*slot*/) {
      if (!is_done[tile]) transform_output(corner_of(first + tile), outputs + tile * width_, to);
    });
  }

  /// Tells of the block's results, by its share of each line of pixels.
  void finish_block(int threads, Index block, const Arguments& arguments, const Finish& finish, int first_slot) const {
    const Index first = tiles_ * block / blocks_;
    const Index end = tiles_ * (block + 1) / blocks_;
    if (first == end) return;
    const Index top = first / tiles_across_;
    parallel_for(threads, (divide_up(end, tiles_across_) - top) * size_, [&](Index line, int slot) {
      const Index row = top + (line / size_);  // of tiles
      const Corner left = corner_of(std::max(first, row * tiles_across_));
      const Corner right = corner_of(std::min(end, (row + 1) * tiles_across_) - 1);
      if (line % size_ >= rows_inside(left)) return;
      finish(result_floats(arguments) + result_offset(left) + (line % size_ * row_stride()),
             (right.x + columns_inside(right) - left.x) * geometry_.output_channels, first_slot + slot);
    });
  }

  [[nodiscard]] Index row_stride() const { return geometry_.output[1] * geometry_.output_channels; }
  [[nodiscard]] Index result_offset(const Corner& corner) const {
    return (corner.image * geometry_.output[0] + corner.y) * row_stride() + corner.x * geometry_.output_channels;
  }
  [[nodiscard]] Index rows_inside(const Corner& corner) const {
    return std::min(size_, geometry_.output[0] - corner.y);
  }
  [[nodiscard]] Index columns_inside(const Corner& corner) const {
    return std::min(size_, geometry_.output[1] - corner.x);
  }

  /// Transforms the tile's input. If that holds an outlier, it computes the results another way, and returns true.
  bool start_tile(const Corner& corner, const float* input, float* transformed, const Destination& to) const {
    const Index height = geometry_.input[0];
    const Index width = geometry_.input[1];
    const Index channels = geometry_.input_channels;
    std::array<const float*, most_places> pixels;
    const float** pixel = pixels.data();
    const Index top = corner.y - geometry_.before[0];
    const Index left = corner.x - geometry_.before[1];
    for (Index y = top; y < top + size_ + 2; ++y) {
      for (Index x = left; x < left + size_ + 2; ++x) {
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        *pixel++ = inside ? input + ((corner.image * height + y) * width + x) * channels : zeros_.data();
      }
    }
    const TileEnergies bounds =
        transforms(simd_, size_).transform_input(pixels.data(), channels, transformed, input_stride_);
    const WinogradTile tile{pixels.data(),          channels,        size_, rows_inside(corner),
                            columns_inside(corner), has_filler_taps_};
    if (is_clearly_even(tile, bounds) || !has_outlier(simd_, tile)) return false;
    convolve_plainly(simd_, tile, weights_, geometry_.output_channels, to.at(result_offset(corner), 0), row_stride());
    return true;
  }

  void multiply(Index place, Index column, Index count, const float* inputs, float* outputs) const {
    std::array<const float*, most_tiles> rows;
    for (Index row = 0; row < count; ++row) rows[row] = inputs + row * depth_;
    const Run run{0, geometry_.input_channels};
    const Index columns = round_up(geometry_.output_channels, simd_.lanes);
    const Index total = places_ * run.length * columns;

    const Index width = std::min(simd_.panel_width, columns - column);
    const Index start = (place * columns + column) * run.length;
    const Index next = (start + width * run.length) % total;
    simd_.multiply({.rows = std::span(rows).first(count),
                    .runs = std::span(&run, 1),
                    .panel = packed_ + start,
                    .columns = width,
                    .to = {outputs + column},
                    .stride = width_,
                    .upcoming = std::span(packed_ + next, std::min(simd_.panel_width * run.length, total - next))});
  }

  void transform_output(const Corner& corner, const float* from, const Destination& to) const {
    const Index channels = geometry_.output_channels;
    transforms(simd_, size_)
        .transform_output(from, output_stride_, channels, to.at(result_offset(corner), 0), rows_inside(corner),
                          columns_inside(corner), row_stride(), channels);
  }

  const Routines& simd_;
  Geometry geometry_;
  Activation activation_;
  const float* weights_;
  bool has_filler_taps_;
  const float* packed_;
  Index size_;
  Index places_;
  Index depth_;  // the input and output channels, rounded up to whole cache lines
  Index width_;
  Index tiles_down_;
  Index tiles_across_;
  Index tiles_;
  int threads_;
  std::vector<float> zeros_;
  bool private_blocks_;  // whether each thread takes whole blocks, or all share each step of one
  Index blocks_;
  Index input_stride_;  // between the places of a tile
  Index output_stride_;
};

}  // namespace

bool suits_winograd(const ir::Node& node) {
  const ir::Expr weights = node.input(1);
  const ir::Ints ones = {1, 1};
  return !passes::has_plain_sums(node) && weights.is(ir::Op::Constant) && node.attributes.ints("strides") == ones &&
         node.attributes.ints("dilations") == ones && node.attributes.integer("groups") == 1 && weights.dim(1) == 3 &&
         weights.dim(2) == 3 && weights.dim(0).constant() >= 16 && weights.dim(3).constant() >= 16;
}

KernelPtr make_winograd(const Resources& resources, const ir::Node& node, Index size) {
  const Packed packed = transform_weights(resources, node.input(1), size);
  const auto plan = [&resources, &node, size, packed](SymbolValues symbols) -> LaunchPtr {
    return std::make_unique<WinogradLaunch>(resources, node, symbols, size, packed.get());
  };
  return make_kernel(text("winograd {0}x{0}", size), plan, true);
}

}  // namespace propfan::cpu
