// The ways to spread a Recurrence's weights over the registers of a team of blocks, and what each is likely to cost.
#pragma once

#include "backends/cuda/driver/gpu.h"
#include "ir/recurrence.h"
#include "propfan/options.h"

namespace propfan::cuda {

/// The arguments of a Product in kernels/recurrence.cuh.
struct ProductShare {
  std::int64_t gates = 0;
  std::int64_t tiles = 0;
  std::int64_t chunks = 0;
  std::int64_t splits = 0;
  std::int64_t stride = 0;
  std::int64_t start = 0;
};

struct Team {
  static constexpr std::int64_t threads = 256;
  /// Where its blocks exchange their operands.
  enum class Kind : std::uint8_t { block, cluster, grid };

  Kind kind = Kind::block;
  bool tensor_cores = false;
  std::int64_t blocks = 0;
  std::int64_t units = 0;  // of a block
  std::int64_t cells = 0;  // of a thread
  std::int64_t most_rows = 0;
  std::int64_t row_pieces = 0;  // of an operand, 16 bytes each
  std::int64_t shared_pieces = 0;
  std::int64_t at_once = 0;  // how many such teams the GPU can run
  double slowness = 1;       // of its multiplications, beside an H100's
  std::vector<ProductShare> products = {};

  /// How many rows each team takes.
  [[nodiscard]] std::int64_t rows_for(std::int64_t batch, std::int64_t chains) const;
  /// For one step of the whole batch.
  [[nodiscard]] double estimate_cycles(std::int64_t batch, std::int64_t chains) const;
};

/// Empty if the weights do not fit the GPU's registers.
std::vector<Team> find_teams(const ir::Recurrence& recurrence, const Gpu& gpu, Precision precision);

}  // namespace propfan::cuda
