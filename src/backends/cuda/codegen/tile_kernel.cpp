// The element-wise kernel for real transposes. A block takes a tile of two axes: `down` is contiguous in the operand
// and `across` in the result. Threads load vectors along the first into shared memory, and go on along the second.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen/generated.h"
#include "core/types.h"
#include "passes/layout.h"

namespace propfan::cuda {
namespace {

using ir::Expr;
using ir::Op;
using std::int64_t;

constexpr unsigned threads = 256;
/// Along a shorter axis, neighbouring threads share what they fetch without any help.
constexpr int64_t shortest_side = 12;
constexpr int64_t smallest_plane = 1024;
constexpr int64_t fewest_elements = 1 << 14;
/// Each takes 17 KiB of shared memory.
constexpr std::size_t most_staged = 2;

/// The result as a dense [outer, down, across].
struct Axes {
  Dim outer = 1;
  Dim down = 1;
  Dim across = 1;

  friend bool operator==(const Axes&, const Axes&) = default;
};

/// Where the elements of a value lie in the input that it is mostly made from.
std::optional<passes::Layout> layout_in_input(Expr value) {
  ir::Exprs chain;
  while (!value.is(Op::Input)) {
    const auto operand = std::ranges::find_if(value->inputs, [](Expr x) { return !x.is(Op::Broadcast); });
    if (operand == value->inputs.end()) return std::nullopt;
    // A Window with no channels stands for a Reduce of a transposed tensor, whose order this Transpose restores.
    if (value.is(Op::Window) && value.dim(-1) == 1) return std::nullopt;
    if (value.is(Op::Concat) || value.is(Op::Pad) || value.is(Op::Window) || value.is(Op::Gather)) break;
    if (!value.is(Op::Map)) chain.push_back(value);
    value = *operand;
  }
  passes::Layout layout = passes::Layout::dense(value.shape());
  for (auto step = chain.rbegin(); step != chain.rend(); ++step) {
    if (!layout.follow(*step->node)) return std::nullopt;
  }
  return layout;
}

std::optional<Axes> axes_of(Expr transposed) {
  const std::optional<passes::Layout> layout = layout_in_input(transposed);
  if (!layout) return std::nullopt;
  const passes::Layout::Runs runs = layout->merged_runs();
  const auto down = std::ranges::find(runs, Dim(1), &passes::Layout::Run::stride);
  if (down == runs.end() || down + 1 == runs.end()) return std::nullopt;
  Axes axes{.down = down->size};
  for (auto run = runs.begin(); run != down; ++run) axes.outer = axes.outer * run->size;
  for (auto run = down + 1; run != runs.end(); ++run) axes.across = axes.across * run->size;
  return axes;
}

/// The Transposes that are read only at the positions of the result: through nothing but Maps and Reshapes.
ir::Exprs transposes_in_order(const ir::Graph& body) {
  std::vector<bool> is_read_elsewhere(body.nodes().size());
  ir::Exprs found;
  for (auto place = body.nodes().rbegin(); place != body.nodes().rend(); ++place) {
    const ir::Node& node = **place;
    if (node.op == Op::Transpose && !is_read_elsewhere[node.id]) found.push_back(node.result());
    if (!is_read_elsewhere[node.id] && (node.op == Op::Map || node.op == Op::Reshape)) continue;
    for (const Expr input : node.inputs) is_read_elsewhere[input->id] = true;
  }
  return found;
}

class TileWriter {
 public:
  TileWriter(const Site& site, const Axes& axes, ir::Exprs staged)
      : site_(site), axes_(axes), staged_(std::move(staged)), writer_(site.session, code_, site.node) {
    const auto side = [&](const Dim& size) {
      return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size.evaluate(site.typical))));
    };
    const int64_t elements = product(writer_.result().shape()).evaluate(site.typical);
    const int64_t area = elements < 4096L * 4 * site.session.gpu.multiprocessors ? 2048 : 4096;
    wide_ = std::min<int64_t>(side(axes.across), std::max<int64_t>(64, area / side(axes.down)));
    high_ = area / wide_;
  }

  Generated write() {
    const Dims tiles = {axes_.outer, ceil_div(axes_.down, high_), ceil_div(axes_.across, wide_)};
    corner_ = split_position(code_.block(product(tiles)), tiles);
    thread_ = code_.thread(threads);
    for (std::size_t i = 0; i < staged_.size(); ++i) stage(i);
    code_.line("__syncthreads();");

    const int width = vector_width(site_, axes_.across);
    const std::vector<Piece> pieces = pieces_of(1, width);
    const Dims& shape = writer_.result().shape();
    // The stores come last, since the compiler moves no load above one.
    for (const Piece& piece : pieces) {
      fix_staged(piece, width);
      writer_.values(writer_.result(), consecutive_lanes(piece.first, width, shape));
    }
    for (const Piece& piece : pieces) {
      fix_staged(piece, width);
      writer_.store_results(piece.first, consecutive_lanes(piece.first, width, shape), piece.is_real);
    }
    return {{finish_kernel(code_, "tiles", threads, product(tiles))}};
  }

 private:
  /// A thread's vector.
  struct Piece {
    Index first;    // its position in the result; past an edge, that of the last vector before it
    Index in_tile;  // its place in shared memory
    Condition is_real;
  };

  /// An odd pitch spreads a column over the banks.
  [[nodiscard]] int64_t pitch() const { return wide_ + 1; }

  /// For vectors that are `high` by `wide`, one of which is 1. Adjacent threads go the way of the vectors.
  std::vector<Piece> pieces_of(int64_t high, int64_t wide, bool go_down = false) {
    std::vector<Piece> pieces;
    const int64_t rows = high_ / high;
    const int64_t columns = wide_ / wide;
    for (int64_t first = 0; first < rows * columns; first += threads) {
      const auto [slow, fast] = divide(thread_ + first, go_down ? rows : columns);
      const Index in_rows = go_down ? fast : slow;
      const Index in_columns = go_down ? slow : fast;
      const Index row = corner_[1] * rows + in_rows;
      const Index column = corner_[2] * columns + in_columns;
      const Dim row_count = floor_div(axes_.down, high);
      const Dim column_count = floor_div(axes_.across, wide);
      const Indices position = {corner_[0], code_.clamp(row, row_count) * high,
                                code_.clamp(column, column_count) * wide};
      pieces.push_back({join_position(position, {axes_.outer, axes_.down, axes_.across}),
                        in_rows * (high * pitch()) + in_columns * wide,
                        is_below(row, row_count) & is_below(column, column_count)});
    }
    return pieces;
  }

  void stage(std::size_t number) {
    const Expr value = staged_[number];
    const int width = vector_width(site_, axes_.down);
    code_.line(text("__shared__ {} tile{}[{}];", wide_name(value.element()), number, high_ * pitch()));
    std::vector<std::string> stores;
    for (const Piece& piece : pieces_of(width, 1, true)) {
      Lanes lanes;
      for (int lane = 0; lane < width; ++lane) {
        lanes.push_back({split_position(piece.first + axes_.across * lane, value.shape())});
      }
      const Names names = writer_.values(value, lanes);
      const std::string place = code_.index(piece.in_tile);
      for (int lane = 0; lane < width; ++lane) {
        stores.push_back(text("tile{}[{} + {}] = {};", number, place, lane * pitch(), names[lane]));
      }
    }
    for (const std::string& store : stores) code_.line(store);
  }

  void fix_staged(const Piece& piece, int width) {
    const std::string place = code_.index(piece.in_tile);
    for (std::size_t number = 0; number < staged_.size(); ++number) {
      Names names;
      for (int lane = 0; lane < width; ++lane) {
        names.push_back(code_.define("auto", text("tile{}[{} + {}]", number, place, lane)));
      }
      writer_.fix(staged_[number], std::move(names));
    }
  }

  const Site& site_;
  Axes axes_;
  ir::Exprs staged_;
  IndexWriter code_;
  ValueWriter writer_;
  int64_t high_ = 0;  // the tile's sides
  int64_t wide_ = 0;
  Indices corner_;  // the tile's number on each axis
  Index thread_;
};

}  // namespace

std::optional<Generated> generate_tile_kernel(const Site& site) {
  if (site.node.op != Op::Fused) return std::nullopt;
  if (product(site.node.type().shape).evaluate(site.typical) < fewest_elements) return std::nullopt;
  std::optional<Axes> chosen;
  ir::Exprs staged;
  for (const Expr transposed : transposes_in_order(*site.node.graphs[0])) {
    const std::optional<Axes> axes = axes_of(transposed);
    if (!axes || size_of(transposed.element()) > 4 || (chosen && axes != chosen)) continue;
    const int64_t down = axes->down.evaluate(site.typical);
    const int64_t across = axes->across.evaluate(site.typical);
    if (std::min(down, across) < shortest_side || down * across < smallest_plane) continue;
    chosen = axes;
    if (staged.size() < most_staged) staged.push_back(transposed);
  }
  if (!chosen) return std::nullopt;
  return TileWriter(site, *chosen, std::move(staged)).write();
}

}  // namespace propfan::cuda
