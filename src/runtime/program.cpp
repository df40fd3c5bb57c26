// Cuts a graph into phases and segments, and has the back end compile them.
#include "runtime/program.h"

#include <algorithm>

#include "core/dim_walk.h"
#include "eval/custom_operators.h"
#include "runtime/host_kernel.h"
#include "runtime/routine.h"
#include "runtime/slot.h"

namespace propfan::runtime {
namespace {

constexpr std::size_t lowering_limit = 64;
/// What to tune for where a size depends on data.
constexpr std::int64_t guessed_size = 16;

bool has_strings(const ir::Node& node) {
  return std::ranges::count(node.types, DataType::string, &ir::Type::element) != 0 ||
         std::ranges::any_of(node.inputs, [](ir::Expr input) { return input && input.element() == DataType::string; });
}

}  // namespace

Program::Program(ir::GraphPtr graph, Typical typical, std::span<const int> stated, std::vector<FurtherSize> further,
                 Target& target)
    : graph_(std::move(graph)), liveness_(*graph_), target_(target), typical_(std::move(typical)) {
  cut_into_phases();
  if (typical_) typical_->resize(std::max<std::size_t>(typical_->size(), graph_->symbol_count()), 1);

  std::vector<const Phase*> ready;
  std::vector<std::int64_t> sizes;
  for (std::size_t i = 0; i < phases_.size(); ++i) {
    Phase& phase = phases_[i];
    if (typical_ && first_unmet(phase.requirements, *typical_) != nullptr) sizes = *std::exchange(typical_, {});
    if (typical_) ready.push_back(&phase);
    if (phase.dynamic == nullptr) break;
    make_routines(phase);
    if (phase.dynamic->op == ir::Op::Custom) {
      phase.custom = std::make_shared<eval::BoundOperator>(*phase.dynamic, target_.backend().device());
    }
    if (typical_) guess_symbols(phase, phases_[i + 1], stated);
  }
  if (!typical_) further.clear();
  for (FurtherSize& other : further) {
    other.values.resize(typical_->size());
    for (int symbol = 0; symbol < graph_->symbol_count(); ++symbol) {
      if (depends_on_data(*graph_, std::span(&symbol, 1))) other.values[symbol] = (*typical_)[symbol];
    }
  }
  std::erase_if(further, [&](const auto& other) {
    return std::ranges::any_of(
        phases_, [&](const Phase& phase) { return first_unmet(phase.requirements, other.values) != nullptr; });
  });
  compile(ready, typical_ ? *typical_ : sizes, further);
}

void Program::cut_into_phases() {
  std::vector<std::size_t> known_from(graph_->symbol_count(), 0);  // by symbol: the first phase that has its value
  phases_.emplace_back();
  for (const ir::Node* node : graph_->nodes()) {
    if (ir::is_dynamic(node->op)) {
      for (const int symbol : node->symbols) known_from.at(symbol) = phases_.size();
      phases_.back().dynamic = node;
      phases_.emplace_back();
    } else if (node->op != ir::Op::Input && node->op != ir::Op::Constant && !is_alias(*node)) {
      phases_.back().nodes.push_back(node);
      random_ = random_ || runtime::draws_random_numbers(*node);
    }
  }
  LargestOverSymbols first_phase([&](int symbol) { return static_cast<std::int64_t>(known_from.at(symbol)); });
  for (const ir::Requirement& requirement : graph_->requirements()) {
    phases_[first_phase(requirement.condition)].requirements.push_back(&requirement);
  }
}

void Program::make_routines(Phase& phase) {
  const ir::Node& node = *phase.dynamic;
  for (const ir::GraphPtr& graph : node.graphs) {
    Typical sizes;
    if (typical_) {
      sizes.emplace(graph->symbol_count(), guessed_size);
      // The inputs of both If and Loop end with what their graphs' inputs end with.
      const std::size_t skipped = node.op == ir::Op::Loop ? 1 : 0;
      for (std::size_t i = skipped; i < graph->inputs().size(); ++i) {
        const ir::Expr outer = node.input(i + 1);
        if (!outer || !outer.type().is_tensor()) continue;
        bind_symbols(graph->inputs()[i].value.type(), evaluate(outer.shape(), *typical_), *sizes,
                     [](int) { return true; });
      }
    }
    try {
      phase.routines.push_back(std::make_shared<Routine>(graph, std::move(sizes), target_));
    } catch (const Error& error) {
      rethrow_within(error, ir::describe(node));
    }
  }
}

void Program::guess_symbols(const Phase& phase, const Phase& next, std::span<const int> stated) {
  const ir::Node& node = *phase.dynamic;
  // Several values that are read together are most often a shape, whose product must stay small.
  const bool many = node.symbols.size() > (node.op == ir::Op::ReadDims ? 1 : 4);
  for (const int symbol : node.symbols) {
    if (std::ranges::count(stated, symbol) == 0) (*typical_)[symbol] = many ? 2 : guessed_size;
  }

  const std::size_t skipped = node.op == ir::Op::Loop ? 1 : 0;
  const std::size_t passed = skipped != 0 ? node.attributes.integer("carried") : node.types.size();
  for (const auto& routine : phase.routines) {
    const Program& inner = routine->first_program();
    for (std::size_t i = 0; inner.typical() && i < passed; ++i) {
      const ir::Type& type = inner.graph().outputs().at(i + skipped).value.type();
      if (!type.is_tensor() || type.shape.size() != node.types[i].shape.size()) continue;
      bind_symbols(node.types[i], evaluate(type.shape, *inner.typical()), *typical_,
                   [&](int symbol) { return std::ranges::count(node.symbols, symbol) != 0; });
    }
  }
  satisfy(next.requirements, node.symbols, *typical_);
}

void Program::compile(std::span<const Phase* const> phases, SymbolValues symbols,
                      std::span<const FurtherSize> further) const {
  std::vector<const ir::Node*> nodes;
  for (const Phase* phase : phases) {
    std::ranges::copy_if(phase->nodes, std::back_inserter(nodes),
                         [](const ir::Node* node) { return !has_strings(*node); });
  }
  std::vector<std::unique_ptr<Kernel>> kernels;
  if (!nodes.empty()) kernels = target_.backend().compile_for_range(nodes, symbols, further);
  PROPFAN_ASSERT(kernels.size() == nodes.size());

  auto next_kernel = kernels.begin();
  for (const Phase* phase : phases) {
    std::vector<Step> steps;
    std::vector<Task> tasks;
    const auto close_segment = [&] {
      if (!tasks.empty()) steps.push_back({std::make_unique<Segment>(std::exchange(tasks, {}), liveness_, target_)});
    };
    for (const ir::Node* node : phase->nodes) {
      const bool strings = has_strings(*node);
      std::unique_ptr<Kernel> kernel = strings ? nullptr : std::move(*next_kernel++);
      if (kernel) {
        tasks.push_back({node, std::move(kernel)});
      } else if (!strings && target_.backend().shares_host_memory()) {
        tasks.push_back({node, make_host_kernel(*node), true});
      } else {
        close_segment();
        steps.push_back({nullptr, node});
      }
    }
    close_segment();
    phase->steps = std::move(steps);
    phase->compiled.store(true, std::memory_order_release);
  }
}

const std::vector<Step>& Program::steps(const Phase& phase, SymbolValues symbols) const {
  if (!phase.compiled.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex_);
    const Phase* const one = &phase;
    if (!phase.compiled.load(std::memory_order_relaxed)) compile({&one, 1}, symbols);
  }
  return phase.steps;
}

std::size_t Program::arena_bytes(SymbolValues input_symbols) const {
  std::vector<std::int64_t> symbols(input_symbols.begin(), input_symbols.end());
  symbols.resize(std::max<std::size_t>(symbols.size(), graph_->symbol_count()));
  std::size_t bytes = 0;
  for (const Phase& phase : phases_) {
    if (&phase != &phases_.front() && !phase.compiled.load(std::memory_order_acquire)) continue;
    for (const Step& step : steps(phase, symbols)) {
      if (!step.segment || depends_on_data(*graph_, step.segment->symbols())) continue;
      bytes = std::max(bytes, step.segment->plan(symbols)->arena_bytes);
    }
  }
  return bytes;
}

std::shared_ptr<const Routine> Program::lowering(const Phase& phase, const std::string& key,
                                                 const std::function<std::shared_ptr<const Routine>()>& make) const {
  const std::scoped_lock lock(mutex_);
  if (const auto* known = phase.lowerings.find(key)) return *known;
  phase.lowerings.keep_newest(lowering_limit - 1);
  return phase.lowerings.add(key, make());
}

}  // namespace propfan::runtime
