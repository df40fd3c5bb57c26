// From the portable graph to a step's: take the branches, settle the sizes, make attention write its caches, and pad.
#include "passes/state/step_graph.h"

#include <algorithm>
#include <unordered_set>

#include "core/dim_walk.h"
#include "core/log.h"
#include "core/types.h"
#include "passes/layout.h"
#include "passes/match.h"
#include "passes/pass_list.h"
#include "passes/recognise/capped_attention.h"
#include "passes/rewrites.h"
#include "passes/simplify/store_once.h"
#include "passes/state/element_formulas.h"
#include "passes/state/find_caches.h"
#include "passes/state/narrow_caches.h"
#include "passes/state/pad_to_capacity.h"
#include "passes/state/settle_sizes.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The nearest cast to that type on the way of the old rows from a cache's input.
Site find_rounding(Expr x, DataType type) {
  while (!x->inputs.empty() && !(x.is(Scalar::cast) && x.element() == type)) x = x->input(0);
  return x.is(Scalar::cast) ? Site::of(*x.node) : Site{};
}

/// Puts a CachedAttention in place of each Attention on caches, and each cache's buffer in place of its two ports.
class CacheWriter {
 public:
  CacheWriter(const Graph& old, const FoundCaches& found, bool widen) : old_(old), found_(found) {
    for (const Node* node : old.nodes()) {
      if (!found.uses.contains(node)) continue;
      const CacheUse& use = found.uses.at(node);
      for (const auto& [ports, read] :
           {std::pair(use.keys.ports, node->input(1)), {use.values.ports, node->input(2)}}) {
        const DataType stored = widen ? DataType::float32 : read.element();
        if (find_cache(ports.input) == nullptr) caches.push_back({ports, stored, find_rounding(read, stored)});
        if (find_cache(ports.input)->stored != stored) fail(ErrorCode::unsupported, "a cache is read in two types");
      }
    }
  }

  GraphPtr run() {
    const auto output = [&](const Port& port, Expr value) {
      const auto index = &port - old_.outputs().data();
      const auto cache = std::ranges::find(caches, index, [](const Cache& each) { return each.ports.output; });
      return cache == caches.end() ? value : graph_->inputs()[cache->ports.input].value;
    };
    const GraphPtr graph = rewrite(
        old_,
        {.rule = [&](Rewriter& rewriter, const Node& node) { return replace(rewriter, node); }, .output = output});
    const Uses uses(*graph);
    for (std::size_t i = old_.inputs().size() + 1; i < graph->inputs().size(); ++i) {
      const Node& contents = *graph->inputs()[i].value.node;
      if (uses.is_output(contents) || !uses.readers(contents).empty()) {
        fail(ErrorCode::unsupported, "input '{}' is not only read by attention", graph->inputs()[i].name);
      }
    }
    return graph;
  }

  std::vector<Cache> caches;

 private:
  [[nodiscard]] const Cache* find_cache(std::int64_t input) const {
    const auto cache = std::ranges::find(caches, input, [](const Cache& each) { return each.ports.input; });
    return cache == caches.end() ? nullptr : &*cache;
  }

  void add_inputs(Graph& graph) {
    graph_ = &graph;
    for (const Port& port : old_.inputs()) {
      Type type = port.value.type();
      if (const Cache* cache = find_cache(std::ssize(graph.inputs()))) {
        type.element = cache->stored;
        type.shape[2] = found_.growth.keys;
      }
      graph.add_input(port.name, type);
    }
    lengths_ = graph.add_input("lengths", {DataType::int64, {found_.growth.batch}});
  }

  Expr new_rows(const Rewriter& rewriter, const CacheRead& read) const {
    const NewRows& rows = read.rows;
    Expr x = transpose(reshape(rewriter[rows.value], permuted(rows.shape, rows.order)), inverse(rows.order));
    const Cache& cache = *find_cache(read.ports.input);
    const DataType outside = old_.inputs()[read.ports.input].value.element();
    // A buffer holds only what survives being read out. No device skips the rounding before a bitcast.
    if (outside != cache.stored && is_half(outside)) x = bitcast(bitcast(cast(x, outside), DataType::uint16), outside);
    return to_stored_type(x, cache);
  }

