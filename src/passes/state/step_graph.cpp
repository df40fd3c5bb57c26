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
  CacheWriter(const Graph& old, const FoundCaches& found, const StepRequest& request)
      : old_(old), found_(found), sum_(sum_symbol(request.sizes.size())) {
    for (const Node* node : old.nodes()) {
      if (!found.uses.contains(node)) continue;
      const CacheUse& use = found.uses.at(node);
      for (const auto& [ports, read] :
           {std::pair(use.keys.ports, node->input(1)), {use.values.ports, node->input(2)}}) {
        const DataType stored = request.widen ? DataType::float32 : read.element();
        if (find_cache(ports.input) == nullptr)
          caches.push_back({ports, stored, find_rounding(read, stored), use.growth});
        const Cache& cache = *find_cache(ports.input);
        if (cache.stored != stored || cache.growth != use.growth)
          fail(ErrorCode::unsupported, "a cache is read in two ways");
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
    for (std::size_t i = old_.inputs().size() + lengths_.size(); i < graph->inputs().size(); ++i) {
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
        type.shape[2] = found_.growths[cache->growth].keys;
      }
      graph.add_input(port.name, type);
    }
    for (const Growth& growth : found_.growths) {
      lengths_.push_back(
          graph.add_input(text("lengths {}", lengths_.size()), {DataType::int64, growth.lengths_shape()}));
    }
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
    Exprs inputs = {cast(rewriter[node.input(0)], keys.element()),
                    new_rows(rewriter, use.keys),
                    new_rows(rewriter, use.values),
                    keys,
                    graph_->inputs()[use.values.ports.input].value,
                    lengths_[use.growth],
                    rewriter[use.mask]};
    if (use.sinks) {
      const Expr sinks = reshape(cast(rewriter[use.sinks], DataType::float32), {use.sinks.dim(1)});
      inputs.push_back(broadcast_to(sinks, {node.input(0).dim(2)}));
    }
    const Attributes attributes = Attributes(node.attributes).set_int("causal", use.causal ? 1 : 0);
    return cast(graph_->add(Op::CachedAttention, inputs, attributes).result(), node.type().element);
  }

  Exprs replace(Rewriter& rewriter, const Node& node) {
    if (graph_ == nullptr) add_inputs(rewriter.graph());
    if (found_.uses.contains(&node)) return {attend(rewriter, node, found_.uses.at(&node))};
    // The host has summed these rows already.
    const std::optional<int> summed = summed_input(node.result(), found_.growths[0].batch);
    for (std::size_t i = 0; summed && i < lengths_.size(); ++i) {
      const Growth& growth = found_.growths[i];
      const auto sum = std::ranges::find(growth.lengths, *summed, &RowSum::input);
      if (sum == growth.lengths.end() || growth.slides()) continue;
      const Dim offset = sum->length - sum_;
      if (has_symbol(offset, std::array{sum_.symbol_number()})) continue;
      return {reshape(cast(lengths_[i] - dim_scalar(*graph_, offset), node.type().element), node.type().shape)};
    }
    if (node.op != Op::Input) return {};
    const std::int64_t index = node.attributes.integer("index");
    // What a cache held before is an input of its own, which nothing may read in the end.
    return {find_cache(index) != nullptr ? graph_->add_input(old_.inputs()[index].name, node.type())
                                         : graph_->inputs()[index].value};
  }

  const Graph& old_;
  const FoundCaches& found_;
  Dim sum_;
  Graph* graph_ = nullptr;
  Exprs lengths_;  // by growth
};

/// Drops the inputs from `count` on, which nothing reads. One token of one sequence has simpler kernels, so the batch
/// size and the number of new rows become constants if they are 1.
GraphPtr fix_ones(const Graph& graph, std::size_t count, SymbolValues sizes, StepGraph& step) {
  Dims ones;
  for (const Dim& size : {step.batch(), step.added()}) {
    const bool is_one = size.evaluate(sizes) == 1;
    step.guards.push_back(equal(equal(size, 1), is_one ? 1 : 0));
    if (is_one && size.is_symbol()) ones.push_back(size);
  }
  DimRewriter fix([&](const Dim& atom) { return std::ranges::count(ones, atom) != 0 ? Dim(1) : atom; });
  const Rule drop = [&](Rewriter& /*rewriter*/, const Node& node) {
    const bool is_dropped = node.op == Op::Input && std::cmp_greater_equal(node.attributes.integer("index"), count);
    return is_dropped ? Exprs(1) : Exprs{};
  };
  for (Growth& growth : step.growths) {
    growth.added = fix(growth.added);
    growth.batch = fix(growth.batch);
  }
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
  return recognise_attention_with_sinks(*simplify(*result));
}

