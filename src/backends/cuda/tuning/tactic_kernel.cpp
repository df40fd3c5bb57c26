// Picks among the choices that were tuned for a node, by the sizes alone.
#include "backends/cuda/tuning/tactic_kernel.h"

#include <algorithm>
#include <cmath>

#include "backends/cuda/driver/replaced_input.h"
#include "core/log.h"

namespace propfan::cuda {
namespace {

using std::size_t;

/// Puts the packed weights in the place of input 1.
class PackedLaunch final : public runtime::Launch {
 public:
  PackedLaunch(std::unique_ptr<Launch> launch, void* packed) : launch_(std::move(launch)), packed_(packed) {}

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    run_with_input(*launch_, queue, arguments, 1, packed_);
  }

  [[nodiscard]] size_t workspace_bytes() const override { return launch_->workspace_bytes(); }

 private:
  std::unique_ptr<Launch> launch_;
  void* packed_;
};

/// Of a MatMul or Conv.
double multiply_adds(const ir::Node& node, SymbolValues symbols) {
  const Dims& weights = node.inputs[1].shape();
  const Dim depth = is_conv(node) ? product(std::span(weights).subspan(1)) : node.inputs[0].dim(-1);
  return static_cast<double>(product(node.type().shape).evaluate(symbols)) *
         static_cast<double>(depth.evaluate(symbols));
}

bool runs_loops(const Tactic& tactic) { return tactic.name().starts_with("generated loops"); }

/// Null if none can do these sizes, or has its library.
std::unique_ptr<runtime::Launch> plan_any(std::span<const std::unique_ptr<Tactic>> tactics, SymbolValues symbols) {
  for (const auto& tactic : tactics) {
    try {
      if (std::unique_ptr<runtime::Launch> launch = tactic->plan(symbols)) return launch;
    } catch (const Error& error) {
      log_at(Severity::debug, "{}: {}", tactic->name(), error.what());
    }
  }
  return nullptr;
}

}  // namespace

double work_of(const ir::Node& core, SymbolValues symbols) {
  const auto elements = [&](const Dims& shape) { return static_cast<double>(product(shape).evaluate(symbols)); };
  double work = elements(core.type().shape);
  if (core.op == ir::Op::Attention) return std::log1p(work * elements({core.inputs[1].dim(1)}));
  if (core.input(0)) work += elements(core.inputs[0].shape());
  return std::log1p(work);
}

TacticKernel::TacticKernel(const Session& session, std::shared_ptr<const ir::Node> core, std::vector<Tuned> choices,
                           SymbolValues typical)
    : session_(session), core_(std::move(core)), choices_(std::move(choices)) {
  for (const Tuned& choice : choices_) forecast_.add_tactic(choice.tactics[0]->name(), choice.work, choice.samples);
  warn_if_slow(*choices_[0].tactics[0], typical);
}

std::unique_ptr<runtime::Launch> TacticKernel::plan(SymbolValues symbols) const {
  if (session_.gpu.context == nullptr) return make_launch({});
  const ContextScope scope(session_.gpu.context);
  const double work = work_of(*core_, symbols);
  const Tuned& nearest = choices_[forecast_.nearest(work)];
  if (runs_loops(*nearest.tactics[0]) && work > nearest.work + 1 && multiply_adds(*core_, symbols) > 1e7) {
    // They won only because the layer was tiny at the sizes that it was tuned for.
    if (std::unique_ptr<runtime::Launch> launch = plan_any(std::span(nearest.tactics).subspan(1), symbols))
      return launch;
  }
  const size_t likeliest = forecast_.pick(work, [&](size_t i) { return choices_[i].tactics[0]->effort(symbols); });
  for (const Tuned* choice : {&choices_[likeliest], &nearest}) {
    for (const auto& tactic : choice->tactics) {
      std::unique_ptr<runtime::Launch> launch = tactic->plan(symbols);
      if (!launch) continue;
      warn_if_slow(*tactic, symbols);
      if (choices_.size() > 1 && log_enabled(Severity::debug)) {
        log_at(Severity::debug, "{}: {} for a result of {}", describe(*core_), tactic->name(),
               to_string(evaluate(core_->type().shape, symbols)));
      }
      if (choice->packed) return std::make_unique<PackedLaunch>(std::move(launch), choice->packed.get());
      return launch;
    }
  }
  fail(ErrorCode::unsupported, "{}: a result of {} is too large for the GPU's kernels", describe(*core_),
       to_string(evaluate(core_->type().shape, symbols)));
}

bool TacticKernel::reads_input(size_t index) const {
  return std::ranges::any_of(choices_, [&](const Tuned& choice) { return choice.tactics[0]->reads_input(index); });
}

void TacticKernel::warn_if_slow(const Tactic& tactic, SymbolValues symbols) const {
  constexpr double large = 1e8;  // about 100 microseconds in plain loops
  if (!runs_loops(tactic) || multiply_adds(*core_, symbols) < large || has_warned_.exchange(true)) return;
  log_at(Severity::warning, "{}, in {}, runs as plain loops, which can be 100 times slower than a tuned kernel",
         describe(*core_), core_->inputs[0].element());
}

}  // namespace propfan::cuda
