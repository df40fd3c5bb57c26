// Chooses how finely to cut the rows of a product.
#include "backends/cpu/tiling.h"

namespace propfan::cpu {

Tiling::Tiling(int threads, Index batches, const Axes& rows, Index panels)
    : threads_(threads),
      batches_(batches),
      row_axes_(collapse(rows)),
      rows_(count_of(rows)),
      panels_(panels),
      bands_(divide_up(rows_, most_rows)) {
  // Parts of bands may share out better among the threads. Each costs about half a tile of overhead.
  const Index tiles = divide_up(rows_, tile_rows);
  const auto cost = [&](Index parts) {
    const Index turns = divide_up(task_count(parts), threads_);
    return static_cast<double>(turns) * (static_cast<double>(tiles) / static_cast<double>(bands_ * parts) + 0.5);
  };
  for (Index parts = 2; parts <= std::min<Index>(tiles / bands_, threads_); ++parts) {
    if (cost(parts) < 0.97 * cost(parts_)) parts_ = parts;
  }
}

Tiling::Task Tiling::locate(Index number) const {
  const Index part = number / parts_ / panels_ % bands_ * parts_ + number % parts_;
  const Index tiles = divide_up(rows_, tile_rows);
  const Index first_row = tiles * part / (bands_ * parts_) * tile_rows;
  const Index end_row = std::min(tiles * (part + 1) / (bands_ * parts_) * tile_rows, rows_);
  const Index batch = number / parts_ / panels_ / bands_;
  return {.batch = batch,
          .panel = number / parts_ % panels_,
          .first_row = first_row,
          .row_count = end_row - first_row,
          .piece = (batch * bands_ * parts_) + part};
}

}  // namespace propfan::cpu
