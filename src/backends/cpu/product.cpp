// A task is some rows times one panel, or times all of a small matrix. Every sum runs through the depth in order
// whatever the blocks are, so the result does not depend on the number of threads.
#include "backends/cpu/product.h"

#include <atomic>
#include <ranges>

namespace propfan::cpu {
namespace {

/// A block stays in the second cache level. Each further one loads and stores the sums again.
constexpr Index most_block_floats = 32 << 10;
constexpr Index most_unpacked_depth = 512;

Index halves_of(const ProductLayout& layout) { return layout.second_half.memory ? 2 : 1; }

/// Whether the kernel reads float32 panels where they lie, and so needs no scratch.
bool is_ready(const ProductLayout& layout, const Panels& packed) {
  return packed.memory && !packed.is_narrow() && !layout.second_half.is_narrow();
}

/// Small weights stay in the cache while many rows go by, which are then read and written in the order of their memory.
Index choose_task_columns(const Routines& simd, const ProductLayout& layout, const Panels& packed) {
  constexpr Index least_rows = 16 * tile_rows;
  const auto& [batch, depth, columns] = layout.right;
  const bool is_one_block = depth.size <= most_block_floats / simd.panel_width &&
                            std::ranges::count(layout.left_runs, ProductLayout::skipped, &Run::offset) == 0;
  const bool is_small = depth.size * columns.size <= most_block_floats;
  return is_ready(layout, packed) && is_one_block && is_small && count_of(layout.left_rows) >= least_rows
             ? std::max(round_up(columns.size, simd.panel_width), simd.panel_width)
             : simd.panel_width;
}

Tiling cut_tasks(const Resources& resources, const ProductLayout& layout, Index task_columns) {
  const Index batches = count_of(layout.left_batch);
  const Index columns = layout.right.columns.size;
  // Reading the right operand costs as much as a few rows, and writing the result as much as some depth.
  const double vectors = static_cast<double>(halves_of(layout) * batches * (count_of(layout.left_rows) + 4)) *
                         static_cast<double>((layout.right.depth.size + 16) * divide_up(columns, resources.simd.lanes));
  return {resources.threads_for(vectors / 6), batches, layout.left_rows,
          halves_of(layout) * divide_up(columns, task_columns)};
}

}  // namespace

Product::Product(const Resources& resources, ProductLayout layout, Panels packed)
    : simd_(resources.simd),
      layout_(std::move(layout)),
      packed_(std::move(packed)),
      task_columns_(choose_task_columns(simd_, layout_, packed_)),
      tiling_(cut_tasks(resources, layout_, task_columns_)) {
  const Index depth = layout_.right.depth.size;
  const Index most_depth = packed_.memory ? most_block_floats / simd_.panel_width : most_unpacked_depth;
  const Index size = round_up(divide_up(depth, std::max<Index>(divide_up(depth, most_depth), 1)), line_floats);
  panel_floats_ = size * simd_.panel_width;
  scratch_floats_ = is_ready(layout_, packed_) ? 0 : panel_floats_;
  Index position = 0;
  for (Run run : layout_.left_runs) {
    if (run.offset == ProductLayout::skipped) position += std::exchange(run.length, 0);
    while (run.length > 0) {
      if (blocks_.empty() || blocks_.back().depth == size || blocks_.back().first + blocks_.back().depth != position) {
        blocks_.push_back({position, 0, {}});
      }
      Block& block = blocks_.back();
      const Index length = std::min(run.length, size - block.depth);
      block.runs.push_back({.offset = run.offset, .length = length, .tap = run.tap});
      block.depth += length;
      position += length;
      run.offset += length;
      run.length -= length;
    }
  }
  if (blocks_.empty()) blocks_.emplace_back();
  if (!layout_.outside_taps.empty()) zeros_.resize(layout_.left_runs[0].length);
}

bool Product::has_bands() const {
  return layout_.result_row_stride == halves_of(layout_) * layout_.right.columns.size &&
         tiling_.has_band_for_each_thread();
}

Index Product::result_offset(const Tiling::Task& task) const {
  return (task.batch * layout_.result_batch_stride) + (task.first_row * layout_.result_row_stride);
}

void Product::run(const float* left, const float* right, const Destination& to, float* workspace,
                  const Finish& finish) const {
  std::vector<std::atomic<Index>> done_panels(finish ? tiling_.pieces() : 0);
  tiling_.run([&](const Tiling::Task& task, int slot) {
    run_task(task, left, right, to, workspace + (slot * scratch_floats_));
    if (finish && ++done_panels[task.piece] == tiling_.panels())
      finish(to.data + result_offset(task), task.row_count * layout_.result_row_stride, slot);
  });
}

void Product::find_outside_taps(const Tiling::Task& task, std::uint64_t* to) const {
  const std::vector<std::uint64_t>& across = layout_.outside_taps.back();
  const Index width = std::ssize(across);
  for (Index done = 0, first = task.first_row % width; done < task.row_count; first = 0) {
    std::uint64_t of_line = 0;
    Index line = (task.first_row + done) / width;
    for (const std::vector<std::uint64_t>& axis : layout_.outside_taps | std::views::reverse | std::views::drop(1)) {
      of_line |= axis[line % std::ssize(axis)];
      line /= std::ssize(axis);
    }
    for (Index x = first; x < width && done < task.row_count; ++x) to[done++] = of_line | across[x];
  }
}

void Product::run_task(const Tiling::Task& task, const float* left, const float* right, const Destination& to,
                       float* scratch) const {
  const auto& [right_batch, depth, columns] = layout_.right;
  const Index half_panels = tiling_.panels() / halves_of(layout_);
  const bool is_second = task.panel >= half_panels;
  const Index column = (is_second ? task.panel - half_panels : task.panel) * task_columns_;
  const Index batch = task.batch;
  std::array<const float*, Tiling::most_rows> rows;
  PanelProduct product{
      .rows = tiling_.find_rows(task, left + offset_of(layout_.left_batch, batch), rows),
      .columns = std::min(task_columns_, columns.size - column),
      .to = to.at(result_offset(task), is_second ? columns.size + column : column),
      .stride = layout_.result_row_stride,
  };
  std::array<std::uint64_t, Tiling::most_rows> outside;
  if (!layout_.outside_taps.empty()) {
    find_outside_taps(task, outside.data());
    product.outside = outside.data();
    product.zeros = zeros_.data();
  }
  if (to.bias != nullptr) product.to.bias += batch * layout_.bias_batch_stride;
  const Index width = round_up(product.columns, simd_.lanes);
  const Index batch_floats = depth.size * round_up(columns.size, simd_.lanes);
  for (const Block& block : blocks_) {
    if (packed_.memory) {
      // The next block, or the next task's first, follows this one in memory.
      const Panels& panels = is_second ? layout_.second_half : packed_;
      const Index first = batch * batch_floats;
      const Index start = column * depth.size + block.first * width;
      const Index next = (start + block.depth * width) % std::max<Index>(batch_floats, 1);
      product.panel = panels.at(first + start);
      product.panel_type = panels.type;
      product.widened = scratch;
      product.upcoming = {panels.at(first + next), panels.at(first + std::min(next + panel_floats_, batch_floats))};
      if (panels.is_narrow() && width < simd_.panel_width) {
        simd_.find_widening(panels.type)(&product.panel, scratch, block.depth * width);
        product.panel = scratch;
        product.panel_type = DataType::float32;
      }
    } else if (layout_.make_panel) {
      layout_.make_panel(block.first, block.depth, column, product.columns, scratch);
      product.panel = scratch;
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
