// A warp of an attention kernel adds a bias to 8 queries by 8 keys at a time. In a table's rows those lie in 8 lines of
// the cache, which are served one by one. So a table that is read again and again is stored in tiles of 8 by 8.
#include <algorithm>
#include <map>

#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tactics/attention.h"
#include "eval/evaluate.h"
#include "ir/body.h"
#include "ir/product.h"
#include "passes/match.h"

namespace propfan::cuda {

using namespace ir;

namespace {

constexpr std::int64_t side = 8;
/// An attention's region has its core's inputs in these first places.
constexpr std::size_t core_inputs = 5;
constexpr std::size_t mask_input = 3;

/// `x` with other sizes in place of its last `count`.
Expr reshape_end(Expr x, std::size_t count, const Dims& sizes) {
  Dims shape = x.shape();
  shape.resize(shape.size() - count);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  return reshape(x, shape);
}

Expr in_tiles(Expr table) {
  const Dim down = ceil_div(table.dim(-2), side);
  const Dim across = ceil_div(table.dim(-1), side);
  Dims after(table.shape().size() - 2);
  after.insert(after.end(), {down * side - table.dim(-2), across * side - table.dim(-1)});
  return move_axis(reshape_end(pad(table, Dims(after.size()), after), 2, {down, side, across, side}), -3, -2);
}

Expr in_rows(Expr tiles, const Dim& queries, const Dim& keys) {
  const Expr bands = slice_axis(reshape_end(move_axis(tiles, -3, -2), 2, {tiles.dim(-3) * side}), -1, 0, keys);
  return slice_axis(reshape_end(bands, 3, {tiles.dim(-4) * side, keys}), -2, 0, queries);
}

/// The core of an attention on tensor cores whose heads each have their own bias, else null.
const Node* biased_core(const Node& node, const Gpu& gpu) {
  const Node* core = node.op == Op::Fused ? core_of(node) : &node;
  if (core == nullptr || core->op != Op::Attention || !suits_tensor_cores(*core, gpu)) return nullptr;
  const Expr mask = core->input(mask_input);
  return mask && std::ranges::count(std::span(mask.shape()).subspan(1), 1) == 0 ? core : nullptr;
}

class Tiler {
 public:
  explicit Tiler(const Gpu& gpu) : gpu_(gpu) {}

  Expr rewrite(Rewriter& rewriter, const Node& node) {
    const Node* core = biased_core(node, gpu_);
    if (core == nullptr) return {};
    const Dim& queries = core->input(mask_input).dim(2);
    const Dim& keys = core->input(mask_input).dim(3);
    std::vector<bool> is_table(std::max(node.inputs.size(), core_inputs));
    for (std::size_t i = core == &node ? mask_input : core_inputs; i < node.inputs.size(); ++i) {
      const Expr x = node.inputs[i];
      is_table[i] = x && x.rank() >= 2 && x.dim(-2) == queries && x.dim(-1) == keys &&
                    (passes::without_reshapes(x).is(Op::Constant) || attentions_reading(x, rewriter.uses()) > 1);
    }
    if (std::ranges::count(is_table, true) == 0) return {};

    BodyBuilder body(rewriter.graph());
    Exprs operands;
    for (std::size_t i = 0; i < core_inputs; ++i)
      operands.push_back(body.take(is_table[i] ? Expr{} : rewriter[node.input(i)]));
    operands.resize(is_table.size());
    for (std::size_t i = mask_input; i < operands.size(); ++i) {
      if (is_table[i]) {
        operands[i] = in_rows(body.take(tiled(rewriter, node.inputs[i])), queries, keys);
      } else if (i >= core_inputs) {
        operands[i] = body.take(rewriter[node.inputs[i]]);
      }
    }
    body.graph().current_sources = node.sources;
    const Expr result = core == &node ? body.graph().add(node.op, operands, node.attributes).result()
                                      : copy_body(*node.graphs[0], operands);
    return body.finish(Op::Fused, Attributes().set_text("form", "attention"), {result}).result();
  }

 private:
  [[nodiscard]] std::int64_t attentions_reading(Expr x, const Uses& uses) const {
    return std::ranges::count_if(uses.readers(*x.node),
                                 [&](const Node* reader) { return biased_core(*reader, gpu_) != nullptr; });
  }

  /// Whether an element-wise kernel makes it for attention alone, and so can store the tiles itself.
  [[nodiscard]] bool is_made_for_attention(Expr table, const Uses& uses) const {
    for (Expr x = table; x != passes::without_reshapes(table); x = x->input(0)) {
      if (!passes::only_reader(uses, x->input(0))) return false;
    }
    const Node& region = *passes::without_reshapes(table).node;
    return region.op == Op::Fused && region.attributes.text("form") == "element" && region.types.size() == 1 &&
           !uses.is_output(*table.node) && attentions_reading(table, uses) == std::ssize(uses.readers(*table.node));
  }

  Expr tiled(Rewriter& rewriter, Expr table) {
    Expr& known = made_[{table->id, table.index}];
    if (known) return known;
    if (const std::optional<Tensor> value = eval::constant_value(in_tiles(rewriter[table]))) {
      return known = constant(rewriter.graph(), *value);
    }
    BodyBuilder body(rewriter.graph());
    const Expr tiles = in_tiles(is_made_for_attention(table, rewriter.uses()) ? body.recompute(rewriter[table])
                                                                              : body.take(rewriter[table]));
    return known = body.finish(Op::Fused, Attributes().set_text("form", "element"), {tiles}).result();
  }

  const Gpu& gpu_;
  std::map<std::pair<int, int>, Expr> made_;
};

}  // namespace

GraphPtr tile_bias_tables(const Graph& graph, const Gpu& gpu) {
  Tiler tiler(gpu);
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) { return tiler.rewrite(rewriter, node); });
}

}  // namespace propfan::cuda
