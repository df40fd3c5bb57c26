// Cuts a Loop's body into chains that share no carried value, and each chain's values into gates of one width.
#include <algorithm>
#include <bit>
#include <map>

#include "core/types.h"
#include "ir/recurrence.h"
#include "passes/fuse/all_steps.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr std::size_t most_states = 8;
constexpr std::size_t most_body_nodes = 500;

/// A set of carried values, with a bit for each.
using States = unsigned;

struct Chain {
  GraphPtr step = std::make_shared<Graph>();
  Exprs inputs;
  std::vector<Type> types;
  std::vector<std::size_t> results;  // of the Loop, which `types` stand for
  std::int64_t states = 0;
};

class ChainBuilder {
 public:
  /// `reads` has, by the body's node, the carried values that feed it.
  ChainBuilder(const Rewriter& rewriter, AllSteps& all_steps, const std::vector<States>& reads, Dim steps, bool widen)
      : rewriter_(rewriter), all_steps_(all_steps), reads_(reads), steps_(std::move(steps)), widen_(widen) {
    chain_.step->reserve_symbols(rewriter.graph().symbol_count());
  }

  /// For those of the Loop's results, among which the carried ones come first.
  std::optional<Chain> build(const Node& loop, const std::vector<std::size_t>& results) {
    const Graph& body = *loop.graphs[0];
    shape_ = loop.types[results[0]].shape;
    if (shape_.size() != 2 || !shape_[1].is_constant() || shape_[1] == 0) return std::nullopt;
    for (const std::size_t index : results) {
      if (std::cmp_greater_equal(index, loop.attributes.integer("carried"))) break;
      const Expr first = rewriter_[loop.inputs[index + 2]];
      if (first.shape() != shape_) return std::nullopt;
      gates_[{body.inputs()[index + 1].value.node, 0}] = add_input(cast(first, working(first.element())), shape_);
      ++chain_.states;
    }
    for (const std::size_t index : results) {
      const Expr output = body.outputs()[index + 1].value;
      const Expr value = all_steps_.outer(output.shape()) == shape_ ? gate(output, 0) : Expr{};
      if (!value || !is_float(value.element())) return std::nullopt;
      const bool is_state = std::ssize(chain_.types) < chain_.states;
      chain_.step->add_output("", value);
      chain_.types.push_back({value.element(), is_state ? shape_ : Dims{steps_, shape_[0], shape_[1]}});
      if (chain_.types.back().shape != loop.types[index].shape) return std::nullopt;
    }
    if (products_.empty() || chain_.inputs.size() > Recurrence::most_inputs ||
        results.size() > Recurrence::most_outputs)
      return std::nullopt;
    chain_.results = results;
    return std::move(chain_);
  }

 private:
  [[nodiscard]] DataType working(DataType type) const { return widen_ && is_half(type) ? DataType::float32 : type; }

  Expr add_input(Expr outer, const Dims& shape) {
    chain_.inputs.push_back(outer);
    return chain_.step->add_input("", {outer.element(), shape});
  }

  /// How many times the states' width it has; 0 if it is no row of gates.
  [[nodiscard]] std::int64_t count_gates(Expr x) const {
    const Dims shape = all_steps_.outer(x.shape());
    const bool has_rows = shape.size() == 2 && shape[0] == shape_[0] && shape[1].is_constant();
    return has_rows && floor_mod(shape[1], shape_[1]) == 0 ? floor_div(shape[1], shape_[1]).constant() : 0;
  }

  /// That part of a value of the body, in the chain's graph. Null if a Recurrence cannot compute it.
  Expr gate(Expr x, std::int64_t number) {
    const DataType type = x.element();
    if ((type != DataType::float32 && type != DataType::boolean && !is_half(type)) || count_gates(x) == 0) return {};
    if (const auto known = gates_.find({x.node, number}); known != gates_.end()) return known->second;
    const Expr value = reads_[x->id] == 0 ? stream(x, number) : compute(*x.node, number);
    return gates_[{x.node, number}] = value ? cast(value, working(type)) : value;
  }

  Expr stream(Expr x, std::int64_t number) {
    if (const std::optional<double> uniform = uniform_value(x)) {
      return broadcast_to(constant(*chain_.step, make_tensor(working(x.element()), {1, 1}, {*uniform})), shape_);
    }
    const Expr all = all_steps_[x];
    if (!all) return {};
    const Expr part = slice_axis(all, -1, number * shape_[1], shape_[1]);
    return add_input(broadcast_to(part, {steps_, shape_[0], shape_[1]}), shape_);
  }

  Expr compute(const Node& node, std::int64_t number) {
    if (node.op == Op::MatMul) {
      const Expr sums = product(node);
      return sums ? slice_axis(sums, 1, number * shape_[1], shape_[1]) : sums;
    }
    if (node.op == Op::Slice) {
      const Dims& starts = node.attributes.dims("starts");
      const bool takes_gates = node.attributes.ints("steps") == Ints{1, 1} && starts[0] == 0 &&
                               starts[1].is_constant() && floor_mod(starts[1], shape_[1]) == 0;
      return takes_gates ? gate(node.inputs[0], number + floor_div(starts[1], shape_[1]).constant()) : Expr{};
    }
    if (node.op != Op::Map || node.scalar == Scalar::bitcast) return {};
    Exprs operands;
    for (const Expr input : node.inputs) {
      if (!operands.emplace_back(gate(input, number))) return {};
    }
    if (node.scalar == Scalar::cast) return cast(operands[0], node.type().element);
    return chain_.step->add(Op::Map, std::move(operands), node.attributes).result();
  }

