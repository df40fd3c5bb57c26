// What a context does when float16 has overflowed: it measures the run, widens its engine, and runs again.
#include <algorithm>

#include "core/log.h"
#include "core/types.h"
#include "engine/observed_engine.h"
#include "passes/precision/observe.h"
#include "passes/precision/overflows.h"
#include "passes/precision/precision.h"

namespace propfan {
namespace {

bool is_stop(const Error& error) {
  return error.code() == ErrorCode::cancelled || error.code() == ErrorCode::timed_out;
}

std::string list(const std::vector<ir::Site>& sites) {
  constexpr std::size_t most_names = 8;
  std::vector<std::string> names;
  for (const ir::Site& site : sites) {
    if (std::ranges::count(names, describe(site)) == 0) names.push_back(describe(site));
  }
  const std::size_t more = names.size() - std::min(names.size(), most_names);
  names.resize(names.size() - more);
  return more == 0 ? join(names) : text("{} and {} more", join(names), more);
}

/// All that follows an overflow is spoilt, so a run shows only its first. One with no overflow shows all at once.
std::vector<ir::Site> find_large_values(Context::Impl& context, const Bindings& tensors,
                                        const Context::Impl::Values* others) {
  std::vector<ir::Site> found;
  const auto note = [&](const ir::Node& node, const Tensor& greatest) {
    const ir::Site site = passes::observed_site(node);
    if (to_doubles(greatest).at(0) > passes::largest_measured && std::ranges::count(found, site) == 0) {
      found.push_back(site);
    }
  };
  try {
    formats::Durable durable = context.engine->durable();
    const ir::GraphPtr whole = durable.graph;  // the twin shares its constants
    durable.graph = passes::measure_ranges(*whole, durable.model_halves);
    engine::ObservedEngine twin(std::move(durable), context.engine->options.load, note);
    twin.context.copy_state(context);
    twin.context.executor.generator = context.executor.generator;
    twin.context.executor.tolerated = context.executor.tolerated;
    twin.context.executor.stopper().should_stop = [&] {
      context.executor.stopper().check();
      return false;
    };
    const runtime::Stopper::Scope watched(twin.context.executor.stopper());
    twin.context.run_once(tensors, others);
  } catch (const Error& error) {
    if (is_stop(error)) throw;
    // The overflows are then found one by one, and an error of the model's own comes again.
    log_at(Severity::info, "the ranges of this run cannot be measured: {}", error.what());
  }
  return found;
}

}  // namespace

void Context::Impl::follow_engine() {
  if (revision == engine->revision.load(std::memory_order_acquire)) return;
  if (stepper.holds_caches()) {
    const runtime::Executor::Scope scope(executor, std::nullopt);
    take_caches_back();
  }
  executor.finish();
  revision = engine->revision.load(std::memory_order_acquire);
  // A graph of the caller's still launches the kernels that it has captured.
  if (executor.was_captured()) captured_routines.push_back(runner.routine());
  runner.switch_to(engine->runnable());
  stepper.switch_to(engine->steps());
  admitted.reset();
  scratch_bytes.reset();  // it was right when the caller gave it; the executor makes up for what it now lacks
}

bool Context::Impl::widen(const std::vector<ir::Site>& sites, const ir::Site& first) {
  if (engine->widen({sites.begin(), sites.end()})) return true;
  // A device may have fused the value that has the name with one that has none.
  if (!first.tensor.empty() && engine->widen({{{}, first.node}})) return true;
  log_at(Severity::warning, "{} is beyond the range of float16, which is the type that it was asked to have",
         describe(first));
  executor.tolerated.insert(first);
  return false;
}

void Context::Impl::until_in_range(const Bindings& tensors, const Values* others,
                                   const std::function<void()>& attempt) {
  std::vector<ir::Site> widened;
  for (const runtime::Executor::Generator draws = executor.generator;; executor.generator = draws) {
    follow_engine();
    try {
      attempt();
      if (!executor.has_overflowed()) break;
    } catch (const Error& error) {
      // A NaN that becomes an index or a size makes for other errors.
      if (!executor.has_overflowed()) throw;
      if (is_stop(error) && !has_unchecked_run) {
        executor.take_overflows();
        throw;
      }
    }
    std::ranges::for_each(next_carried, &runtime::Slot::release);
    if (has_unchecked_run) check_enqueued();
    const ir::Site first = executor.take_overflows().at(0);
    const std::scoped_lock lock(engine->widening);
    if (revision != engine->revision) continue;
    executor.generator = draws;
    std::vector<ir::Site> sites = find_large_values(*this, tensors, others);
    sites.insert(sites.begin(), first);
    if (widen(sites, first)) widened.insert(widened.end(), sites.begin(), sites.end());
  }
  if (widened.empty()) return;
  log_at(Severity::notice,
         "float16 overflowed, so these tensors are float32 from now on: {}; save the engine to keep that",
         list(widened));
}

void Context::Impl::check_enqueued() {
  try {
    executor.finish();
  } catch (const Error&) {
    if (!executor.has_overflowed()) throw;
  }
  has_unchecked_run = false;
  if (!executor.has_overflowed()) return;
  const ir::Site first = executor.take_overflows().at(0);
  {
    const std::scoped_lock lock(engine->widening);
    if (revision == engine->revision && !widen({first}, first)) return;
  }
  enqueued = false;
  must_wait = true;
  const bool carries = std::ranges::any_of(outputs, &Output::carried);
  fail(ErrorCode::invalid_input,
       "{} overflowed float16 in a run that was enqueued, so its results are wrong. It is float32 from now on: {}{}",
       describe(first), carries ? "reset the carried values and enqueue again" : "enqueue again",
       executor.was_captured() ? ", and capture that anew" : "");
}

}  // namespace propfan
