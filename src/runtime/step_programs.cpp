// Finds the program whose guards hold, or derives and compiles one.
#include "runtime/step_programs.h"

#include <algorithm>
#include <bit>

#include "core/log.h"
#include "passes/state/cache_copies.h"
#include "passes/state/guess_step.h"
#include "runtime/layers.h"

namespace propfan::runtime {
namespace {

/// With more new rows, a copy of the caches costs little beside the run, and the ordinary attention is faster.
constexpr std::int64_t most_new_rows = 16;
constexpr std::int64_t least_capacity = 256;
constexpr std::size_t most_programs = 16;
/// What to tune for where a step has several of each.
constexpr std::int64_t typical_batch = 8;
constexpr std::int64_t typical_new_rows = 4;

bool all_hold(const Dims& guards, SymbolValues sizes) {
  return std::ranges::none_of(guards, [&](const Dim& guard) { return guard.evaluate(sizes) == 0; });
}

/// It follows from the length alone, so that a result does not depend on what a context has run before.
std::int64_t capacity_for(std::int64_t rows) {
  return std::max(least_capacity, static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(rows))));
}

void set_capacity(const passes::StepGraph& step, std::span<std::int64_t> sizes) {
  sizes.back() = step.is_fixed() ? step.capacity.evaluate(sizes) : capacity_for(step.rows.evaluate(sizes));
}

bool is_short(const passes::StepGraph& step, SymbolValues sizes) {
  const std::int64_t added = step.added().evaluate(sizes);
  return added > 0 && added <= most_new_rows && step.batch().evaluate(sizes) > 0;
}

bool may_attend(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const ir::Node* node) {
    return node->op == ir::Op::Attention || node->op == ir::Op::Softmax || node->op == ir::Op::If;
  });
}

/// The evaluator has no CachedAttention.
bool has_kernels(const Program& program) {
  const auto is_attention = [](const ir::Node* node) {
    return node != nullptr && describe_layer(*node).kind == to_string(ir::Op::CachedAttention);
  };
  return std::ranges::none_of(program.phases().front().steps, [&](const Step& step) {
    const auto lacks_kernel = [&](const Task& task) { return task.on_host && is_attention(task.node); };
    return step.segment ? std::ranges::any_of(step.segment->tasks(), lacks_kernel) : is_attention(step.host_node);
  });
}

std::shared_ptr<const Routine> make_copy(ir::GraphPtr graph, const passes::StepGraph& step, Target& target) {
  std::vector<std::int64_t> sizes = {1, least_capacity};
  sizes.resize(sizes.size() + step.growths.size(), least_capacity / 2);
  sizes.resize(graph->symbol_count(), typical_batch);
  return std::make_shared<Routine>(Routine::AsItIs{}, std::move(graph), sizes, target);
}

}  // namespace

bool StepProgram::accepts(std::span<std::int64_t> sizes) const {
  if (!all_hold(step.guards, sizes) || !is_short(step, sizes)) return false;
  set_capacity(step, sizes);
  return all_hold(step.fits, sizes);
}

StepPrograms::StepPrograms(std::shared_ptr<const Routine> ordinary, Typical typical, Target& target,
                           const BackendOptions& options)
    : ordinary_(std::move(ordinary)),
      typical_(std::move(typical)),
      target_(target),
      options_(options),
      controls_(passes::find_controls(ordinary_->portable())) {}

std::vector<passes::Carry> StepPrograms::candidates(std::vector<passes::Carry> carries) const {
  const ir::Graph& graph = ordinary_->portable();
  std::erase_if(carries,
                [&](const passes::Carry& carry) { return !passes::may_be_cache(graph.inputs()[carry.input]); });
  const bool is_reference = target_.backend().device().kind == Device::Kind::reference;
  if (carries.size() < 2 || is_reference || !may_attend(graph)) carries.clear();
  return carries;
}

void StepPrograms::prepare(const std::vector<passes::Carry>& candidates) {
  const ir::Graph& graph = ordinary_->portable();
  // Until then, more calls to `carry` are likely to follow.
  const bool is_complete = std::ranges::count_if(graph.outputs(), passes::may_be_cache) == std::ssize(candidates);
  if (!typical_ || candidates.empty() || !is_complete) return;
  std::vector<std::int64_t> sizes = passes::guess_step(graph, controls_, *typical_);
  sizes.push_back(0);
  find(candidates, sizes);
}

