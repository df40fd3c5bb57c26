// Closed subgraphs, and the types that hold whichever branch runs and however often a body does.
#include "onnx/subgraphs.h"

#include <algorithm>

#include "onnx/lowering.h"

namespace propfan::onnx {
namespace {

using Kind = ir::Type::Kind;

/// In an outer type: a size that no expression of the outer graph gives.
const Dim kUnknownSize = -1;

/// A subgraph under construction, and the outer size that each symbol of its inputs equals.
class Closure {
 public:
  explicit Closure(const ir::Graph& outer) { graph_->current_sources = outer.current_sources; }

  [[nodiscard]] ir::Graph& graph() const { return *graph_; }

  Expr add_input(ir::Type type) {
    for (Dim& size : type.shape) size = inner_size(size);
    return graph_->add_input(text("input_{}", graph_->inputs().size()), std::move(type));
  }

  /// Copies constants in, and makes inputs of the rest, which it appends to `operands`.
  Exprs capture(const Exprs& values, Exprs& operands) {
    Exprs captures;
    for (const Expr value : values) {
      const auto known = value && value.type().is_tensor() ? known_values(value) : std::nullopt;
      if (!value) {
        captures.emplace_back();
      } else if (value.is(ir::Op::Constant)) {
        captures.push_back(ir::constant(*graph_, value->attributes.tensor("value")));
      } else if (known && is_static(*known)) {
        captures.push_back(dims_tensor(*graph_, *known, value.element(), evaluate(value.shape(), {})));
      } else {
        captures.push_back(add_input(value.type()));
        operands.push_back(value);
      }
    }
    return captures;
  }

  [[nodiscard]] ir::Type outer_type(Expr value) const {
    ir::Type type = value.type();
    for (Dim& size : type.shape) size = outer_size(size);
    return type;
  }

  ir::GraphPtr finish(const Exprs& outputs) {
    for (const Expr output : outputs) graph_->add_output(text("output_{}", graph_->outputs().size()), output);
    graph_->prune();
    return graph_;
  }

 private:
  Dim inner_size(const Dim& outer) {
    if (outer == kUnknownSize) return graph_->new_symbol();
    if (outer.is_constant()) return outer;
    const auto found = std::ranges::find(sizes_, outer, &Size::outer);
    if (found != sizes_.end()) return found->inner;
    return sizes_.emplace_back(Size{outer, graph_->new_symbol()}).inner;
  }

  [[nodiscard]] Dim outer_size(const Dim& inner) const {
    bool known = true;
    Dim outer = inner.transform([&](const Dim& atom) {
      if (!atom.is_symbol()) return atom;
      const auto found = std::ranges::find(sizes_, atom, &Size::inner);
      known = known && found != sizes_.end();
      return known ? found->outer : atom;
    });
    return known ? outer : kUnknownSize;
  }

