// Computes at build time what follows from constants alone.
#include <algorithm>

#include "core/limits.h"
#include "core/workers.h"
#include "eval/evaluate.h"
#include "ir/simplify.h"
#include "passes/match.h"
#include "passes/precision/precision.h"
#include "passes/quantise/asymmetric_products.h"
#include "passes/quantise/quantised.h"
#include "passes/rewrites.h"
#include "passes/simplify/store_once.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// A result may have this many elements however small the constants that it comes from.
constexpr double free_elements = 1 << 18;
/// Fewer elements are zero points or the like, and take little room in any type.
constexpr double smallest_quantised = 1 << 13;
/// A result of so many is worth a thread.
constexpr double thread_elements = 1 << 16;
/// So many are computed side by side.
constexpr double stretch_elements = 1 << 25;

double count_elements(const Type& type) {
  double count = 1;
  for (const Dim& size : type.shape) count *= static_cast<double>(size.constant());
  return count;
}

/// The elements that computing it writes. So a Constant is read on the thread that observes such reads.
double work_of(const Node& node) {
  return node.op == Op::Constant || node.op == Op::Reshape ? 0 : count_elements(node.type());
}

bool can_evaluate(const Node& node) {
  if (node.op == Op::Input || node.op == Op::Random || node.op >= Op::ReadDims) return false;
  if (node.op == Op::Dequantise) return false;  // a device decides whether it widens those
  return std::ranges::all_of(node.types, [](const Type& type) { return is_static(type.shape); }) &&
         symbols_used(node).empty();
}

bool widens_quantised(const Node& node) {
  if (!node.result().is(Scalar::cast) || count_elements(node.type()) < smallest_quantised) return false;
  const DataType from = node.input(0).element();
  return from != DataType::boolean && size_of(from) == 1 && size_of(node.type().element) > 1;
}

class Folder {
 public:
  Folder(const Graph& graph, bool keep_quantised)
      : graph_(graph),
        keep_quantised_(keep_quantised),
        uses_(graph),
        states_(graph.nodes().size()),
        failed_(graph.nodes().size()) {
    if (!keep_quantised) return;
    // However few they are, the codes of weights are needed where the other operand is quantised too.
    for (const Node* node : graph.nodes()) {
      if ((node->op != Op::MatMul && node->op != Op::Conv) || widened_codes(node->input(0)).empty()) continue;
      for (const Expr codes : widened_codes(node->input(1))) spare(*codes.node);
    }
  }

  /// Leaves a node, and so its readers, for later.
  void spare(const Node& node) { failed_[node.id] = true; }

  GraphPtr run() {
    do {
      plan_within_limit();
    } while (!evaluate_all());
    return rewrite(graph_, {.rule = [&](Rewriter& rewriter, const Node& node) {
                     const State& state = states_[node.id];
                     if (!state.known || (state.kept && !is_folded(node))) return Exprs{};
                     Exprs results(node.types.size());
                     for (std::size_t i = 0; i < state.values.size(); ++i) {
                       results[i] = constant(rewriter.graph(), state.values[i]);
                     }
                     return results;
                   }});
  }

  std::vector<bool> find_folded() {
    plan_within_limit();
    std::vector<bool> folded(states_.size());
    for (const Node* node : graph_.nodes()) folded[node->id] = states_[node->id].kept && is_folded(*node);
    return folded;
  }

 private:
  struct State {
    bool known = false;   // can be computed now
    double elements = 0;  // that it takes to describe, which for a Broadcast are its operand's
    bool kept = false;    // the new graph has it
    int pending = 0;      // computed readers that have yet to run
    std::vector<Tensor> values;
  };

  /// A Broadcast or an Iota is a formula, smaller and faster than its elements. It is computed only for its readers,
  /// or as a convolution's weights, which devices pack.
  [[nodiscard]] bool is_folded(const Node& node) const {
    if (!states_[node.id].known || node.op == Op::Iota || node.op == Op::Constant) return false;
    if (node.op != Op::Broadcast) return true;
    const auto convolves = [&](const Node* reader) {
      return (reader->op == Op::Conv || reader->op == Op::ConvTranspose) && reader->input(1).node == &node;
    };
    return count_elements(node.type()) <= free_elements && std::ranges::any_of(uses_.readers(node), convolves);
  }
  [[nodiscard]] bool is_computed(const Node& node) const {
    return states_[node.id].pending > 0 || (states_[node.id].kept && is_folded(node));
  }

  /// Each step may be modest, and yet a chain of them double, or thousands of them start from one constant.
  [[nodiscard]] bool grows_too_much() const {
    double given = 0;
    double kept = 0;
    double largest = 0;
    for (const Node* node : graph_.nodes()) {
      const State& state = states_[node->id];
      if (node->op == Op::Constant) given += state.elements;
      if (!is_folded(*node) || !is_computed(*node)) continue;
      kept += state.kept ? state.elements : 0;
      largest = std::max(largest, state.elements);
    }
    return std::max(kept, largest) > limits::folded_elements + limits::folded_growth * given;
  }

  /// Whether computing a node takes no more room than that frees.
  [[nodiscard]] bool replaces_an_operand(const Node& node) const {
    return std::ranges::any_of(node.inputs, [&](Expr input) {
      return input && uses_.has_one_reader(input) && states_[input->id].elements >= states_[node.id].elements;
    });
  }

