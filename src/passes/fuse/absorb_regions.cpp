// Finds the element-wise regions that a core's kernel can compute, and builds the bodies that hold both.
#include "passes/fuse/absorb_regions.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/types.h"
#include "ir/body.h"
#include "ir/product.h"
#include "passes/fuse/regions.h"
#include "passes/match.h"

namespace propfan::passes {
namespace {

using ir::Expr;
using ir::Exprs;
using ir::Graph;
using ir::Node;
using ir::Op;
using Regions = std::set<const Node*>;

/// On a GPU an epilogue is compiled for each run of a tile, and shares the registers with the sums.
constexpr std::size_t most_nodes = 48;
constexpr std::size_t most_extras = 6;

/// Whether `reader` is all that reads `x` and what `x` reshapes.
bool is_read_only_by(Expr x, const Node& reader, const ir::Uses& uses) {
  return only_reader(uses, x).node == &reader && private_source(x, uses) != nullptr;
}

bool has_member(const Node& region, std::initializer_list<Op> ops) {
  return std::ranges::any_of(region.graphs[0]->nodes(),
                             [&](const Node* inner) { return std::ranges::count(ops, inner->op) != 0; });
}

bool is_small(const Node& node, std::string_view form) {
  return node.op == Op::Fused && node.types.size() == 1 && node.attributes.text("form") == form &&
         node.graphs[0]->nodes().size() <= most_nodes && !has_member(node, {Op::Window, Op::Random});
}

/// Whether each result takes from `sums`, which has rows of `width`, only the element at its own place, or only those
/// at its own place in the two halves.
bool keeps_places(const Graph& body, Expr sums, const Dim& width) {
  const bool can_pair = width.is_constant() && width.constant() % 64 == 0;
  std::vector<const Node*> starts = can_pair ? halves_of(sums) : std::vector<const Node*>{};
  if (std::ranges::any_of(starts, [&](const Node* half) { return half->type().shape.back() != width.constant() / 2; }))
    return false;
  std::vector<bool> follows(body.nodes().size());
  follows[sums->id] = true;
  for (const Node* node : body.nodes()) {
    if (std::ranges::none_of(node->inputs, [&](Expr x) { return follows[x->id]; })) continue;
    if (node->op != Op::Map && node->op != Op::Reshape && std::ranges::count(starts, node) == 0) return false;
    const auto is_whole = [&](Expr x) { return without_reshapes(x) == sums; };
    if (!starts.empty() && node->op == Op::Map && std::ranges::any_of(node->inputs, is_whole)) return false;
    follows[node->id] = true;
  }
  return true;
}

/// Which input of `region` is the product that can take it as its epilogue. Of several, the last to be computed.
std::optional<std::size_t> find_product(const Node& region, const ir::Uses& uses, const NodePredicate& accepts,
                                        std::int64_t width_multiple) {
  const DataType type = region.type().element;
  if (region.inputs.size() > most_extras + 1 || (!is_half(type) && type != DataType::float32)) return std::nullopt;
  // Such a region has a kernel that reads and writes in tiles.
  const auto moves_last_axis = [](const Node* inner) { return passes::moves_last_axis(*inner); };
  if (std::ranges::any_of(region.graphs[0]->nodes(), moves_last_axis)) return std::nullopt;
  std::optional<std::size_t> found;
  for (std::size_t i = 0; i < region.inputs.size(); ++i) {
    const Expr core = without_reshapes(region.inputs[i]);
    if (!is_matmul_or_conv(*core.node) || size_of(core.element()) == 1) continue;
    if (!is_read_only_by(region.inputs[i], region, uses) || std::ranges::count(region.inputs, region.inputs[i]) != 1)
      continue;
    if (!accepts(*core.node) || core.dim(-1).known_divisor() % width_multiple != 0) continue;
    const Graph& body = *region.graphs[0];
    // A tile of a grouped Conv has no columns from the other half.
    const bool is_grouped = is_conv(*core.node) && core->attributes.integer("groups") != 1;
    if (is_grouped && !halves_of(body.inputs()[i].value).empty()) continue;
    if (!keeps_places(body, body.inputs()[i].value, core.dim(-1))) continue;
    if (!found || core->id > without_reshapes(region.inputs[*found])->id) found = i;
  }
  return found;
}

bool has_mask_for_each_score(const Node& attention) {
  const Expr mask = attention.input(3);
  return mask && mask.dim(0) == attention.inputs[0].dim(0) && mask.dim(1) != 1 && mask.dim(2) != 1;
}

/// Whether storing a mask that heads share would take memory that is quadratic in the length, and its operands do not.
bool is_formula_of_positions(Expr mask, const Node& region) {
  const auto is_linear = [&](Expr x) { return x.rank() < 2 || x.dim(-2) != mask.dim(2) || x.dim(-1) != mask.dim(3); };
  return mask.dim(1) == 1 && mask.dim(2) != 1 && mask.dim(3) != 1 && std::ranges::all_of(region.inputs, is_linear);
}

/// One that several layers read is computed in each only if that reads less.
bool is_better_computed(const Node& attention, const ir::Uses& uses) {
  const Expr mask = attention.input(3);
  const Node& region = *without_reshapes(mask).node;
  // A lookup would hold up each step of the kernel.
  if (!is_small_region(region) || has_member(region, {Op::Gather})) return false;
  if (!has_mask_for_each_score(attention) && !is_formula_of_positions(mask, region)) return false;
  if (is_read_only_by(mask, attention, uses)) return true;
  const auto is_smaller = [&](Expr x) { return product(x.shape()) != product(mask.shape()); };
  return !has_member(region, {Op::Concat}) && std::ranges::all_of(region.inputs, is_smaller);
}

/// A region that summarises a mask, with that mask computed in it.
Expr with_mask_inside(ir::Rewriter& rewriter, const Node& summary, Expr mask) {
  ir::BodyBuilder body(rewriter.graph());
  Exprs operands;
  for (const Expr x : summary.inputs) {
    operands.push_back(without_reshapes(x) == without_reshapes(mask) ? body.recompute(rewriter[x])
                                                                     : body.take(rewriter[x]));
  }
  return body.finish(Op::Fused, summary.attributes, {copy_body(*summary.graphs[0], operands)}).result();
}

/// Whether it is a small region with statistics of each head of `attention`, such as a norm. A thread that wants any
/// element then reads its whole head, which costs less than a launch.
bool normalises_heads(const Node& region, const Node& attention) {
  if (!is_small(region, "row")) return false;
  return std::ranges::all_of(region.graphs[0]->nodes(), [&](const Node* node) {
    return node->op != Op::Reduce ||
           (node->attributes.ints("axes").size() == 1 && node->input(0).dim(-1) == attention.input(0).dim(-1));
  });
}

/// The small regions, two deep, that serve nothing but the new rows of a CachedAttention.
Regions regions_before(const Node& attention, const ir::Uses& uses, const std::vector<bool>& has_core) {
  Regions found;
  const std::function<bool(const Node&)> is_private = [&](const Node& node) {
    return !uses.is_output(node) && std::ranges::all_of(uses.readers(node), [&](const Node* reader) {
      return reader == &attention || found.contains(reader) || (reader->op == Op::Reshape && is_private(*reader));
    });
  };
  Exprs candidates(attention.inputs.begin(), attention.inputs.begin() + 3);
  for (int depth = 0; depth < 2; ++depth) {
    for (const Expr x : std::exchange(candidates, {})) {
      const Node& region = *without_reshapes(x).node;
      if (!is_small_region(region) && !normalises_heads(region, attention)) continue;
      if (has_core[region.id] || !is_private(region)) continue;
      found.insert(&region);
      candidates.insert(candidates.end(), region.inputs.begin(), region.inputs.end());
    }
  }
  return found;
}

class RegionMaker {
 public:
  /// The core's inputs with the numbers `computed` have no place outside.
  RegionMaker(ir::Rewriter& rewriter, const Node& core, const std::vector<std::size_t>& computed = {})
      : rewriter_(rewriter), core_(core), body_(rewriter.graph()) {
    for (std::size_t i = 0; i < std::max(ir::ProductInput::extras, core.inputs.size()); ++i) {
      operands_.push_back(body_.take(rewriter[std::ranges::count(computed, i) == 0 ? core.input(i) : Expr{}]));
    }
  }

