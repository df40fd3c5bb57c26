// A batch of matrix products, cut into blocks that fit the caches and tasks for the threads. MatMul and Conv are both
// this: they differ in where the rows of the left operand lie.
#pragma once

#include <limits>

#include "backends/cpu/panels.h"
#include "backends/cpu/rest.h"
#include "backends/cpu/tiling.h"

namespace propfan::cpu {

struct ProductLayout {
  static constexpr Index skipped = std::numeric_limits<Index>::min();

  Axes left_batch;
  Axes left_rows;
  std::vector<Run> left_runs;  // their lengths add up to the depth; one with the offset `skipped` is left out
  /// For windows that reach into padding which is not stored: for each of the last axes of `left_rows` and each place
  /// along it, the taps that then lie outside, as bits.
  std::vector<std::vector<std::uint64_t>> outside_taps = {};
  RightOperand right;
  Index result_batch_stride = 0;
  Index result_row_stride = 0;
  Index bias_batch_stride = 0;
  /// Another packed operand like `right`, whose columns follow in the result and in the bias.
  Panels second_half = {};
  /// For a right operand that is not stored as floats: writes that part of it as Routines::pack_panel would. `first`
  /// is a multiple of 16 if the left operand has one run.
  std::function<void(Index first, Index depth, Index column, Index columns, float* to)> make_panel = {};
};

class Product {
 public:
  /// With no `packed` operand, each task packs the part that it needs.
  Product(const Resources& resources, ProductLayout layout, Panels packed);

  [[nodiscard]] Index workspace_floats() const { return tiling_.threads() * scratch_floats_; }
  /// Whether whole rows are done one band after another, and the threads would share what follows them evenly.
  [[nodiscard]] bool has_bands() const;
  /// Only one that `has_bands` takes a `finish`.
  void run(const float* left, const float* right, const Destination& to, float* workspace,
           const Finish& finish = {}) const;

 private:
  /// A range of the depth that is summed in one visit to a tile.
  struct Block {
    Index first = 0;
    Index depth = 0;
    std::vector<Run> runs;
  };

  [[nodiscard]] Index result_offset(const Tiling::Task& task) const;
  void find_outside_taps(const Tiling::Task& task, std::uint64_t* to) const;
  void run_task(const Tiling::Task& task, const float* left, const float* right, const Destination& to,
                float* scratch) const;

  const Routines& simd_;
  ProductLayout layout_;
  Panels packed_;
  std::vector<Block> blocks_;
  Index task_columns_;
  Tiling tiling_;
  Index panel_floats_ = 0;
  Index scratch_floats_ = 0;  // for each thread
  std::vector<float> zeros_;  // for the longest run in the padding
};

}  // namespace propfan::cpu
