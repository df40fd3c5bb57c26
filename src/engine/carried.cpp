// The values that go from one run to the next, and the caches among them that stay in place.
#include <algorithm>

#include "core/types.h"
#include "engine/context_impl.h"
#include "runtime/typical.h"

namespace propfan {
namespace {

using runtime::Slot;
using Choice = runtime::Stepper::Choice;

/// The output that a cache's input has by the names of Optimum, onnxruntime-genai and ONNX Runtime's own exporters.
std::optional<std::size_t> find_present(const ir::Graph& graph, std::string_view input) {
  for (const std::string_view past : {"past_key_values", "past"}) {
    for (const std::string_view present : {"present", "present_key_values"}) {
      if (!input.starts_with(past)) continue;
      const auto found =
          std::ranges::find(graph.outputs(), text("{}{}", present, input.substr(past.size())), &ir::Port::name);
      if (found != graph.outputs().end()) return found - graph.outputs().begin();
    }
  }
  return std::nullopt;
}

bool has_free_batch(const ir::Type& type) { return !type.shape.empty() && !type.shape[0].is_constant(); }

/// What a cache starts with on an axis. That is 0, unless the model requires one number, as for the heads that
/// onnxruntime-genai leaves open, or requires more of an axis that does not grow, as for a sliding window.
std::int64_t first_size(const ir::Graph& graph, const Dim& size, bool grows) {
  if (!size.is_symbol()) return size.constant();
  Shape symbols(graph.symbol_count());
  std::int64_t& chosen = symbols[size.symbol_number()];
  for (const ir::Requirement& requirement : graph.requirements()) {
    const Dim& condition = requirement.condition;
    std::vector<int> involved;
    condition.collect_symbols(involved);
    if (involved != std::vector{size.symbol_number()} || (grows && condition.kind() != Dim::Kind::equal)) continue;
    for (const Dim& stated : requirement.arguments) {
      if (stated.is_constant() && condition.evaluate(symbols) == 0) chosen = std::max(chosen, stated.constant());
    }
  }
  return chosen;
}

/// What a long prompt leaves behind, such as the room for its logits, is freed from this size on. That takes far less
/// time than such a prompt does.
constexpr std::size_t most_idle_between_steps = std::size_t{64} << 20U;

/// A merged decoder gives its encoder's keys and values once, and empty tensors after that. A cache that is empty
/// because of the inputs' sizes, as at the end of a chunk, is meant to be.
bool is_placeholder(const ir::Graph& graph, const ir::Type& type, const Shape& shape) {
  const auto is_chosen = [&](const Dim& size) { return size == 0 || runtime::depends_on_data(graph, size); };
  return std::ranges::count(shape, 0) != 0 && (!type.is_tensor() || std::ranges::any_of(type.shape, is_chosen));
}

}  // namespace

void Context::Impl::carry(std::size_t output, std::size_t input) {
  const ir::Port& from = graph.outputs()[output];
  const ir::Port& to = graph.inputs()[input];
  const ir::Type& given = from.value.type();
  const ir::Type& wanted = to.value.type();
  const auto may_be_equal = [](const Dim& a, const Dim& b) { return !a.is_constant() || !b.is_constant() || a == b; };
  if (given.is_tensor() && wanted.is_tensor() &&
      (given.element != wanted.element || !std::ranges::equal(given.shape, wanted.shape, may_be_equal))) {
    fail(ErrorCode::invalid_argument, "output '{}' is {}, so it cannot be carried to input '{}', which is {}",
         from.name, to_string(given), to.name, to_string(wanted));
  }
  const int earlier = inputs[input].carried_from;
  if (std::cmp_equal(earlier, output)) return;
  if (earlier >= 0) {
    fail(ErrorCode::invalid_argument, "output '{}' is carried to input '{}' already", graph.outputs()[earlier].name,
         to.name);
  }
  std::vector<passes::Carry> carries = stepper.carries();
  carries.push_back({.output = static_cast<int>(output), .input = static_cast<int>(input)});
  stepper.set_carries(std::move(carries));
  inputs[input].carried_from = static_cast<int>(output);
  outputs[output].carried = true;
}

std::vector<std::string> Context::Impl::carry_cache() {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ir::Port& port = graph.inputs()[i];
    const std::optional<std::size_t> output = find_present(graph, port.name);
    if (!output || !port.value.type().is_tensor()) continue;
    carry(*output, i);
    inputs[i].is_cache = true;
    names.push_back(port.name);
  }
  if (names.empty()) {
    fail(ErrorCode::invalid_argument,
         "no input named past_key_values.X or past_X has an output named present.X or present_X; use carry");
  }
  const auto flag = std::ranges::find(graph.inputs(), "use_cache_branch", &ir::Port::name);
  if (flag != graph.inputs().end() && flag->value.type().is_tensor() && product(flag->value.shape()) == 1) {
    // On the host, which is where an If needs it.
    Input& input = inputs[flag - graph.inputs().begin()];
    const Shape shape(flag->value.rank(), 1);
    input.bound.assign(make_tensor(flag->value.element(), shape, {0}));
    input.after_a_run.assign(make_tensor(flag->value.element(), shape, {1}));
  }
  stepper.prepare();
  return names;
}