  Expr attend(const Rewriter& rewriter, const Node& node, const CacheUse& use) {
    const Expr keys = graph_->inputs()[use.keys.ports.input].value;
    const Exprs inputs = {cast(rewriter[node.input(0)], keys.element()),
                          new_rows(rewriter, use.keys),
                          new_rows(rewriter, use.values),
                          keys,
                          graph_->inputs()[use.values.ports.input].value,
                          lengths_,
                          use.needs_mask ? rewriter[node.input(3)] : Expr{}};
    const Attributes attributes = Attributes(node.attributes).set_int("causal", use.causal ? 1 : 0);
    return cast(graph_->add(Op::CachedAttention, inputs, attributes).result(), node.type().element);
  }

  Exprs replace(Rewriter& rewriter, const Node& node) {
    if (graph_ == nullptr) add_inputs(rewriter.graph());
    if (found_.uses.contains(&node)) return {attend(rewriter, node, found_.uses.at(&node))};
    // The host has summed these rows already.
    const std::optional<int> summed = summed_input(node.result(), found_.growth.batch);
    const auto sum = std::ranges::find(found_.growth.lengths, summed.value_or(-1), &RowSum::input);
    if (sum != found_.growth.lengths.end()) {
      return {reshape(cast(lengths_ - dim_scalar(*graph_, sum->offset), node.type().element), node.type().shape)};
    }
    if (node.op != Op::Input) return {};
    const std::int64_t index = node.attributes.integer("index");
    // What a cache held before is an input of its own, which nothing may read in the end.
    return {find_cache(index) != nullptr ? graph_->add_input(old_.inputs()[index].name, node.type())
                                         : graph_->inputs()[index].value};
  }

  const Graph& old_;
  const FoundCaches& found_;
  Graph* graph_ = nullptr;
  Expr lengths_;
};

/// Drops the inputs from `count` on, which nothing reads. One token of one sequence has simpler kernels, so the batch
/// size and the number of new rows become constants if they are 1.
GraphPtr fix_ones(const Graph& graph, std::size_t count, SymbolValues sizes, StepGraph& step) {
  Dims ones;
  for (const Dim& size : {step.growth.batch, step.growth.added}) {
    const bool is_one = size.evaluate(sizes) == 1;
    step.guards.push_back(equal(equal(size, 1), is_one ? 1 : 0));
    if (is_one && size.is_symbol()) ones.push_back(size);
  }
  DimRewriter fix([&](const Dim& atom) { return std::ranges::count(ones, atom) != 0 ? Dim(1) : atom; });
  const Rule drop = [&](Rewriter& /*rewriter*/, const Node& node) {
    const bool is_dropped = node.op == Op::Input && std::cmp_greater_equal(node.attributes.integer("index"), count);
    return is_dropped ? Exprs(1) : Exprs{};
  };
  step.growth.added = fix(step.growth.added);
  step.growth.batch = fix(step.growth.batch);
  return rewrite(graph, {.rule = drop, .dim = std::ref(fix)});
}

/// What stays the same from step to step can then be rounded once.
GraphPtr take_rounded_inputs(const Graph& graph, StepGraph& step) {
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    if (node.op != Op::Input) return Exprs{};
    const auto index = static_cast<int>(node.attributes.integer("index"));
    const Port& port = graph.inputs()[index];
    const Expr rounded = only_reader(rewriter.uses(), node.result());
    const bool is_rounded = is_float_cast(rounded) && is_half(rounded.element());
    if (!may_be_cache(port) || is_half(port.value.element()) || !is_rounded) return Exprs{};
    step.narrowed.push_back({{.output = -1, .input = index}, rounded.element(), Site::of(*rounded.node)});
    return Exprs{rewriter.graph().add_input(port.name, rounded.type())};
  };
  return rewrite(graph, {.rule = rule});
}

void check_symbols(const Graph& graph) {
  std::vector<int> symbols;
  for (const Node* node : graph.nodes()) std::ranges::copy(symbols_used(*node), std::back_inserter(symbols));
  for (const Requirement& requirement : graph.requirements()) requirement.condition.collect_symbols(symbols);
  if (std::ranges::any_of(symbols, [&](int symbol) { return graph.definer(symbol) == nullptr; })) {
    fail(ErrorCode::unsupported, "the model has a size that no input of a step has");
  }
}