  Expr product(const Node& node) {
    if (const auto known = products_.find(&node); known != products_.end()) return known->second;
    if (node.inputs.size() != 2 || count_gates(node.inputs[0]) != 1 || reads_[node.inputs[1]->id] != 0) return {};
    const Expr left = gate(node.inputs[0], 0);
    const Expr weights = all_steps_[node.inputs[1]];
    if (!left || !weights || weights.rank() != 2) return {};
    const Expr right = add_input(cast(weights, left.element()), weights.shape());
    return products_[&node] = chain_.step->add(Op::MatMul, {left, right}).result();
  }

  const Rewriter& rewriter_;
  AllSteps& all_steps_;
  const std::vector<States>& reads_;
  Dim steps_;
  bool widen_;
  Dims shape_;
  Chain chain_;
  std::map<std::pair<const Node*, std::int64_t>, Expr> gates_;
  std::map<const Node*, Expr> products_;
};

/// Of a Loop that always makes that many steps and stacks something, so that memory limits them.
std::optional<Dim> count_steps(const Node& loop) {
  const Graph& body = *loop.graphs[0];
  const bool stacks = std::ssize(loop.types) > loop.attributes.integer("carried");
  const bool goes_on = is_always_true(loop.input(1)) && is_always_true(body.outputs()[0].value);
  if (!stacks || !loop.symbols.empty() || !goes_on) return {};
  const std::optional<Dims> trips =
      loop.input(0) && loop.input(0).type().is_tensor() ? known_values(loop.input(0)) : std::nullopt;
  return trips && trips->size() == 1 ? std::optional(max(trips->front(), 0)) : std::nullopt;
}

std::vector<States> find_reads(const Graph& body, std::size_t carried) {
  std::vector<States> reads(body.nodes().size());
  for (std::size_t state = 0; state < carried; ++state) reads[body.inputs()[state + 1].value->id] = 1U << state;
  for (const Node* node : body.nodes()) {
    for (const Expr input : node->inputs) reads[node->id] |= input ? reads[input->id] : 0;
  }
  return reads;
}

/// The Loop's results, in groups that share no carried value. Empty if a result depends on none.
std::vector<std::vector<std::size_t>> group_results(const Graph& body, std::size_t carried,
                                                    const std::vector<States>& reads) {
  std::vector<States> ties;
  for (std::size_t index = 0; index + 1 < body.outputs().size(); ++index) {
    States tie = reads[body.outputs()[index + 1].value->id] | (index < carried ? 1U << index : 0);
    if (tie == 0) return {};
    for (const States other : ties) tie |= (other & tie) != 0 ? other : 0;
    for (States& other : ties) other = (other & tie) != 0 ? tie : other;
    ties.push_back(tie);
  }
  std::vector<std::vector<std::size_t>> groups(carried);
  for (std::size_t index = 0; index < ties.size(); ++index) groups[std::countr_zero(ties[index])].push_back(index);
  std::erase(groups, std::vector<std::size_t>{});
  return groups;
}

bool are_alike(const Chain& a, const Chain& b) {
  const auto same_node = [](const Node* x, const Node* y) {
    return x->op == y->op && x->attributes == y->attributes && x->types == y->types &&
           std::ranges::equal(x->inputs, y->inputs, [](Expr p, Expr q) { return p->id == q->id; });
  };
  const auto id = [](const Port& port) { return port.value->id; };
  const auto rank = [](Expr x) { return x.rank(); };
  return a.states == b.states && std::ranges::equal(a.step->nodes(), b.step->nodes(), same_node) &&
         std::ranges::equal(a.step->outputs(), b.step->outputs(), {}, id, id) &&
         std::ranges::equal(a.inputs, b.inputs, {}, rank, rank);
}

template <class T>
void append(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

Exprs fuse_loop(Rewriter& rewriter, const Node& loop, bool widen) {
  const Graph& body = *loop.graphs[0];
  const auto carried = static_cast<std::size_t>(loop.attributes.integer("carried"));
  const std::optional<Dim> steps = count_steps(loop);
  if (!steps || carried > most_states || body.nodes().size() > most_body_nodes) return {};
  AllSteps all_steps(rewriter, loop, *steps, widen);
  if (!all_steps.is_usable()) return {};

  const std::vector<States> reads = find_reads(body, carried);
  std::vector<Chain> chains;
  for (const std::vector<std::size_t>& group : group_results(body, carried, reads)) {
    std::optional<Chain> chain = ChainBuilder(rewriter, all_steps, reads, *steps, widen).build(loop, group);
    if (!chain) return {};
    const bool is_second = !chains.empty() && chains.back().results.size() == group.size();
    if (is_second && are_alike(chains.back(), *chain)) {
      append(chains.back().inputs, chain->inputs);
      append(chains.back().types, chain->types);
      append(chains.back().results, chain->results);
    } else {
      chains.push_back(std::move(*chain));
    }
  }

  Exprs results(chains.empty() ? 0 : loop.types.size());
  for (const Node* inner : body.nodes()) absorb_sources(rewriter.graph(), inner->result());
  for (const Chain& chain : chains) {
    const Attributes attributes = Attributes().set_dim("steps", *steps).set_int("states", chain.states);
    const Node& node = rewriter.graph().add_typed(Op::Recurrence, chain.inputs, attributes, chain.types, {chain.step});
    for (std::size_t i = 0; i < chain.results.size(); ++i) {
      results[chain.results[i]] = cast(node.result(static_cast<int>(i)), loop.types[chain.results[i]].element);
    }
  }
  return results;
}

}  // namespace

GraphPtr fuse_recurrences(const Graph& graph, bool widen) {
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    return node.op == Op::Loop ? fuse_loop(rewriter, node, widen) : Exprs{};
  };
  return rewrite(graph, {.rule = rule});
}

}  // namespace propfan::passes
