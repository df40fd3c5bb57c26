// Takes a portable graph through the passes of a device, and picks the program for given sizes.
#include "runtime/routine.h"

#include <algorithm>

#include "core/log.h"
#include "passes/passes.h"

namespace propfan::runtime {
namespace {

bool is_reference(const Target& target) { return target.backend().device().kind == Device::Kind::reference; }

}  // namespace

void check(const Requirements& requirements, SymbolValues symbols) {
  if (const ir::Requirement* unmet = first_unmet(requirements, symbols)) {
    const std::string source = unmet->source.empty() ? "" : text("node '{}': ", unmet->source);
    throw Error(ErrorCode::invalid_input, source + unmet->explain(symbols));
  }
}

Routine::Routine(ir::GraphPtr portable, Typical typical, Target& target)
    : portable_(std::move(portable)),
      target_(target),
      requirements_(input_requirements(*portable_)),
      typical_(std::move(typical)) {
  if (typical_ && first_unmet(requirements_, *typical_) != nullptr) typical_.reset();
  if (typical_ && !is_reference(target)) {
    passes::Specialised specialised = passes::specialise(*portable_, *typical_);
    guards_ = std::move(specialised.guards);
    first_ = compile(*specialised.graph, typical_);
  } else {
    first_ = compile(*portable_, typical_);
  }
}

std::unique_ptr<Program> Routine::compile(const ir::Graph& graph, Typical typical) const {
  const Backend& backend = target_.backend();
  ir::GraphPtr lowered = is_reference(target_) ? backend.lower(graph) : backend.lower(*passes::optimise(graph));
  if (dump_enabled()) dump("program.txt", ir::to_string(*lowered));
  return std::make_unique<Program>(std::move(lowered), std::move(typical), target_);
}

const Program& Routine::program_for(SymbolValues symbols) const {
  // Before the guards, so that a mistake in the inputs does not cost a compilation.
  check(requirements_, symbols);
  const auto failed = std::ranges::find_if(guards_, [&](const Dim& guard) { return guard.evaluate(symbols) == 0; });
  if (failed == guards_.end()) return *first_;
  const std::scoped_lock lock(mutex_);
  if (!general_) {
    log_at(Severity::info, "compiling the general program, since {} does not hold for these inputs",
           to_string(*failed));
    general_ = compile(*portable_, typical_);
  }
  return *general_;
}

}  // namespace propfan::runtime
