// Gives each value of a graph a Fact, in order. The proof ends at the first node that no rule covers.
#include "compile/batching/proof.h"

#include <algorithm>

#include "compile/batching/facts.h"

namespace propfan::compile::batching {
namespace {

using ir::Node;
using ir::Op;

struct Unproven {
  const Node* node;
};

void need(bool condition, const Node& node) {
  if (!condition) throw Unproven{&node};
}

bool is_shared(const Fact& x) { return !x.rows && !x.count; }

/// Only the axis of the rows may grow with their number, and in proportion.
bool fits_shape(const Fact& x) {
  if (x.count) return true;
  for (int axis = 0; axis < std::ssize(x.shape); ++axis) {
    const bool holds_rows = x.rows && x.rows->axis == axis;
    if (holds_rows ? !per_row(x.shape[axis]) : !is_fixed(x.shape[axis])) return false;
  }
  return !x.rows || x.rows->axis < std::ssize(x.shape);
}

/// Whether one value may take the place of the other, as in the branches of an If or the turns of a Loop.
bool are_alike(const Fact& a, const Fact& b) {
  if (a.count || b.count || a.elements.step != 0 || b.elements.step != 0) return false;
  if (!a.rows || !b.rows) return !a.rows && !b.rows;
  return a.rows->axis == b.rows->axis && a.rows->outer.value_or(1) == b.rows->outer.value_or(1) &&
         a.shape[a.rows->axis] == b.shape[b.rows->axis];
}

/// What holds for all values that are alike.
Fact generalised(Fact x) {
  if (x.rows) x.rows->outer = x.rows->outer.value_or(1);
  x.elements = {.varies = x.rows.has_value()};
  return x;
}

class Proof {
 public:
  /// Returns the facts of the graph's outputs, or throws Unproven.
  Facts follow_graph(const ir::Graph& graph, const Facts& inputs) {
    Sizes sizes;
    std::vector<Facts> facts;
    for (const Node* node : graph.nodes()) {
      Facts operands;
      for (const ir::Expr x : node->inputs) operands.push_back(x ? facts[x->id][x.index] : Fact{});
      if (node->op == Op::Input) operands = {inputs.at(node->attributes.integer("index"))};
      for (const Fact& result : facts.emplace_back(follow_node(*node, operands, sizes)))
        need(fits_shape(result), *node);
    }
    Facts outputs;
    for (const ir::Port& port : graph.outputs()) outputs.push_back(facts[port.value->id][port.value.index]);
    return outputs;
  }

  /// A size that is not known, but does not depend on the rows.
  Dim new_size(bool may_be_negative = false) { return Dim::symbol(++symbols_, may_be_negative); }

 private:
  Facts follow_node(const Node& node, const Facts& operands, Sizes& sizes) {
    if (node.op == Op::Input) return with_types(node, operands, sizes, true);
    if (ir::is_dynamic(node.op) && std::ranges::all_of(operands, is_shared)) {
      if (node.op == Op::ReadDims) {
        for (const Dim& symbol : node.attributes.dims("symbols")) sizes.define(symbol, new_size(symbol.lower() < 0));
      }
      return with_types(node, Facts(node.types.size()), sizes);
    }
    if (node.op == Op::If) return with_types(node, follow_if(node, operands), sizes);
    if (node.op == Op::Loop) return with_types(node, follow_loop(node, operands), sizes);
    need(node.op != Op::ReadDims && node.symbols.empty(), node);
    Facts results;
    for (int index = 0; index < std::ssize(node.types); ++index) {
      results.push_back(follow_instruction(node, index, operands, sizes));
    }
    return results;
  }

  /// Defines the node's symbols, and gives the results the shapes that it states. Unless the given shapes are `exact`,
  /// only the size of the rows' axis is taken from them.
  Facts with_types(const Node& node, Facts results, Sizes& sizes, bool exact = false) {
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Dims& stated = node.types[i].shape;
      for (int axis = 0; axis < std::ssize(stated); ++axis) {
        const bool is_known = exact || (results[i].rows && results[i].rows->axis == axis);
        sizes.define(stated[axis], is_known ? results[i].shape.at(axis) : new_size());
      }
    }
    for (std::size_t i = 0; i < results.size(); ++i) results[i].shape = sizes(node.types[i].shape);
    return results;
  }