  void plan() {
    for (const Node* node : graph_.nodes()) {
      State& state = states_[node->id];
      state = {};
      const auto is_known = [&](Expr input) { return !input || states_[input->id].known; };
      if (failed_[node->id] || !std::ranges::all_of(node->inputs, is_known) || !can_evaluate(*node)) continue;
      if (keep_quantised_ && widens_quantised(*node)) continue;
      double sources = 0;
      double largest = count_elements(node->type());
      for (const Expr input : node->inputs) {
        if (!input) continue;
        sources += states_[input->id].elements;
        largest = std::max(largest, count_elements(input.type()));
      }
      const bool is_formula = node->op == Op::Broadcast || node->op == Op::Iota;
      state.elements = is_formula ? sources : count_elements(node->type());
      // A device pads weights to its alignment, and has no fast kernel for those that are left to be computed.
      const double growth = node->op == Op::Pad && !keep_quantised_ ? 16 : 2;
      const bool is_modest = largest <= std::max(free_elements, growth * sources) &&
                             (!frugal_ || largest <= most_known_values || replaces_an_operand(*node));
      state.known = is_formula || node->op == Op::Constant || is_modest;
    }
    const std::vector<bool> live = graph_.live_nodes();
    for (auto place = graph_.nodes().rbegin(); place != graph_.nodes().rend(); ++place) {
      const Node& node = **place;
      State& state = states_[node.id];
      state.kept |= uses_.is_output(node) || (!state.known && live[node.id]);
      for (const Expr input : node.inputs) {
        if (!input) continue;
        if (is_computed(node)) ++states_[input->id].pending;
        if (state.kept && !is_folded(node)) states_[input->id].kept = true;
      }
    }
  }

  void plan_within_limit() {
    plan();
    if (frugal_ || !grows_too_much()) return;
    frugal_ = true;
    plan();
  }

  /// The nodes to compute, in rounds whose members do not depend on each other. Rounds reorder only a stretch of the
  /// graph at a time, which bounds the intermediates.
  [[nodiscard]] std::vector<std::vector<const Node*>> find_rounds() const {
    std::vector<std::vector<const Node*>> rounds;
    std::vector<std::size_t> ready(states_.size());  // the first round that can read a node
    std::size_t first = 0;
    double elements = 0;
    for (const Node* node : graph_.nodes()) {
      if (!is_computed(*node)) continue;
      elements += work_of(*node);
      if (elements > stretch_elements) {
        first = rounds.size();
        elements = work_of(*node);
      }
      std::size_t round = first;
      for (const Expr input : node->inputs) round = std::max(round, input ? ready[input->id] : 0);
      rounds.resize(std::max(rounds.size(), round + 1));
      rounds[round].push_back(node);
      ready[node->id] = round + 1;
    }
    return rounds;
  }

  /// Releases each intermediate after its last reader. False if a node failed, which is then left for run time: it
  /// may be in a branch that never runs.
  bool evaluate_all() {
    for (const std::vector<const Node*>& round : find_rounds()) {
      std::vector<const Node*> large;
      for (const Node* node : round) work_of(*node) < thread_elements ? evaluate_one(*node) : large.push_back(node);
      on_all_cores(large.size(), [&](std::size_t i) { evaluate_one(*large[i]); });
      bool has_failed = false;
      for (const Node* node : round) {
        if (states_[node->id].values.empty()) has_failed = failed_[node->id] = true;
        for (const Expr input : node->inputs) {
          if (!input) continue;
          State& state = states_[input->id];
          if (--state.pending == 0 && !(state.kept && is_folded(*input.node))) state.values.clear();
        }
      }
      if (has_failed) return false;
    }
    return true;
  }

  /// Leaves no values if it fails.
  void evaluate_one(const Node& node) {
    std::vector<Tensor> inputs;
    for (const Expr input : node.inputs) inputs.push_back(input ? states_[input->id].values[input.index] : Tensor());
    try {
      states_[node.id].values = compute(node, inputs);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_input) throw;
    }
  }

  static std::vector<Tensor> compute(const Node& node, const std::vector<Tensor>& inputs) {
    if (node.op == Op::Constant) return {node.attributes.tensor("value")};
    if (node.op == Op::Reshape) return {inputs[0].reshaped(evaluate(node.type().shape, {}))};
    return eval::evaluate(node, {}, inputs);
  }

  const Graph& graph_;
  bool keep_quantised_;
  bool frugal_ = false;
  Uses uses_;
  std::vector<State> states_;
  std::vector<bool> failed_;
};

}  // namespace

GraphPtr fold_constants(const Graph& graph) { return Folder(graph, false).run(); }

std::vector<bool> find_folded(const Graph& graph) { return Folder(graph, false).find_folded(); }

GraphPtr fold_for_storage(const Graph& graph) { return Folder(graph, true).run(); }

GraphPtr fold_all_but_ties(const Graph& graph) {
  Folder folder(graph, true);
  const Uses uses(graph);
  for (const Node* node : graph.nodes()) {
    if (is_tied_transpose(*node, uses)) folder.spare(*node);
  }
  return folder.run();
}

GraphPtr fold_all_but_codes(const Graph& graph) {
  Folder folder(graph, false);
  const Uses uses(graph);
  for (const Node* node : graph.nodes()) {
    if (const Expr codes = asymmetric_codes(*node)) folder.spare(*codes.node);
    if (is_tied_transpose(*node, uses)) folder.spare(*node);
    if (const auto product = match_quantised_product(*node)) folder.spare(*product->weights.node);
  }
  return folder.run();
}

}  // namespace propfan::passes
