// A task is some rows times one panel. Every sum runs through the depth in order whatever the blocks are, so the
// result does not depend on the number of threads.
#include "backends/cpu/product.h"

namespace propfan::cpu {
namespace {

/// A band of rows, a block of a panel and the next block fit the second cache level together.
constexpr Index most_rows = 44 * tile_rows;
constexpr Index most_depth = 512;

}  // namespace

Packed pack_right(const Resources& resources, const float* data, const RightOperand& right) {
  const Routines& simd = resources.simd;
  const Index depth = right.depth.size;
  const Index columns = right.columns.size;
  const Index batches = count_of(right.batch);
  const Index batch_floats = depth * round_up(columns, simd.lanes);
  const Index panels = divide_up(columns, simd.panel_width);
  const std::string form =
      text("panels {} {} {} {} {}", batches, depth, right.depth.stride, columns, right.columns.stride);
  return resources.weights.get(data, form, batches * batch_floats, [&](float* packed) {
    const Split split(resources, batches * panels, static_cast<double>(depth * simd.panel_width));
    split.run([&](Index begin, Index end, int /*slot*/) {
      for (Index item = begin; item < end; ++item) {
        const Index batch = item / panels;
        const Index column = item % panels * simd.panel_width;
        simd.pack_panel(data + offset_of(right.batch, batch) + column * right.columns.stride, right.depth.stride,
                        right.columns.stride, depth, std::min(simd.panel_width, columns - column),
                        packed + batch * batch_floats + column * depth);
      }
    });
  });
}

Product::Product(const Resources& resources, ProductLayout layout, const float* packed)
    : simd_(resources.simd),
      layout_(std::move(layout)),
      packed_(packed),
      batches_(count_of(layout_.left_batch)),
      rows_(count_of(layout_.left_rows)),
      panels_(divide_up(layout_.right.columns.size, simd_.panel_width)) {
  layout_.left_rows = collapse(layout_.left_rows);
  // Reading the right operand costs as much as a few rows, and writing the result as much as some depth.
  const double vectors = static_cast<double>(batches_ * (rows_ + 4)) *
                         static_cast<double>(layout_.right.depth.size + 16) *
                         static_cast<double>(divide_up(layout_.right.columns.size, simd_.lanes));
  threads_ = resources.threads_for(vectors / 6);
  cut_depth();
  cut_rows();
}

void Product::cut_depth() {
  const Index depth = layout_.right.depth.size;

  const Index size = round_up(divide_up(depth, std::max<Index>(divide_up(depth, most_depth), 1)), line_floats);
  panel_floats_ = size * simd_.panel_width;
  blocks_.emplace_back();
  for (Run run : layout_.left_runs) {
    while (run.length > 0) {
      if (blocks_.back().depth == size) blocks_.push_back({blocks_.back().first + size, 0, {}});
      Block& block = blocks_.back();
      const Index length = std::min(run.length, size - block.depth);
      if (!block.runs.empty() && block.runs.back().offset + block.runs.back().length == run.offset) {
        block.runs.back().length += length;
      } else {
        block.runs.push_back({run.offset, length});
      }
      block.depth += length;
      run = {run.offset + length, run.length - length};
    }
  }
}

void Product::cut_rows() {
  bands_ = divide_up(rows_, most_rows);
  // Parts of bands may share out better among the threads. Each costs about half a tile of overhead.
  const Index tiles = divide_up(rows_, tile_rows);
  const auto cost = [&](Index parts) {
    const Index turns = divide_up(batches_ * bands_ * panels_ * parts, threads_);
    return static_cast<double>(turns) * (static_cast<double>(tiles) / static_cast<double>(bands_ * parts) + 0.5);
  };
  for (Index parts = 2; parts <= std::min<Index>(tiles / bands_, threads_); ++parts) {
    if (cost(parts) < 0.97 * cost(parts_)) parts_ = parts;
  }
}

void Product::run(const float* left, const float* right, const Destination& to, float* workspace) const {
  parallel_for(threads_, batches_ * bands_ * panels_ * parts_, [&](Index task, int slot) {
    run_task(task, left, right, to, packed_ != nullptr ? nullptr : workspace + slot * panel_floats_);
  });
}

void Product::run_task(Index task, const float* left, const float* right, const Destination& to, float* scratch) const {
  const auto& [right_batch, depth, columns] = layout_.right;
  const Index column = task / parts_ % panels_ * simd_.panel_width;
  const Index part = task / parts_ / panels_ % bands_ * parts_ + task % parts_;
  const Index batch = task / parts_ / panels_ / bands_;
  const Index tiles = divide_up(rows_, tile_rows);
  const Index first_row = tiles * part / (bands_ * parts_) * tile_rows;
  const Index end_row = std::min(tiles * (part + 1) / (bands_ * parts_) * tile_rows, rows_);

  std::array<const float*, most_rows> rows;
  std::size_t row_count = 0;
  left += offset_of(layout_.left_batch, batch);
  for_each_stretch(layout_.left_rows, first_row, end_row - first_row, [&](Index offset, Index length) {
    const Index stride = layout_.left_rows.back().stride;
    for (Index row = 0; row < length; ++row) rows[row_count++] = left + offset + row * stride;
  });

  PanelProduct product{
      .rows = std::span(rows).first(row_count),
      .columns = std::min(simd_.panel_width, columns.size - column),
      .to = to.at(batch * layout_.result_batch_stride + first_row * layout_.result_row_stride, column),
      .stride = layout_.result_row_stride,
  };
  if (to.bias != nullptr) product.to.bias += batch * layout_.bias_batch_stride;
  const Index width = round_up(product.columns, simd_.lanes);
  const Index batch_floats = depth.size * round_up(columns.size, simd_.lanes);
  for (const Block& block : blocks_) {
    if (packed_ != nullptr) {
      // The next block, or the next task's first, follows this one in memory.
      const float* panels = packed_ + batch * batch_floats;
      const Index start = column * depth.size + block.first * width;
      const Index next = (start + block.depth * width) % std::max<Index>(batch_floats, 1);
      product.panel = panels + start;
      product.upcoming = std::span(panels + next, std::min(panel_floats_, batch_floats - next));
    } else {
      simd_.pack_panel(right + offset_of(right_batch, batch) + block.first * depth.stride + column * columns.stride,
                       depth.stride, columns.stride, block.depth, product.columns, scratch);
      product.panel = scratch;
    }
    product.runs = block.runs;
    product.resumes = &block != &blocks_.front();
    product.finishes = &block == &blocks_.back();
    simd_.multiply(product);
  }
}

}  // namespace propfan::cpu
