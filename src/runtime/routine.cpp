// Takes a portable graph through the passes of a device, and picks the program for given sizes.
#include "runtime/routine.h"

#include <algorithm>
#include <cmath>

#include "core/dim_text.h"
#include "core/log.h"
#include "core/workers.h"
#include "passes/passes.h"

namespace propfan::runtime {
namespace {

bool is_reference(const Target& target) { return target.backend().device().kind == Device::Kind::reference; }

ir::GraphPtr lower(const ir::Graph& graph, const Target& target) {
  const WeightStore::Reading reading(target.weights());
  const WorkerLimit limit(target.threads());
  const Backend& backend = target.backend();
  ir::GraphPtr lowered = is_reference(target) ? backend.lower(graph) : backend.lower(*passes::optimise(graph));
  if (dump_enabled()) dump("program.txt", ir::to_string(*lowered));
  return target.weights().merge(std::move(lowered));
}

const Dim* first_failed(const Dims& guards, SymbolValues symbols) {
  const auto failed = std::ranges::find_if(guards, [&](const Dim& guard) { return guard.evaluate(symbols) == 0; });
  return failed == guards.end() ? nullptr : &*failed;
}

/// Twice as large and half as large are equally far.
double ratio_between(std::int64_t a, std::int64_t b) {
  return std::abs(std::log((static_cast<double>(a) + 1) / (static_cast<double>(b) + 1)));
}

}  // namespace

std::pair<double, double> distance(SymbolValues sizes, SymbolValues low, SymbolValues typical, SymbolValues high) {
  std::pair<double, double> total;
  for (std::size_t i = 0; i < low.size(); ++i) {
    // The symbols that no input defines are negative in `low`.
    if (low[i] < 0) continue;
    total.first += ratio_between(sizes[i], std::max(low[i], std::min(sizes[i], high[i])));
    if (!typical.empty()) total.second += ratio_between(sizes[i], typical[i]);
  }
  return total;
}

void check(const Requirements& requirements, SymbolValues symbols) {
  if (const ir::Requirement* unmet = first_unmet(requirements, symbols)) {
    const std::string source = unmet->source.empty() ? "" : text("node '{}': ", unmet->source);
    throw Error(ErrorCode::invalid_input, source + unmet->explain(symbols));
  }
}

Routine::Routine(ir::GraphPtr portable, std::vector<TunedSizes> profiles, Target& target)
    : portable_(target.weights().adopt(std::move(portable))),
      target_(target),
      requirements_(input_requirements(*portable_)) {
  for (TunedSizes& sizes : profiles) {
    if (sizes.typical && first_unmet(requirements_, *sizes.typical) != nullptr) sizes.typical.reset();
    passes::Specialised specialised = {portable_, {}};
    if (sizes.typical && !is_reference(target)) {
      const WeightStore::Reading reading(target.weights());
      const WorkerLimit limit(target.threads());
      specialised = passes::specialise(*portable_, *sizes.typical);
    }
    std::erase_if(sizes.further,
                  [&](const auto& other) { return first_failed(specialised.guards, other.values) != nullptr; });
    std::unique_ptr<Program> program = compile(*specialised.graph, sizes);
    variants_.push_back({std::move(sizes), std::move(specialised.guards), std::move(program)});
  }
  // If an end of a range needs the general program, as a decoder's empty cache can, no run should wait for it.
  for (const Variant& variant : variants_) {
    for (const auto* end : {&variant.sizes.low, &variant.sizes.high}) {
      if (!end->empty() && first_unmet(requirements_, *end) == nullptr) static_cast<void>(program_for(*end));
    }
  }
}

Routine::Routine(AsItIs /*tag*/, ir::GraphPtr graph, Typical typical, Target& target)
    : portable_(target.weights().adopt(std::move(graph))),
      target_(target),
      requirements_(input_requirements(*portable_)) {
  TunedSizes sizes{std::move(typical)};
  std::unique_ptr<Program> program = compile(*portable_, sizes);
  variants_.push_back({std::move(sizes), {}, std::move(program)});
}

std::unique_ptr<Program> Routine::compile(const ir::Graph& graph, const TunedSizes& sizes) const {
  return std::make_unique<Program>(lower(graph, target_), sizes.typical, sizes.stated, sizes.further, target_);
}

const Program& Routine::program_for(SymbolValues symbols) const {
  // Before the guards, so that a mistake in the inputs does not cost a compilation.
  check(requirements_, symbols);
  const auto distance_to = [&](const TunedSizes& sizes) {
    return distance(symbols, sizes.low, sizes.typical ? SymbolValues(*sizes.typical) : SymbolValues(), sizes.high);
  };
  const Variant* best = nullptr;
  for (const Variant& variant : variants_) {
    if (first_failed(variant.guards, symbols) != nullptr) continue;
    if (best == nullptr || distance_to(variant.sizes) < distance_to(best->sizes)) best = &variant;
  }
  if (best != nullptr) return *best->program;
  const std::scoped_lock lock(mutex_);
  if (!general_) {
    log_at(Severity::info, "compiling the general program, since {} does not hold for some inputs",
           brief(*first_failed(variants_.front().guards, symbols)));
    const TunedSizes& sizes = variants_.front().sizes;
    general_ = compile(*portable_, {.typical = sizes.typical, .stated = sizes.stated});
  }
  return *general_;
}

}  // namespace propfan::runtime
