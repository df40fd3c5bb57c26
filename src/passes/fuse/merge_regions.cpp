// Gathers Fused nodes into groups, each of which runs where its first member did.
#include "passes/fuse/merge_regions.h"

#include <algorithm>
#include <map>

#include "core/types.h"
#include "ir/body.h"
#include "passes/fuse/regions.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr std::size_t most_members = 16;
constexpr std::size_t most_nodes = 256;
/// In node ids. A result that is computed much earlier than it is needed takes memory, and leaves the cache.
constexpr int furthest_move = 64;
/// A longer row does not stay in registers, so what comes before it would be computed for each pass.
constexpr std::int64_t longest_row = 8192;

const Graph& body_of(const Node& region) { return *region.graphs[0]; }

/// The node that fixes a region's form: a Reduce or a Norm. Null for an element-wise one.
const Node* anchor_of(const Node& region) {
  const auto& nodes = body_of(region).nodes();
  const auto found =
      std::ranges::find_if(nodes, [](const Node* n) { return n->op == Op::Reduce || n->op == Op::Norm; });
  return found == nodes.end() ? nullptr : *found;
}

bool can_merge(const Node& node) {
  if (node.op != Op::Fused || node.types.size() != 1) return false;
  const std::string& form = node.attributes.text("form");
  if (form != "row" && form != "norm") return form == "element";
  return product(anchor_of(node)->input(0).shape()) == product(node.type().shape);
}

/// Whether it is a Slice or Concat that keeps each element in its row, of `rows` that its leading axes count.
bool stays_in_rows(const Node& node, const Dim& rows) {
  if (node.op != Op::Slice && node.op != Op::Concat) return false;
  Dim leading = 1;
  for (int axis = 0; axis < node.result().rank() && leading != rows; ++axis) {
    const bool is_whole =
        node.op == Op::Concat ? axis != node.attributes.integer("axis") : node.attributes.ints("steps")[axis] == 1;
    if (!is_whole || node.input(0).dim(axis) != node.result().dim(axis)) return false;
    leading = leading * node.result().dim(axis);
  }
  return leading == rows;
}

/// By the ids in a region's body: whether an element is read for another place than its own in the result, or in the
/// operand of a statistic. Given a count of `rows`, any place in the same row is as good.
std::vector<bool> moved_nodes(const Node& region, const std::optional<Dim>& rows = {}) {
  const Graph& body = body_of(region);
  std::vector<bool> is_moved(body.nodes().size());
  for (auto place = body.nodes().rbegin(); place != body.nodes().rend(); ++place) {
    const Node& node = **place;
    if (node.op == Op::Reduce || node.op == Op::Norm) continue;
    const bool stays = node.op == Op::Map || node.op == Op::Reshape || (rows && stays_in_rows(node, *rows));
    if (stays && !is_moved[node.id]) continue;
    for (const Expr operand : node.inputs) is_moved[operand->id] = true;
  }
  return is_moved;
}

/// Whether it needs an order of its own to read well, or would be dear to compute twice.
bool is_heavy(const Node& region) {
  const std::vector<bool> is_moved = moved_nodes(region);
  return std::ranges::any_of(body_of(region).nodes(), [&](const Node* node) {
    if (!moves_last_axis(*node)) return node->op == Op::Window;
    return !is_moved[node->id] && node->type().shape.back().upper() > 8 && node->input(0).dim(-1).upper() > 8;
  });
}

bool has_short_rows(const Node& reduce) {
  const Dim length = product(std::span(reduce.input(0).shape()).last(reduce.attributes.ints("axes").size()));
  return length.upper() <= longest_row;
}

struct Group {
  std::vector<const Node*> members;
  const Node* leader = nullptr;  // gives the form and the shape
  std::size_t nodes = 0;
  std::vector<const Node*> sources;  // that it reads from outside
};

class Grouper {
 public:
  explicit Grouper(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      // Such a node may give sizes their values, so nothing moves past it.
      if (is_dynamic(node->op)) first_open_ = groups_.size();
      if (can_merge(*node)) place(*node);
    }
  }

  /// Null unless the node is merged with another.
  [[nodiscard]] const Group* group_of(const Node& node) const {
    const auto found = numbers_.find(&node);
    return found == numbers_.end() || groups_[found->second].members.size() == 1 ? nullptr : &groups_[found->second];
  }

 private:
  void place(const Node& node) {
    for (std::size_t number = groups_.size(); number-- > first_open_;) {
      if (node.id - groups_[number].members[0]->id > furthest_move) break;
      if (suits(node, number)) return join(node, number);
    }
    groups_.emplace_back().leader = &node;
    join(node, groups_.size() - 1);
  }

  [[nodiscard]] bool is_member(const Node* node, std::size_t number) const {
    const auto found = numbers_.find(node);
    return found != numbers_.end() && found->second == number;
  }

  [[nodiscard]] bool suits(const Node& node, std::size_t number) const {
    const Group& group = groups_[number];
    if (product(node.type().shape) != product(group.leader->type().shape)) return false;
    if (group.members.size() == most_members || group.nodes + body_of(node).nodes().size() > most_nodes) return false;
    // A row kernel has the statistics for its whole row, so it can compute any element of that.
    const Node* anchor = anchor_of(*group.leader);
    std::optional<Dim> rows;
    if (anchor != nullptr && anchor->op == Op::Reduce) rows = product(anchor->type().shape);
    bool reads_result = false;
    bool shares_operand = false;
    std::size_t sources = group.sources.size();
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Node* source = without_reshapes(node.inputs[i]).node;
      const bool is_constant = source->op == Op::Constant;
      if (is_member(source, number)) {
        if (moved_nodes(node, rows)[body_of(node).inputs()[i].value->id]) return false;
        reads_result = true;
      } else if (!is_constant && source->id > group.members[0]->id) {
        return false;
      } else if (std::ranges::count(group.sources, source) > 0) {
        shares_operand = shares_operand || !is_constant;
      } else {
        ++sources;
      }
    }
    return (reads_result || shares_operand) && sources <= most_region_inputs && forms_agree(group, node, reads_result);
  }

  static bool forms_agree(const Group& group, const Node& node, bool reads_result) {
    const Node* earlier = anchor_of(*group.leader);
    const Node* later = anchor_of(node);
    const bool is_group_heavy = std::ranges::any_of(group.members, [](const Node* one) { return is_heavy(*one); });
    if (!earlier && !later) return !is_heavy(node) && (reads_result || !is_group_heavy);
    if (!reads_result) return false;
    if (!later) return !is_heavy(node) && (earlier->op == Op::Norm || has_short_rows(*earlier));
    if (!earlier) return !is_group_heavy && (later->op == Op::Norm || has_short_rows(*later));
    return earlier->op == Op::Reduce && later->op == Op::Reduce && same_rows(*earlier, *later) &&
           has_short_rows(*later);
  }

  void join(const Node& node, std::size_t number) {
    Group& group = groups_[number];
    numbers_[&node] = number;
    group.members.push_back(&node);
    group.nodes += body_of(node).nodes().size();
    if (anchor_of(*group.leader) == nullptr && anchor_of(node) != nullptr) group.leader = &node;
    for (const Expr input : node.inputs) {
      const Node* source = without_reshapes(input).node;
      if (!is_member(source, number) && std::ranges::count(group.sources, source) == 0) group.sources.push_back(source);
    }
  }

  std::vector<Group> groups_;
  std::map<const Node*, std::size_t> numbers_;
  std::size_t first_open_ = 0;
};

