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
  }

  Generated write() {
    const unsigned threads = std::max(group_, 128U);
    const Dim rows = product(row_shape_);
    const unsigned rows_per_block = threads / group_;
    const Dim blocks = ceil_div(rows, rows_per_block);
    const auto [row_in_block, member] = divide(code_.thread(threads), group_);
    const Index own_row = code_.block(blocks) * rows_per_block + row_in_block;
    // Threads past the last row repeat it, since all must take part in the shuffles.
    const Index row = code_.clamp(own_row, rows);
    const Condition is_real = is_below(own_row, rows);
    member_ = member;
    row_position_ = split_position(row, row_shape_);

    for (const Reductions& pass : passes_) reduce(pass);
    const ir::Expr result = writer_.result();
    if (is_full()) {
      each_vector([&](const Index& column, const Lanes& lanes) {
        const Index first = times_size(row, columns_) + column;
        const Condition& guard = lanes[0].guard;
        writer_.store_results(first, is_reshaped() ? consecutive_lanes(first, width_, result.shape(), guard) : lanes,
                              is_real & guard);
      });
    } else {
      const Names value = writer_.values(result, {{split_position(row, result.shape())}});
      writer_.store(row, value, is_real & is_below(member_, 1));
    }
    return {{finish_kernel(code_, "rows", threads, blocks)}};
  }

 private:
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
  void each_vector(const std::function<void(const Index& column, const Lanes& lanes)>& visit) {
    const auto at = [&](const Index& vector, const Condition& guard) {
      Lanes lanes = consecutive_lanes(vector * width_, width_, column_shape_, guard);
      for (Lane& lane : lanes) lane.position.insert(lane.position.begin(), row_position_.begin(), row_position_.end());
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

  void reduce(const Reductions& pass) {
    const auto combiner_of = [](const ir::Node* node) {
      return combiner(node->attributes.text("op"), node->type().element);
    };
    Names totals;
    for (const ir::Node* reduction : pass) {
      const DataType type = reduction->type().element;
      totals.push_back(code_.declare(wide_name(type), identity(reduction->attributes.text("op"), type)));
    }
    each_vector([&](const Index&, const Lanes& lanes) {
      for (std::size_t k = 0; k < pass.size(); ++k) {
        const std::string combine = combiner_of(pass[k]);
        // As a tree, which is quicker and rounds less.
        Names parts = writer_.values(pass[k]->inputs[0], lanes);
        for (std::size_t half = parts.size() / 2; half > 0; half /= 2) {
          for (std::size_t i = 0; i < half; ++i) parts[i] = text("{}({}, {})", combine, parts[i], parts[i + half]);
        }
        const std::string wanted = code_.holds(lanes[0].guard);
        code_.line(text("if ({0}) {1} = {2}({1}, {3});", wanted, totals[k], combine, parts[0]));
      }
    });
    for (std::size_t k = 0; k < pass.size(); ++k) {
      code_.line(text("{0} = reduce_across<{1}>({0}, [](auto a, auto b) {{ return {2}(a, b); }});", totals[k], group_,
                      combiner_of(pass[k])));
      writer_.fix(pass[k]->result(), {finish_reduction(code_, *pass[k], totals[k], columns_)});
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
  Indices row_position_;
};

}  // namespace

Generated generate_row_kernel(const Site& site) { return RowWriter(site).write(); }

}  // namespace propfan::cuda