  /// Adds those of `regions` that make these inputs of the core.
  void compute(const std::vector<std::size_t>& inputs, const Regions& regions) {
    for (const Node* region : regions) inside_[region] = {};
    for (const std::size_t input : inputs) {
      if (inside_.contains(without_reshapes(core_.input(input)).node)) operands_[input] = value_of(core_.inputs[input]);
    }
  }

  Expr add_core() {
    body_.graph().current_sources = core_.sources;
    if (core_.op == Op::Product) return copy_body(*core_.graphs[0], operands_);
    return body_.graph().add(core_.op, operands_, core_.attributes).result();
  }

  /// Adds a region's body, with `inner` for its input `index`.
  Expr add_region(const Node& region, std::size_t index = 0, Expr inner = {}) {
    return copy_body(*region.graphs[0], body_.graph(), [&](const Node& node) -> Expr {
      if (node.op != Op::Input) return {};
      const std::size_t place = input_index(node);
      return inner && place == index ? reshape(inner, node.type().shape) : value_of(region.inputs[place]);
    });
  }

  Expr finish(Expr result) {
    if (is_matmul_or_conv(core_)) return body_.finish(Op::Product, core_.attributes, {result}).result();
    return body_.finish(Op::Fused, ir::Attributes().set_text("form", "attention"), {result}).result();
  }