const StepProgram* StepPrograms::find(const std::vector<passes::Carry>& carries, std::span<std::int64_t> sizes) {
  const std::scoped_lock lock(mutex_);
  StepProgram* found = nullptr;
  for (StepProgram& program : programs_) {
    if (program.carries != carries || !all_hold(program.step.guards, sizes)) continue;
    if (found == nullptr || !found->step.graph) found = &program;
  }
  if (found != nullptr && (!found->step.graph || !found->accepts(sizes))) return nullptr;
  if (found != nullptr && found->routine) return found;
  if (found == nullptr && programs_.size() == most_programs) return nullptr;
  if (first_unmet(input_requirements(ordinary_->portable()), sizes) != nullptr) return nullptr;

  const WeightStore::Reading reading(target_.weights());
  if (found == nullptr) found = derive(carries, sizes.first(sizes.size() - 1));
  if (found == nullptr || !found->step.graph || !found->accepts(sizes)) return nullptr;
  try {
    compile(*found, sizes);
    return found;
  } catch (const Error& error) {
    passes::do_without_step(error);
    found->step.graph = nullptr;
    return nullptr;
  }
}

StepProgram* StepPrograms::derive(const std::vector<passes::Carry>& carries, SymbolValues sizes) {
  std::optional<passes::StepGraph> step =
      passes::derive_step({.portable = ordinary_->portable(),
                           .controls = controls_,
                           .carries = carries,
                           .sizes = sizes,
                           .widen = target_.backend().device().kind == Device::Kind::cpu,
                           .is_guarded = [&](const ir::Node& node) { return options_.guards(node); }});
  if (step && step->graph) step->graph = target_.weights().merge(step->graph);
  return step ? &programs_.emplace_back(carries, std::move(*step)) : nullptr;
}

/// Not those of the step that happens to come first, or another run of the same engine might choose other tactics.
std::vector<std::int64_t> StepPrograms::sizes_to_tune_for(const passes::StepGraph& step, SymbolValues sizes) const {
  std::vector<std::int64_t> actual(sizes.begin(), sizes.end());
  actual.resize(step.graph->symbol_count());
  if (!typical_) return actual;
  std::vector<std::int64_t> chosen = actual;
  std::ranges::copy(*typical_, chosen.begin());
  chosen[sizes.size() - 1] = capacity_for(step.growths[0].past.evaluate(chosen));
  if (const Dim& batch = step.batch(); batch.is_symbol() && batch.evaluate(chosen) <= 1) {
    chosen[batch.symbol_number()] = typical_batch;
  }
  if (step.added().is_symbol()) chosen[step.added().symbol_number()] = typical_new_rows;
  return first_unmet(input_requirements(*step.graph), chosen) == nullptr ? chosen : actual;
}

void StepPrograms::compile(StepProgram& program, SymbolValues sizes) const {
  const passes::StepGraph& step = program.step;
  auto routine =
      std::make_shared<const Routine>(Routine::AsItIs{}, step.graph, sizes_to_tune_for(step, sizes), target_);
  if (!has_kernels(routine->first_program())) {
    fail(ErrorCode::unsupported, "the device has no kernel for attention on such a cache");
  }
  const ir::Uses uses(*step.graph);
  program.reads.clear();
  for (const ir::Port& port : step.graph->inputs()) {
    program.reads.push_back(uses.is_output(*port.value.node) || !uses.readers(*port.value.node).empty());
  }
  program.entry = make_copy(passes::make_cache_entry(ordinary_->portable(), step), step, target_);
  program.exit = make_copy(passes::make_cache_exit(ordinary_->portable(), step), step, target_);
  if (!step.narrowed.empty())
    program.narrowing = make_copy(passes::make_narrowing(ordinary_->portable(), step), step, target_);
  program.routine = std::move(routine);
  log_at(Severity::info, "{} caches grow in place", step.caches.size());
}

}  // namespace propfan::runtime
