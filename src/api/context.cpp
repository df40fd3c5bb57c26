// The public methods of Context.
#include <algorithm>
#include <cmath>

#include "core/guard.h"
#include "engine/context_impl.h"
#include "ir/ports.h"
#include "runtime/profiler.h"

namespace propfan {

using api::guarded;

Context Engine::make_context() const {
  return Context(guarded([&] { return std::make_unique<Context::Impl>(impl_); }));
}

Context::Context(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Named<Tensor> Context::run(const Bindings& inputs) {
  return guarded([&] {
    Named<Tensor> tensors;
    for (auto& [name, value] : impl_->run(inputs, nullptr)) {
      if (value.kind() != Value::Kind::tensor) {
        fail(ErrorCode::invalid_argument, "output '{}' is not a tensor; use run_values", name);
      }
      tensors.emplace_back(std::move(name), value.tensor());
    }
    return tensors;
  });
}

Named<Value> Context::run_values(const std::map<std::string, Value>& inputs) {
  return guarded([&] { return impl_->run_values(inputs); });
}

void Context::enqueue(const Bindings& inputs, const Bindings& outputs, Stream stream) {
  guarded([&] { impl_->enqueue(inputs, outputs, stream); });
}

Named<Shape> Context::wait() {
  return guarded([&] {
    impl_->check_enqueued();
    if (!impl_->enqueued)
      fail(ErrorCode::invalid_argument, "there are no output shapes: the last enqueue failed, or there was none");
    Named<Shape> shapes;
    for (std::size_t i = 0; i < impl_->outputs.size(); ++i) {
      shapes.emplace_back(impl_->graph.outputs()[i].name, impl_->outputs[i].shape);
    }
    return shapes;
  });
}

std::vector<double> Context::time(const Bindings& inputs, int runs, int warmups) {
  if (runs < 0 || warmups < 0) {
    fail(ErrorCode::invalid_argument, "cannot time {} runs after {} warm-ups: neither may be negative", runs, warmups);
  }
  return guarded([&] {
    std::vector<double> times;
    times.reserve(runs);
    impl_->repeat(inputs, [&](const std::function<void()>& run_once) {
      times.clear();  // of an attempt that has overflowed
      for (int i = 0; i < warmups; ++i) run_once();
      impl_->executor.synchronize();
      for (int i = 0; i < runs; ++i) times.push_back(impl_->executor.work().time(run_once));
    });
    return times;
  });
}

std::vector<LayerTime> Context::profile(const Bindings& inputs, int runs) {
  if (runs < 1) fail(ErrorCode::invalid_argument, "a profile needs at least 1 run, but {} were asked for", runs);
  return guarded([&] {
    std::vector<LayerTime> times;
    impl_->repeat(inputs, [&](const std::function<void()>& run_once) {
      run_once();
      runtime::Profiler profiler(impl_->executor);
      for (int i = 0; i < runs; ++i) {
        profiler.start_run();
        run_once();
      }
      times = profiler.results();
    });
    return times;
  });
}

void Context::bind(std::string_view input, const TensorView& tensor) {
  guarded([&] { impl_->bind(input, tensor); });
}

void Context::carry(std::string_view output, std::string_view input) {
  const ir::Graph& graph = impl_->graph;
  const std::size_t from = ir::find_port(graph.outputs(), output, "output", ErrorCode::invalid_argument);
  const std::size_t to = ir::find_port(graph.inputs(), input, "input", ErrorCode::invalid_argument);
  guarded([&] {
    impl_->carry(from, to);
    impl_->stepper.prepare();
  });
}

std::vector<std::string> Context::carry_cache() {
  return guarded([&] { return impl_->carry_cache(); });
}

void Context::reset() try {
  for (Impl::Input& input : impl_->inputs) input.carried = {};
  impl_->stepper.drop_caches();
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

void Context::set_scratch(void* data, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(data) % runtime::memory_alignment != 0) {
    fail(ErrorCode::invalid_argument, "scratch memory must be aligned to {} bytes, but its address is {}",
         runtime::memory_alignment, data);
  }
  guarded([&] { impl_->executor.set_arena(data, bytes); });
  const std::optional<std::size_t> size = data != nullptr ? std::optional(bytes) : std::nullopt;
  if (size != impl_->scratch_bytes) impl_->admitted.reset();
  impl_->scratch_bytes = size;
}

void Context::release_memory() {
  guarded([&] {
    impl_->runner.release();
    impl_->executor.release_memory();
  });
}

Context Context::clone(std::optional<Device> device) {
  const Engine engine(impl_->engine);
  Context other = engine.clone(device.value_or(engine.device())).make_context();
  guarded([&] { other.impl_->copy_state(*impl_); });
  return other;
}

void Context::seed(std::uint64_t seed) { impl_->executor.seed(seed); }

void Context::set_timeout(std::optional<double> seconds) {
  if (seconds && std::isnan(*seconds)) fail(ErrorCode::invalid_argument, "a timeout must be a number, but it is NaN");
  impl_->executor.stopper().timeout = seconds;
}

void Context::stop_when(std::function<bool()> should_stop) {
  impl_->executor.stopper().should_stop = std::move(should_stop);
}

}  // namespace propfan
