// Kernels that reduce rows and go on with the results, such as norms and softmax.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen/generated.h"

namespace propfan::cuda {
namespace {

using Reductions = std::vector<const ir::Node*>;

/// A region's Reduce nodes, each in the first pass over the row after those of the ones that it reads.
std::vector<Reductions> passes_of(const ir::Node& region) {
  std::vector<Reductions> passes;
  std::vector<std::size_t> needed;  // by node id: how many passes its value takes
  for (const ir::Node* node : region.graphs[0]->nodes()) {
    std::size_t count = 0;
    for (const ir::Expr input : node->inputs) count = std::max(count, needed[input->id]);
    if (node->op == ir::Op::Reduce) {
      passes.resize(std::max(passes.size(), count + 1));
      passes[count++].push_back(node);
    }
    needed.push_back(count);
  }
  return passes;
}

class RowWriter {
 public:
  explicit RowWriter(const Site& site)
      : writer_(site.session, code_, site.node),
        passes_(passes_of(site.node)),
        shape_(passes_[0][0]->inputs[0].shape()) {
    const auto split = shape_.begin() + passes_[0][0]->attributes.ints("axes").at(0);
    row_shape_.assign(shape_.begin(), split);
    column_shape_.assign(split, shape_.end());
    columns_ = product(column_shape_);
    width_ = vector_width(site, columns_);
    vectors_ = floor_div(columns_, width_);
    choose_group(vectors_.evaluate(site.typical), product(row_shape_).evaluate(site.typical), site.session.gpu);
    choose_turns(site);
  }

  Generated write() {
    const unsigned threads = std::max(group_, 128U);
    const Dim rows = product(row_shape_);
    const std::int64_t groups = threads / group_;
    const Dim blocks = ceil_div(rows, groups * turns_);
    const auto [group, member] = divide(code_.thread(threads), group_);
    member_ = member;
    const Index first_row = code_.block(blocks) * (groups * turns_) + group;
    for (std::int64_t turn = 0; turn < turns_; ++turn) {
      const Index own = first_row + groups * turn;
      // Threads past the last row repeat it, since all must take part in the shuffles.
      const Index number = code_.clamp(own, rows);
      rows_.push_back(
          {.number = number, .position = split_position(number, row_shape_), .is_real = is_below(own, rows)});
    }
    for (const Reductions& pass : passes_) reduce(pass);
    for (const Row& row : rows_) store(row);
    return {{finish_kernel(code_, "rows", threads, blocks)}};
  }

 private:
  struct Row {
    Index number;
    Indices position;
    Condition is_real;
    std::vector<std::pair<ir::Expr, std::string>> totals = {};  // of the passes so far
  };

  void store(const Row& row) {
    const ir::Expr result = writer_.result();
    if (!is_full()) {
      fix_totals(row);
      const Names value = writer_.values(result, {{split_position(row.number, result.shape())}});
      return writer_.store(row.number, value, row.is_real & is_below(member_, 1));
    }
    each_vector(row, [&](const Index& column, const Lanes& lanes) {
      const Index first = times_size(row.number, columns_) + column;
      const Condition& guard = lanes[0].guard;
      writer_.store_results(first, is_reshaped() ? consecutive_lanes(first, width_, result.shape(), guard) : lanes,
                            row.is_real & guard);
    });
  }

  void fix_totals(const Row& row) {
    for (const auto& [value, name] : row.totals) writer_.fix(value, {name});
  }

  /// A norm's scale and bias are larger than its row. A warp that takes two rows loads them only once, and has more to
  /// do while it waits for its shuffles.
  void choose_turns(const Site& site) {
    const auto is_by_column = [&](ir::Expr x) { return x.is(ir::Op::Constant) && product(x.shape()) == columns_; };
    const std::int64_t threads = product(row_shape_).evaluate(site.typical) * group_;
    const bool is_plenty = threads >= 512L * site.session.gpu.multiprocessors;
    if (is_resident_ && group_ <= 32 && is_plenty && std::ranges::count_if(site.node.inputs, is_by_column) >= 2)
      turns_ = 2;
  }

  [[nodiscard]] bool is_full() const { return product(writer_.result().shape()) == product(shape_); }
  [[nodiscard]] bool is_reshaped() const { return is_full() && writer_.result().shape() != shape_; }