class GroupBuilder {
 public:
  GroupBuilder(Rewriter& rewriter, const Group& group) : rewriter_(rewriter), group_(group) {
    body_->reserve_symbols(rewriter.graph().symbol_count());
  }

  /// Gives each member that something else reads its value in the new graph.
  void build(std::map<const Node*, Expr>& values) {
    std::vector<const Node*> stored;
    std::vector<Type> types;
    for (const Node* member : group_.members) {
      const Expr result = inner_[member] = copy(*member);
      absorb_sources(rewriter_.graph(), member->result());
      if (!is_read_outside(*member)) continue;
      body_->add_output("", reshaped(result, group_.leader->type().shape));
      types.push_back(body_->outputs().back().value.type());
      stored.push_back(member);
      inner_[member] = rounded(result);
    }
    body_->prune();
    const Node& fused = rewriter_.graph().add_typed(Op::Fused, inputs_, group_.leader->attributes, types, {body_});
    for (int i = 0; i < std::ssize(stored); ++i) values[stored[i]] = reshape(fused.result(i), stored[i]->type().shape);
  }

 private:
  [[nodiscard]] bool is_read_outside(const Node& node) const {
    return rewriter_.uses().is_output(node) || std::ranges::any_of(rewriter_.uses().readers(node), [&](const Node* by) {
             return by->op == Op::Reshape ? is_read_outside(*by) : std::ranges::count(group_.members, by) == 0;
           });
  }

  Expr reshaped(Expr x, const Dims& shape) {
    return x.shape() == shape ? x : body_->add(Op::Reshape, {x}, Attributes().set_dims("shape", shape)).result();
  }

  /// As memory holds it, so that readers inside and outside agree. Inside a kernel a narrow float is otherwise wider
  /// than its type.
  Expr rounded(Expr x) {
    if (!is_half(x.element()) || x.is(Scalar::cast)) return x;
    for (const DataType type : {DataType::float32, x.element()}) {
      x = body_->add(Op::Map, {x}, Attributes().set_text("op", "cast").set_type("type", type).set_int("saturate", 1))
              .result();
    }
    return x;
  }

  Expr operand(Expr old) {
    const Expr source = without_reshapes(old);
    if (const auto found = inner_.find(source.node); found != inner_.end()) {
      return reshaped(found->second, old.shape());
    }
    const Tensor* numbers = tensor_of(source);
    const Expr outer = reshape(numbers ? constant(rewriter_.graph(), *numbers) : rewriter_[source], old.shape());
    const auto known = std::ranges::find(inputs_, outer);
    if (known != inputs_.end()) return body_->inputs()[known - inputs_.begin()].value;
    inputs_.push_back(outer);
    return body_->add_input("", outer.type());
  }

  Expr copy(const Node& member) {
    return copy_body(body_of(member), *body_, [&](const Node& node) {
      return node.op == Op::Input ? operand(member.inputs[input_index(node)]) : Expr{};
    });
  }

  Rewriter& rewriter_;
  const Group& group_;
  GraphPtr body_ = std::make_shared<Graph>();
  Exprs inputs_;
  std::map<const Node*, Expr> inner_;  // by member
};

}  // namespace

GraphPtr merge_regions(const Graph& graph) {
  const Grouper grouper(graph);
  std::map<const Node*, Expr> values;
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    // A Reshape that only members read has nothing left to stand for.
    const Node* source = node.op == Op::Reshape ? without_reshapes(node.result()).node : nullptr;
    if (source != nullptr && grouper.group_of(*source) != nullptr && !values[source]) return Exprs{Expr{}};
    const Group* group = grouper.group_of(node);
    if (group == nullptr) return Exprs{};
    if (group->members[0] == &node) GroupBuilder(rewriter, *group).build(values);
    return Exprs{values[&node]};
  };
  return rewrite(graph, {.rule = rule});
}

}  // namespace propfan::passes
