// Finds the element-wise work that makes a mask, and repeats it inside the Attention's node.
#include "backends/cpu/attention_masks.h"

#include "backends/cpu/lower.h"
#include "backends/cpu/maps.h"
#include "ir/body.h"
#include "ir/build.h"
#include "ir/rewrite.h"
#include "ir/simplify.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// Up to these sizes a mask is stored, and then serves all layers.
constexpr Index most_stored_elements = Index{1} << 22;
constexpr Index most_stored_queries = 64;
constexpr int most_maps = 24;

using Placing = std::function<Expr(Expr)>;

/// The nodes behind a mask that have an element for each query and key.
class Recipe {
 public:
  Recipe(const Routines& simd, Expr mask) : simd_(simd), mask_(mask), has_small_sources_(survey(mask, false)) {}

  [[nodiscard]] bool saves_memory() const { return has_small_sources_ && maps_ > 0; }

  /// Builds it again, with each Map at the whole mask's shape. `source` gives what it is made from, and `place` sees
  /// each of those at that shape.
  [[nodiscard]] Expr build(const Placing& source, const Placing& place) const { return build(mask_, source, place); }

 private:
  [[nodiscard]] bool is_by_score(Expr x) const {
    return x.rank() >= 2 && x.dim(-2) == mask_.dim(2) && x.dim(-1) == mask_.dim(3);
  }

  /// A whole mask that repeats for the heads is left out, since each head would compute it again.
  [[nodiscard]] bool is_step(Expr x) const {
    if (x.is(Op::Map)) return can_map(simd_, *x.node);
    if ((!x.is(Op::Reshape) && !x.is(Op::Broadcast)) || !is_by_score(x->input(0))) return false;
    const Dims& from = x->input(0).shape();
    if (x.is(Op::Reshape)) return without_ones(from) == without_ones(x.shape());
    return x != mask_ || std::equal(from.begin() + 1, from.end(), x.shape().begin() + 1);
  }

  bool survey(Expr x, bool repeats) {
    repeats = repeats || x.is(Op::Broadcast);
    if (!is_step(x)) return repeats;
    if (x.is(Op::Map) && ++maps_ > most_maps) return false;
    return std::ranges::all_of(x->inputs, [&](Expr input) { return survey(input, repeats); });
  }

  [[nodiscard]] Expr build(Expr x, const Placing& source, const Placing& place) const {
    if (!is_step(x)) return place(x.is(Op::Broadcast) ? broadcast_to(source(x->input(0)), x.shape()) : source(x));
    if (!x.is(Op::Map)) {
      return build(x->input(0), source, [&](Expr inner) {
        return place(x.is(Op::Reshape) ? reshape(inner, x.shape()) : broadcast_to(inner, x.shape()));
      });
    }
    Exprs operands;
    for (const Expr input : x->inputs) operands.push_back(build(input, source, place));
    Graph& graph = operands[0].graph();
    return graph.add(Op::Map, std::move(operands), x->attributes).result();
  }

  const Routines& simd_;
  Expr mask_;
  int maps_ = 0;
  bool has_small_sources_;
};

Expr with_computed_mask(const Rewriter& rewriter, const Node& attention, const Recipe& recipe, const Dim& stored_rows) {
  BodyBuilder body(rewriter.graph());
  Exprs operands;
  for (std::size_t i = 0; i < 3; ++i) operands.push_back(body.take(rewriter[attention.input(i)]));
  body.take(
      recipe.build([&](Expr x) { return rewriter[x]; }, [&](Expr x) { return slice_axis(x, 2, 0, stored_rows); }));
  const auto source = [&](Expr x) {
    const auto place = std::ranges::find(body.inputs(), rewriter[x]) - body.inputs().begin();
    // The first three may become Views.
    return place > 3 && place < std::ssize(body.inputs()) ? body.graph().inputs()[place].value : body.take(rewriter[x]);
  };
  operands.push_back(recipe.build(source, std::identity()));
  body.graph().current_sources = attention.sources;
  const Expr result = body.graph().add(Op::Attention, std::move(operands), attention.attributes).result();
  return body.finish(Op::Fused, Attributes(attention.attributes).set_text("form", "attention"), {result}).result();
}

}  // namespace

GraphPtr fuse_attention_masks(const Routines& simd, const Graph& graph) {
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    const Expr mask = node.op == Op::Attention ? node.input(3) : Expr{};
    if (!mask || !has_float_kernel(node) || mask.dim(2) == 1 || mask.dim(3) == 1) return {};
    const Dim is_stored =
        max(less_equal(product(mask.shape()), most_stored_elements), less_equal(mask.dim(2), most_stored_queries));
    const Recipe recipe(simd, mask);
    if (is_stored == 1 || !recipe.saves_memory()) return {};
    return with_computed_mask(rewriter, node, recipe, select(is_stored, mask.dim(2), 0));
  });
}

bool can_compute_mask(const Node& node) { return node.op == Op::Fused && node.attributes.text("form") == "attention"; }

GraphPtr cut_mask(const Node& node) {
  const Graph& body = *node.graphs[0];
  auto mask = std::make_shared<Graph>();
  mask->reserve_symbols(body.symbol_count());
  Exprs inputs;
  for (const Port& port : body.inputs()) inputs.push_back(mask->add_input("", port.value.type()));
  mask->add_output("", copy_body(body, inputs)->input(3));
  mask->prune();
  return mask;
}

MaskRows::MaskRows(const Resources& resources, const Node& node, const Graph& mask, SymbolValues symbols)
    : keys_(mask.outputs()[0].value.dim(3).evaluate(symbols)), region_(resources, node, mask, symbols) {
  PROPFAN_ASSERT(region_.has_one_pass());
}

void MaskRows::compute(const Arguments& arguments, Index first, Index count, float* to, float* scratch) const {
  const Index begin = first * keys_;
  // Where the whole mask would start.
  const std::array outputs = {reinterpret_cast<void*>(reinterpret_cast<std::intptr_t>(to) - (begin * float_bytes))};
  const Arguments shifted{.inputs = arguments.inputs, .outputs = outputs, .workspace = nullptr};
  auto* memory = reinterpret_cast<std::byte*>(scratch);
  region_.set_up(region_.last_pass(), shifted, memory);
  region_.sweep(region_.last_pass(), shifted, memory, begin, begin + (count * keys_));
}

}  // namespace propfan::cpu