  /// Up to a warp shares a row through shuffles alone; a longer row takes a whole block.
  void choose_group(std::int64_t vectors, std::int64_t rows, const Gpu& gpu) {
    const std::int64_t most_each = 32 / width_;
    const bool is_small = rows * vectors < 512L * gpu.multiprocessors;
    std::int64_t each = is_small ? 1 : std::min<std::int64_t>(most_each, 4);
    // A loop keeps nothing in registers. With rows to spare, fewer threads spend less on combining their totals.
    if (!is_small && !vectors_.is_constant() && rows >= 8L * gpu.multiprocessors) each = std::max(each, most_each / 2);
    group_ = std::bit_ceil(static_cast<unsigned>(std::clamp<std::int64_t>(divide_up(vectors, each), 1, 1024)));
    if (group_ > 32 && vectors <= 32 * most_each) group_ = 32;
    if (group_ == 64) group_ = 128;
    if (!vectors_.is_constant()) group_ = std::max(group_, 32U);
    is_resident_ = vectors_.is_constant() && vectors <= group_ * most_each;
  }

  /// Visits this thread's vectors: unrolled, so that values are remembered from pass to pass, or in a loop.
  void each_vector(const Row& row, const std::function<void(const Index& column, const Lanes& lanes)>& visit) {
    fix_totals(row);
    const auto at = [&](const Index& vector, const Condition& guard) {
      Lanes lanes = consecutive_lanes(vector * width_, width_, column_shape_, guard);
      for (Lane& lane : lanes) lane.position.insert(lane.position.begin(), row.position.begin(), row.position.end());
      visit(vector * width_, lanes);
    };
    if (is_resident_) {
      for (std::int64_t first = 0; first < vectors_.constant(); first += group_) {
        const Index own = member_ + first;
        // A position that is known to stay in its row passes through a Reshape and back unchanged.
        at(is_reshaped() ? code_.clamp(own, vectors_) : own, is_below(own, vectors_));
      }
      return;
    }
    at(code_.open_loop(member_, vectors_, group_, 4), {});
    code_.close();
  }

  static std::string combiner_of(const ir::Node& node) {
    return combiner(node.attributes.text("op"), node.type().element);
  }

  /// This thread's share of each total.
  Names accumulate(const Row& row, const Reductions& pass) {
    Names totals;
    for (const ir::Node* reduction : pass) {
      const DataType type = reduction->type().element;
      totals.push_back(code_.declare(wide_name(type), identity(reduction->attributes.text("op"), type)));
    }
    each_vector(row, [&](const Index&, const Lanes& lanes) {
      for (std::size_t k = 0; k < pass.size(); ++k) {
        const std::string combine = combiner_of(*pass[k]);
        // As a tree, which is quicker and rounds less.
        Names parts = writer_.values(pass[k]->inputs[0], lanes);
        for (std::size_t half = parts.size() / 2; half > 0; half /= 2) {
          for (std::size_t i = 0; i < half; ++i) parts[i] = text("{}({}, {})", combine, parts[i], parts[i + half]);
        }
        const std::string wanted = code_.holds(lanes[0].guard);
        code_.line(text("if ({0}) {1} = {2}({1}, {3});", wanted, totals[k], combine, parts[0]));
      }
    });
    return totals;
  }

  void reduce(const Reductions& pass) {
    std::vector<Names> totals;
    for (const Row& row : rows_) totals.push_back(accumulate(row, pass));
    // The shuffles of all rows come before any mean's division, which has a branch.
    for (const Names& own : totals) {
      for (std::size_t k = 0; k < pass.size(); ++k) {
        code_.line(text("{0} = reduce_across<{1}>({0}, [](auto a, auto b) {{ return {2}(a, b); }});", own[k], group_,
                        combiner_of(*pass[k])));
      }
    }
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      for (std::size_t k = 0; k < pass.size(); ++k) {
        rows_[i].totals.emplace_back(pass[k]->result(), finish_reduction(code_, *pass[k], totals[i][k], columns_));
      }
    }
  }

  IndexWriter code_;
  ValueWriter writer_;
  std::vector<Reductions> passes_;
  Dims shape_;
  Dims row_shape_;
  Dims column_shape_;
  Dim columns_;
  Dim vectors_;
  int width_ = 1;
  unsigned group_ = 32;  // threads for one row
  bool is_resident_ = false;
  Index member_;  // the thread's place in its group
  std::int64_t turns_ = 1;
  std::vector<Row> rows_;  // one for each turn
};

}  // namespace

Generated generate_row_kernel(const Site& site) { return RowWriter(site).write(); }

}  // namespace propfan::cuda
