// How a batch of matrix products is cut into tasks for the threads: some rows times one panel of columns each.
#pragma once

#include "backends/cpu/strided.h"

namespace propfan::cpu {

class Tiling {
 public:
  /// A band of so many rows, a block of a panel and the next block fit the second cache level together.
  static constexpr Index most_rows = 44 * tile_rows;

  struct Task {
    Index batch;
    Index panel;
    Index first_row;
    Index row_count;
    Index piece;  // the same for the tasks that differ only in their panel
  };

  /// `rows` says where each row of the left operand starts.
  Tiling(int threads, Index batches, const Axes& rows, Index panels);

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] Index panels() const { return panels_; }
  [[nodiscard]] Index pieces() const { return batches_ * bands_ * parts_; }
  [[nodiscard]] bool has_band_for_each_thread() const { return batches_ * bands_ >= threads_; }

  /// Calls `function(task, slot)` for each task.
  template <class Function>
  void run(const Function& function) const {
    parallel_for(threads_, task_count(parts_), [&](Index number, int slot) { function(locate(number), slot); });
  }

  template <class T>
  std::span<const T* const> find_rows(const Task& task, const T* left, std::array<const T*, most_rows>& rows) const {
    std::size_t count = 0;
    const Index stride = row_axes_.back().stride;
    for_each_stretch(row_axes_, task.first_row, task.row_count, [&](Index offset, Index length) {
      const T** const to = rows.data() + std::exchange(count, count + length);
      const T* const first = left + offset;
      for (Index row = 0, step = stride; row < length; ++row) to[row] = first + row * step;
    });
    return std::span(rows).first(count);
  }

 private:
  [[nodiscard]] Index task_count(Index parts) const { return batches_ * bands_ * panels_ * parts; }
  [[nodiscard]] Task locate(Index number) const;

  int threads_;
  Index batches_;
  Axes row_axes_;
  Index rows_;
  Index panels_;
  Index bands_;      // of rows; a thread takes one through many panels
  Index parts_ = 1;  // of each band
};

}  // namespace propfan::cpu