  struct Size {
    Dim outer;
    Dim inner;
  };
  ir::GraphPtr graph_ = std::make_shared<ir::Graph>();
  std::vector<Size> sizes_;
};

/// The most exact type that covers both.
ir::Type cover(const ir::Type& a, const ir::Type& b, std::string_view what) {
  const bool known = a.element != DataType::undefined && b.element != DataType::undefined;
  if (known && a.element != b.element) invalid("{} must keep one type, but is {} and {}", what, a.element, b.element);
  ir::Type type{.element = a.element == DataType::undefined ? b.element : a.element,
                .optional = a.optional || b.optional};
  if (a.is_tensor() && b.is_tensor() && a.shape.size() == b.shape.size()) {
    type.shape = a.shape;
    for (std::size_t i = 0; i < a.shape.size(); ++i) {
      if (a.shape[i] != b.shape[i]) type.shape[i] = kUnknownSize;
    }
  } else if (a.kind == Kind::unknown || b.kind == Kind::unknown) {
    type.kind = Kind::unknown;
  } else if ((a.kind == Kind::sequence) != (b.kind == Kind::sequence)) {
    invalid("{} must keep one type, but is a tensor and a sequence", what);
  } else {
    type.kind = a.kind == Kind::sequence ? Kind::sequence : Kind::unranked;
  }
  return type;
}

Exprs add_node(ir::Graph& graph, ir::Op op, Exprs operands, ir::Attributes attributes, std::vector<ir::Type> types,
               std::vector<ir::GraphPtr> graphs) {
  for (ir::Type& type : types) {
    for (Dim& size : type.shape) size = size == kUnknownSize ? graph.new_symbol() : size;
  }
  return graph.add_typed(op, std::move(operands), std::move(attributes), std::move(types), std::move(graphs)).results();
}

ir::Type stacked_type(ir::Type item, const Dim& count) {
  if (item.kind == Kind::sequence) invalid("a loop can stack only tensors, but one of its outputs is a sequence");
  if (!item.is_tensor()) return {.element = item.element, .kind = Kind::unranked};
  item.shape.insert(item.shape.begin(), count);
  return item;
}

}  // namespace

Exprs build_if(Expr condition, const Exprs& captures, const Branch& then_branch, const Branch& else_branch) {
  ir::Graph& graph = condition.graph();
  Exprs operands;
  std::vector<ir::GraphPtr> graphs;
  std::vector<ir::Type> types;
  for (const Branch* branch : {&then_branch, &else_branch}) {
    Closure closure(graph);
    operands = {condition};
    const Exprs outputs = (*branch)(closure.graph(), closure.capture(captures, operands));
    if (!graphs.empty() && outputs.size() != types.size()) {
      invalid("one branch has {} outputs and the other {}", types.size(), outputs.size());
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (graphs.empty()) types.push_back(closure.outer_type(outputs[i]));
      types[i] = cover(types[i], closure.outer_type(outputs[i]), text("output {}", i));
    }
    graphs.push_back(closure.finish(outputs));
  }
  return add_node(graph, ir::Op::If, operands, {}, types, graphs);
}

Exprs build_loop(ir::Graph& graph, Expr trip_count, Expr condition, const Exprs& carried, const Exprs& captures,
                 const LoopBody& body) {
  std::vector<ir::Type> types;
  for (const Expr initial : carried) types.push_back(initial.type());
  // Each round that does not finish makes a carried type more general, which can happen only so often.
  while (true) {
    Closure closure(graph);
    Exprs operands = {trip_count, condition};
    operands.insert(operands.end(), carried.begin(), carried.end());
    const Expr iteration = closure.add_input({DataType::int64});
    Exprs inputs;
    for (const ir::Type& type : types) inputs.push_back(closure.add_input(type));
    const LoopStep step = body(iteration, inputs, closure.capture(captures, operands));

    const std::vector<ir::Type> before = types;
    for (std::size_t i = 0; i < types.size(); ++i) {
      types[i] = cover(types[i], closure.outer_type(step.carried[i]), text("carried value {}", i));
    }
    if (types != before) continue;

    const bool counted = trip_count && is_always_true(condition) && is_always_true(step.condition);
    const auto trips = counted ? known_values(trip_count) : std::nullopt;
    const Dim count = trips ? max(trips->front(), 0) : graph.new_symbol();
    for (const Expr item : step.items) types.push_back(stacked_type(closure.outer_type(item), count));

    Exprs outputs = {step.condition ? step.condition : ir::scalar(closure.graph(), DataType::boolean, 1)};
    outputs.insert(outputs.end(), step.carried.begin(), step.carried.end());
    outputs.insert(outputs.end(), step.items.begin(), step.items.end());
    return add_node(graph, ir::Op::Loop, operands, ir::Attributes().set_int("carried", std::ssize(carried)), types,
                    {closure.finish(outputs)});
  }
}

}  // namespace propfan::onnx