 private:
  Expr value_of(Expr outer) {
    const auto found = inside_.find(without_reshapes(outer).node);
    if (found == inside_.end()) return body_.take(rewriter_[outer]);
    if (!found->second) found->second = add_region(*found->first);
    return reshape(found->second, outer.shape());
  }

  ir::Rewriter& rewriter_;
  const Node& core_;
  ir::BodyBuilder body_;
  Exprs operands_;
  std::map<const Node*, Expr> inside_;  // null until it is added
};

/// An attention's region, in which `regions` compute those of its inputs.
Expr with_operands(ir::Rewriter& rewriter, const Node& attention, const std::vector<std::size_t>& computed,
                   const Regions& regions) {
  RegionMaker maker(rewriter, attention, computed);
  maker.compute(computed, regions);
  return maker.finish(maker.add_core());
}

}  // namespace

bool is_small_region(const Node& node) { return is_small(node, "element"); }

const Node* private_source(Expr x, const ir::Uses& uses) {
  if (!uses.has_one_reader(x)) return nullptr;
  return x.is(Op::Reshape) ? private_source(x->input(0), uses) : x.node;
}

std::vector<const Node*> halves_of(Expr x) {
  std::vector<const Node*> halves;
  for (const Node* node : x.graph().nodes()) {
    if (node->op != Op::Slice || without_reshapes(node->input(0)) != x) continue;
    const Dim& half = node->type().shape.back();
    Dims whole = node->type().shape;
    whole.back() = half * 2;
    Dims second(whole.size());
    second.back() = half;
    const Dims& starts = node->attributes.dims("starts");
    if (node->input(0).shape() == whole && (starts == second || starts == Dims(whole.size())) &&
        node->attributes.ints("steps") == ir::Ints(whole.size(), 1)) {
      halves.push_back(node);
    }
  }
  return halves;
}

std::vector<bool> find_mask_tables(const Graph& graph) {
  std::vector<bool> is_in_mask(graph.nodes().size());
  std::vector<bool> is_table(graph.nodes().size());
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    if (node.op == Op::Attention && has_mask_for_each_score(node)) is_in_mask[node.inputs[3]->id] = true;
    if (!is_in_mask[node.id]) continue;
    if (node.op == Op::Broadcast) is_table[node.inputs[0]->id] = true;
    if (node.op != Op::Map && node.op != Op::Reshape) continue;
    for (const Expr input : node.inputs) is_in_mask[input->id] = true;
  }
  return is_table;
}

bool is_gate(const Node& region) { return !halves_of(ir::Product(region).finished).empty(); }

ir::GraphPtr absorb_regions(const Graph& graph, const NodePredicate& accepts, std::int64_t width_multiple) {
  std::vector<bool> has_core(graph.nodes().size());
  const auto computes_mask = [&](const Node& node, const ir::Uses& uses) {
    return node.op == Op::Attention && node.input(3) && !has_core[without_reshapes(node.input(3))->id] &&
           accepts(node) && is_better_computed(node, uses);
  };
  const auto rule = [&](ir::Rewriter& rewriter, const Node& node) -> Expr {
    if (computes_mask(node, rewriter.uses())) {
      return with_operands(rewriter, node, {3}, {without_reshapes(node.input(3)).node});
    }
    for (const Node* reader : rewriter.uses().readers(node)) {
      const bool is_its_spans = node.op == Op::Fused && !node.inputs.empty() && reader->input(4).node == &node;
      if (is_its_spans && computes_mask(*reader, rewriter.uses()))
        return with_mask_inside(rewriter, node, reader->input(3));
    }
    if (node.op == Op::CachedAttention && accepts(node)) {
      const Regions own = regions_before(node, rewriter.uses(), has_core);
      std::vector<std::size_t> computed = {0, 1, 2};
      std::erase_if(computed, [&](std::size_t i) { return !own.contains(without_reshapes(node.inputs[i]).node); });
      return computed.empty() ? Expr{} : with_operands(rewriter, node, computed, own);
    }
    const std::optional<std::size_t> index =
        is_small_region(node) ? find_product(node, rewriter.uses(), accepts, width_multiple) : std::nullopt;
    if (!index) return {};
    has_core[node.id] = true;
    const Expr core = without_reshapes(node.inputs[*index]);
    RegionMaker maker(rewriter, *core.node);
    return maker.finish(maker.add_region(node, *index, maker.add_core()));
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::passes