/// Sets the least capacity, and returns what each varying symbol is when the buffers are full.
std::map<int, Dim> find_bounds(std::span<const int> varying, StepGraph& step) {
  std::map<int, Dim> bounds;
  for (const Growth& growth : step.growths) {
    // With room to slide, a cache seldom has to move back to the start of its buffer.
    const Dim room = growth.slides() ? less(growth.present, growth.keys) * floor_div(growth.keys, 8) : 0;
    step.rows = max(step.rows, max(growth.present, growth.keys + room));
    const bool is_longer = growth.form == Growth::Form::append || growth.slides();
    if (growth.past.is_symbol() && !step.is_fixed()) {
      bounds[growth.past.symbol_number()] = step.capacity - (is_longer ? step.added() : 0);
    }
  }
  for (const int symbol : varying) {
    if (bounds.try_emplace(symbol, step.capacity).second) step.rows = max(step.rows, Dim::symbol(symbol));
  }
  return bounds;
}

void build_step(const Uncut& uncut, const StepRequest& request, StepGraph& step) {
  const Settled settled = settle_sizes(uncut, request, step.guards);
  GraphPtr graph = expose_attention(*narrow_caches(*settled.graph, request.is_guarded));
  const FoundCaches found = find_caches(*graph, request, uncut.windows);
  CacheWriter writer(*graph, found, request);
  step.growths = found.growths;
  step.caches = writer.caches;
  for (const auto& [input, window] : uncut.windows) {
    if (std::ranges::count(step.caches, input, [](const Cache& cache) { return cache.ports.input; }) == 0) {
      fail(ErrorCode::unsupported, "input '{}' has a window, but is no cache of attention",
           graph->inputs()[input].name);
    }
  }
  if (has_symbol(step.added(), settled.varying) || step.is_fixed() != settled.varying.empty()) {
    fail(ErrorCode::unsupported, "the number of new rows depends on the length of the caches");
  }
  const std::size_t count = request.portable.inputs().size();
  step.capacity = step.is_fixed() ? step.growths[0].present : Dim::symbol(static_cast<int>(request.sizes.size()));
  graph = after("cached_attention", fix_ones(*writer.run(), count + step.growths.size(), request.sizes, step));

  const std::map<int, Dim> bounds = find_bounds(settled.varying, step);
  std::vector<int> buffers;
  for (const Cache& cache : step.caches) buffers.push_back(cache.ports.input);
  Padded padded = pad_to_capacity(*graph, bounds, buffers);
  const auto is_whole = [&](int input) { return padded.graph->inputs()[input].value.dim(2) == step.capacity; };
  if (!std::ranges::all_of(buffers, is_whole)) {
    fail(ErrorCode::unsupported, "attention does not read the caches to their end");
  }
  if (!request.widen) padded.graph = take_rounded_inputs(*padded.graph, step);
  check_symbols(*padded.graph);
  step.is_flat.assign(padded.is_flat.begin(), padded.is_flat.end() - std::ssize(step.growths));
  step.sizes = std::move(padded.sizes);
  step.fits = std::move(padded.guards);
  step.graph = after("pad_to_capacity", std::move(padded.graph));
}

/// A model may only work until its windows are full, where their Slices do nothing. So it is also tried with those.
void build_any_step(const GraphPtr& graph, const StepRequest& request, StepGraph& step) {
  StepGraph sliding = step;
  const Uncut uncut = remove_windows(*graph, request, sliding.guards);
  if (!uncut.windows.empty()) {
    try {
      build_step(uncut, request, sliding);
      step = std::move(sliding);
      return;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) throw;
      log_at(Severity::info, "full windows cannot slide in place, since {}", error.what());
      step.guards = std::move(sliding.guards);
    }
  }
  build_step({graph, {}}, request, step);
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
    build_any_step(graph, request, step);
  } catch (const Error& error) {
    do_without_step(error);
  }
  drop_repeats(step.guards);
  drop_repeats(step.fits);
  return step;
}

}  // namespace propfan::passes
