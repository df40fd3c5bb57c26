// Counts registers and shared memory. The cycles are fitted to an H100, and scaled by the GPU's rates of arithmetic.
#include "backends/cuda/tactics/teams.h"

#include <algorithm>

#include "backends/cuda/driver/kernel_launch.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

constexpr int64_t warps = Team::threads / 32;

/// The larger of the time in which the instructions are issued, and that of one chain of them.
double multiplying_cycles(const ProductShare& share, const Team& team, int64_t rows) {
  const auto tiles = static_cast<double>(share.tiles);
  const auto chunks = static_cast<double>(share.chunks);
  const double blocks = tiles * chunks * team.slowness;
  const double each = team.tensor_cores ? std::max((26 * blocks) + (10 * tiles), 33 * chunks)
                                        : std::max((17 * blocks) + (14 * tiles), 20 * chunks);
  const int64_t turns = team.tensor_cores ? divide_up(rows, 8) : rows;
  return (static_cast<double>(turns) * each) + static_cast<double>(3 * share.gates * share.splits);
}

ProductShare share_product(int64_t gates, int64_t depth_pieces, const Team& team) {
  std::optional<ProductShare> best;
  const auto rank = [&](const ProductShare& share) {
    return std::pair(share.tiles * share.chunks, multiplying_cycles(share, team, 1));
  };
  for (int64_t splits = 1; splits <= warps; splits *= 2) {
    ProductShare share{gates, divide_up(gates * team.units, 16 * warps / splits), divide_up(depth_pieces, 4 * splits),
                       splits};
    // Half a turn of the banks lies between neighbouring rows.
    share.stride = round_up(std::max(4 * splits * share.chunks, team.row_pieces) + 4, 8) - 4;
    if (!best || rank(share) < rank(*best)) best = share;
  }
  return *best;
}

void lay_out(Team& team) {
  const int64_t rows = team.tensor_cores ? round_up(team.most_rows, 8) : team.most_rows;
  team.shared_pieces = 0;
  for (ProductShare& share : team.products) {
    const int64_t sums = share.splits * (warps / share.splits * share.tiles * 4 + 1);
    share.start = team.shared_pieces;
    team.shared_pieces += 1 + (team.kind == Team::Kind::cluster ? 2 : 1) * rows * (share.stride + sums);
  }
}

/// Fills in the rest of a team with a kind, blocks, units and cells, and says whether it fits.
bool complete(Team& team, const ir::Recurrence& recurrence, int64_t per_piece, const Gpu& gpu) {
  // On an H100 and later, mma.sync reaches about 1280 multiply-adds in a cycle.
  team.slowness = team.tensor_cores ? std::max(1280.0 / gpu.float16_rate, 1.0) : 128.0 / gpu.float32_rate;
  team.row_pieces = team.blocks * team.units / per_piece;
  int64_t registers = team.cells * static_cast<int64_t>(recurrence.step.inputs().size()) * 2;
  for (std::size_t product = 0; product < recurrence.products.size(); ++product) {
    team.products.push_back(share_product(recurrence.gates(product), divide_up(recurrence.hidden, per_piece), team));
    registers += 8 * team.products.back().tiles * team.products.back().chunks;
  }
  // A cluster lies within one group of 16 or 18 multiprocessors.
  team.at_once = team.kind == Team::Kind::cluster ? gpu.multiprocessors / 18 * (16 / team.blocks)
                                                  : gpu.multiprocessors / team.blocks;
  if (registers > 192 || team.at_once == 0) return false;
  const int64_t least_rows = team.cells == 1 ? 1 : Team::threads * team.cells / 2 / team.units + 1;
  for (team.most_rows = Team::threads * team.cells / team.units; team.most_rows >= least_rows; --team.most_rows) {
    lay_out(team);
    if (16 * team.shared_pieces <= gpu.shared_bytes) return true;
  }
  return false;
}

}  // namespace

int64_t Team::rows_for(int64_t batch, int64_t chains) const {
  const int64_t waves = divide_up(chains * divide_up(batch, most_rows), at_once);
  return std::min(divide_up(batch, waves * at_once / chains), most_rows);
}

double Team::estimate_cycles(int64_t batch, int64_t chains) const {
  const int64_t rows = rows_for(batch, chains);
  const auto pieces = static_cast<double>(rows * row_pieces);
  const double exchanging = kind == Kind::block ? 150 : kind == Kind::cluster ? 500 + pieces : 1500 + pieces;
  double cycles = 250 + 130 * static_cast<double>(divide_up(rows * units, 128));
  for (const ProductShare& share : products) cycles += exchanging + multiplying_cycles(share, *this, rows);
  return cycles * static_cast<double>(divide_up(chains * divide_up(batch, rows), at_once));
}

std::vector<Team> find_teams(const ir::Recurrence& recurrence, const Gpu& gpu, Precision precision) {
  const DataType type = recurrence.products[0]->type().element;
  const auto has_type = [&](const ir::Node* product) { return product->type().element == type; };
  if (!std::ranges::all_of(recurrence.products, has_type)) return {};
  const int64_t per_piece = is_half(type) ? 8 : 4;
  std::vector<Team> teams;
  const auto try_team = [&](Team::Kind kind, int64_t blocks, int64_t units) {
    for (const bool tensor_cores : {false, true}) {
      if (tensor_cores != is_half(type) && !(tensor_cores && precision == Precision::tf32)) continue;
      if (tensor_cores && !gpu.multiplies(type)) continue;
      for (const int64_t cells : {1, 2, 4}) {
        Team team{kind, tensor_cores, blocks, units, cells};
        if (complete(team, recurrence, per_piece, gpu)) teams.push_back(std::move(team));
      }
    }
  };
  for (int64_t blocks = 1; blocks <= gpu.multiprocessors; ++blocks) {
    const int64_t units = round_up(divide_up(recurrence.hidden, blocks), per_piece);
    if (divide_up(recurrence.hidden, units) != blocks) continue;
    if (blocks > 1 && blocks <= gpu.largest_cluster) try_team(Team::Kind::cluster, blocks, units);
    try_team(blocks == 1 ? Team::Kind::block : Team::Kind::grid, blocks, units);
  }
  return teams;
}

}  // namespace propfan::cuda