void Context::Impl::start_empty(std::size_t input, const Bindings& tensors) {
  const ir::Type& type = graph.inputs()[input].value.type();
  Shape shape;
  const Dims& present = graph.outputs()[inputs[input].carried_from].value.type().shape;
  for (const Dim& size : type.shape) {
    const Dim next = shape.size() < present.size() ? present[shape.size()] : Dim();
    // What the model requires of another input, such as a least number of tokens, does not hold for a cache.
    const auto has_next = [&](const passes::Carry& carry) {
      return std::ranges::count(graph.inputs()[carry.input].value.type().shape, next) != 0;
    };
    const bool stays = !size.is_constant() && next.is_symbol() && std::ranges::any_of(stepper.carries(), has_next);
    shape.push_back(first_size(graph, stays ? next : size, !stays));
  }
  const auto states_batch = [&](const ir::Port& port) {
    return has_free_batch(port.value.type()) && tensors.contains(port.name) && !tensors.at(port.name).shape.empty();
  };
  if (has_free_batch(type)) {
    const auto first = std::ranges::find_if(graph.inputs(), states_batch);
    shape[0] = first == graph.inputs().end() ? 1 : tensors.at(first->name).shape[0];
  }
  // A state of fixed size, as a convolution's or that of TensorScatter, starts from zeros.
  runner.inputs[input].assign(zeros(type.element, shape));
}

void Context::Impl::keep_carried_values() {
  for (const auto& [output, input] : stepper.carries()) {
    const Slot& result = runner.outputs[output];
    const bool stays =
        inputs[input].is_cache && is_placeholder(graph, graph.outputs()[output].value.type(), result.shape);
    next_carried[input] = stays ? runner.inputs[input] : result;
    engine::detach(next_carried[input], executor);
  }
}

void Context::Impl::advance_carried_values() {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Input& input = inputs[i];
    if (input.carried_from >= 0) {
      std::swap(input.carried, next_carried[i]);
      next_carried[i].release();
    } else if (input.after_a_run.kind != Value::Kind::none) {
      input.carried = input.after_a_run;
    }
  }
  if (is_step) stepper.commit();
}

void Context::Impl::copy_state(Impl& from) {
  if (from.stepper.holds_caches()) {
    const runtime::Executor::Scope scope(from.executor, std::nullopt);
    from.take_caches_back();
  }
  from.executor.finish();
  // Copies, since each executor hands its memory out again in the order of its own queue.
  const auto copy = [&](Slot slot) {
    if (slot.kind == Value::Kind::none) return slot;
    if (slot.kind != Value::Kind::tensor || engine != from.engine) {
      const runtime::Executor::Scope scope(from.executor, std::nullopt);
      slot.assign(from.executor.to_value(slot, false));
    }
    const runtime::Executor::Scope scope(executor, std::nullopt);
    if (slot.kind == Value::Kind::sequence) {
      for (const Tensor& item : std::exchange(slot.sequence, {})) slot.sequence.push_back(Tensor::copy_of(item));
    } else if (slot.type != DataType::string) {
      const Slot source = slot;  // keeps the memory until it is copied
      executor.stage(slot);
      executor.synchronize();
      slot.host.reset();
    }
    return slot;
  };
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    inputs[i].bound = copy(from.inputs[i].bound);
    inputs[i].carried = copy(from.inputs[i].carried);
    inputs[i].carried_from = from.inputs[i].carried_from;
    inputs[i].is_cache = from.inputs[i].is_cache;
    inputs[i].after_a_run = from.inputs[i].after_a_run;
  }
  stepper.set_carries(from.stepper.carries());
  for (std::size_t i = 0; i < outputs.size(); ++i) outputs[i].carried = from.outputs[i].carried;
}

void Context::Impl::choose_program(bool may_wait) {
  const Choice choice = may_step ? stepper.select(runner.inputs, runner.symbols()) : Choice::ordinary;
  is_step = choice != Choice::ordinary;
  if (is_step) {
    engine->ranges.widen(runner.inputs);
  } else if (may_step) {
    admit();
  }
  if (choice == Choice::resume) return;
  if (stepper.holds_caches()) {
    take_caches_back();
    for (const auto& [output, input] : stepper.candidates()) {
      if (inputs[input].view == nullptr && inputs[input].carried.kind == Value::Kind::tensor)
        runner.inputs[input] = inputs[input].carried;
    }
  } else if (is_step && may_wait && executor.idle_bytes() > most_idle_between_steps) {
    // Before the caches get their buffers, which would take any larger block and keep it.
    executor.drop_idle_memory();
  }
  is_step ? stepper.enter(runner.inputs) : stepper.drop_caches();
}

void Context::Impl::run_program(std::span<const runtime::Destination> places) {
  is_step ? stepper.run(runner.inputs, runner.outputs, places) : runner.run(places);
}

void Context::Impl::read_out_caches() {
  const auto is_wanted = [&](const passes::Carry& carry) {
    const Slot& result = runner.outputs[carry.output];
    return outputs[carry.output].view != nullptr && !result.device && !result.host && result.bytes() != 0;
  };
  if (!is_step || std::ranges::none_of(stepper.carries(), is_wanted)) return;
  for (auto& [ports, cache] : stepper.copy_caches(true)) runner.outputs[ports.output] = std::move(cache);
}

void Context::Impl::take_caches_back() {
  for (auto& [ports, cache] : stepper.copy_caches(false)) inputs[ports.input].carried = std::move(cache);
  stepper.drop_caches();
}

}  // namespace propfan