  static Fact follow_instruction(const Node& node, int index, const Facts& operands, Sizes& sizes) {
    Fact result = {sizes(node.types[index].shape)};
    if (node.op == Op::Dims && node.attributes.dims("values").size() == 1) {
      const Dim value = sizes(node.attributes.dim("values"));
      if (!is_fixed(value)) return {.shape = result.shape, .count = value};
    }
    if ((node.op == Op::Reshape || node.op == Op::Broadcast) && operands[0].count) {
      return {.shape = result.shape, .count = operands[0].count};
    }
    for (const auto& [name, attribute] : node.attributes.items()) {
      const auto* dims = std::get_if<Dims>(&attribute);
      if (dims != nullptr && name != "shape" && name != "size") need(std::ranges::all_of(sizes(*dims), is_fixed), node);
    }
    const bool has_rows = std::ranges::any_of(operands, [](const Fact& x) { return x.rows.has_value(); });
    result.rows = has_rows ? follow_rows(node, operands, result.shape) : new_rows(node, operands, result.shape);
    // One draw for the whole batch would tie the rows together.
    need(result.rows || (!has_rows && node.op != Op::Random), node);
    const std::optional<Elements> elements = follow_elements(node, index, operands, sizes);
    need(elements.has_value(), node);
    result.elements = *elements;
    return result;
  }

  /// For the instructions that make something for each row out of nothing, or out of a shared value.
  static std::optional<Rows> new_rows(const Node& node, const Facts& operands, const Dims& shape) {
    const auto axis = static_cast<int>(std::ranges::find_if_not(shape, is_fixed) - shape.begin());
    if (axis == std::ssize(shape)) return std::nullopt;
    if (node.op == Op::Iota && node.type().element == DataType::int64) return Rows{};
    const bool is_even = node.op == Op::Random || (node.op == Op::Broadcast && operands[0].shape[axis] == 1);
    return is_even ? std::optional(Rows{axis, std::nullopt}) : std::nullopt;
  }

  Facts follow_if(const Node& node, const Facts& operands) {
    need(is_shared(operands[0]), node);
    const Facts captures(operands.begin() + 1, operands.end());
    Facts results = follow_graph(*node.graphs[0], captures);
    const Facts others = follow_graph(*node.graphs[1], captures);
    need(std::ranges::equal(results, others, are_alike), node);
    std::ranges::transform(results, results.begin(), generalised);
    return results;
  }

  /// By induction: the body must give back what it was given.
  Facts follow_loop(const Node& node, const Facts& operands) {
    need(is_shared(operands[0]) && is_shared(operands[1]), node);
    const auto carried = static_cast<std::size_t>(node.attributes.integer("carried"));
    Facts inputs(operands.begin() + 1, operands.end());
    inputs[0] = {};  // the iteration
    for (std::size_t i = 0; i < carried; ++i) {
      Fact& x = inputs[i + 1];
      need(!x.count && x.elements.step == 0, node);
      x = generalised(x);
      if (node.types[i].shape.size() != x.shape.size()) continue;
      for (std::size_t axis = 0; axis < x.shape.size(); ++axis) {
        const bool changes = node.types[i].shape[axis] != node.inputs[i + 2].shape()[axis];
        if (changes && is_fixed(x.shape[axis])) x.shape[axis] = new_size();
      }
    }
    const Facts outputs = follow_graph(*node.graphs[0], inputs);
    need(is_shared(outputs[0]), node);
    Facts results;
    for (std::size_t i = 1; i < outputs.size(); ++i) {
      need(are_alike(outputs[i], i <= carried ? inputs[i] : outputs[i]), node);
      Fact& result = results.emplace_back(generalised(outputs[i]));
      if (i <= carried) continue;
      result.shape.insert(result.shape.begin(), new_size());
      if (result.rows) ++result.rows->axis;
    }
    return results;
  }

  int symbols_ = row_count().symbol_number();
};

}  // namespace

std::string find_row_dependence(const ir::Graph& graph) {
  Proof proof;
  const Fact batch = {.shape = {row_count()}, .rows = Rows{}, .elements = {.varies = true}};
  Facts inputs;
  for (const ir::Port& port : graph.inputs()) {
    if (!port.value.type().is_tensor()) return text("'{}' is not a plain tensor", port.name);
    Dims& shape = inputs.emplace_back(batch).shape;
    while (std::ssize(shape) < port.value.rank()) shape.push_back(proof.new_size());
  }
  try {
    const Facts outputs = proof.follow_graph(graph, inputs);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (are_alike(outputs[i], batch)) continue;
      return text("'{}' may depend on a row's place in the batch, or on their number", graph.outputs()[i].name);
    }
  } catch (const Unproven& end) {
    return text("a row's results may depend on the other rows, from {} on", ir::describe(*end.node));
  }
  return "";
}

}  // namespace propfan::compile::batching