/// The rest of `optimise` waits for the step's final sizes, since the bodies of the nodes that it fuses keep theirs.
GraphPtr expose_attention(const Graph& graph) {
  GraphPtr result = fold_all_but_ties(*simplify(graph));
  result = sink_transposes(*recognise_attention(*result));
  return recognise_capped_attention(*simplify(*result));
}

void build_step(const Graph& first, const StepRequest& request, StepGraph& step) {
  const Settled settled = settle_sizes(first, request, step.guards);
  GraphPtr graph = expose_attention(*narrow_caches(*settled.graph, request.is_guarded));
  const FoundCaches found = find_caches(*graph, request.carries);
  CacheWriter writer(*graph, found, request.widen);
  step.growth = found.growth;
  step.caches = writer.caches;
  const Growth& growth = step.growth;
  const bool is_fixed = growth.form == Growth::Form::overwrite;
  if (has_symbol(growth.added, settled.varying) || is_fixed != settled.varying.empty()) {
    fail(ErrorCode::unsupported, "the number of new rows depends on the length of the caches");
  }
  const std::size_t count = request.portable.inputs().size();
  graph = after("cached_attention", fix_ones(*writer.run(), count + 1, request.sizes, step));

  step.capacity = is_fixed ? growth.present : Dim::symbol(static_cast<int>(request.sizes.size()));
  std::map<int, Dim> bounds;
  for (const int symbol : settled.varying) {
    bounds[symbol] = growth.form == Growth::Form::append ? step.capacity - growth.added : step.capacity;
  }
  std::vector<int> buffers;
  for (const Cache& cache : step.caches) buffers.push_back(cache.ports.input);
  Padded padded = pad_to_capacity(*graph, bounds, buffers);
  if (padded.graph->inputs()[buffers[0]].value.dim(2) != step.capacity) {
    fail(ErrorCode::unsupported, "attention does not read the caches to their end");
  }
  if (!request.widen) padded.graph = take_rounded_inputs(*padded.graph, step);
  check_symbols(*padded.graph);
  step.is_flat.assign(padded.is_flat.begin(), padded.is_flat.end() - 1);
  step.sizes = std::move(padded.sizes);
  step.fits = std::move(padded.guards);
  step.graph = after("pad_to_capacity", std::move(padded.graph));
}

void drop_repeats(Dims& guards) {
  std::unordered_set<Dim, DimHash> seen;
  std::erase_if(guards, [&](const Dim& guard) { return guard.lower() > 0 || !seen.insert(guard).second; });
}

}  // namespace

Expr to_stored_type(Expr rows, const Cache& cache) {
  Graph& graph = rows.graph();
  const std::size_t count = graph.nodes().size();
  const Expr stored = cast(rows, cache.stored);
  if (graph.nodes().size() > count && stored.is(Scalar::cast) && cache.rounding != Site{}) {
    stored.node->names[0] = cache.rounding.tensor;
    stored.node->sources = {cache.rounding.node};
  }
  return stored;
}

bool may_be_cache(const Port& port) {
  const Type& type = port.value.type();
  return type.is_tensor() && type.shape.size() == 4 && (type.element == DataType::float32 || is_half(type.element));
}

void do_without_step(const Error& error) {
  using enum ErrorCode;
  // An engine that may not be tuned is invalid for a step whose tactics it lacks.
  constexpr std::array causes = {unsupported, invalid_model, invalid_engine, internal};
  if (std::ranges::count(causes, error.code()) == 0) throw error;
  log_at(error.code() == internal ? Severity::warning : Severity::info,
         "the carried values are copied in each step, since {}", error.what());
}

std::optional<StepGraph> derive_step(const StepRequest& request) {
  StepGraph step;
  try {
    const GraphPtr graph = take_branches(request, step.guards);
    Shape sizes(request.sizes.begin(), request.sizes.end());
    sizes.resize(graph->symbol_count(), 1);
    const auto fails = [&](const Requirement& requirement) { return requirement.condition.evaluate(sizes) == 0; };
    if (std::ranges::any_of(graph->requirements(), fails)) return std::nullopt;
    build_step(*graph, request, step);
  } catch (const Error& error) {
    do_without_step(error);
  }
  drop_repeats(step.guards);
  drop_repeats(step.fits);
  return step;
}

}  // namespace propfan::passes
