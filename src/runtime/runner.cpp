// Runs a program's phases: replays its segments, and moves values between them and the host.
#include "runtime/runner.h"

#include <algorithm>

#include "core/types.h"
#include "ir/product.h"
#include "runtime/dynamic_nodes.h"
#include "runtime/host_kernel.h"
#include "runtime/profiler.h"

namespace propfan::runtime {
namespace {

/// Per segment. A Replay can be a CUDA graph, which takes device memory.
constexpr std::size_t replay_limit = 256;

struct Prepared {
  std::shared_ptr<const Plan> plan;
  std::unique_ptr<Replay> replay;

  Prepared(std::shared_ptr<const Plan> shared, Queue& queue)
      : plan(std::move(shared)), replay(queue.prepare(plan->schedule)) {}
};

}  // namespace

/// The state for one of the routine's programs.
class Runner::Frame {
 public:
  Frame(const Program& program, Runner& runner)
      : program_(program),
        liveness_(program.liveness()),
        runner_(runner),
        executor_(runner.executor_),
        symbols_(std::max<std::size_t>(program.graph().symbol_count(), runner.symbols_.size())),
        storage_(liveness_.value_count()),
        slots_(storage_.size()),
        phases_(program.phases().size()) {
    for (std::size_t i = 0; i < storage_.size(); ++i) slots_[i] = &storage_[i];
    const std::vector<ir::Port>& ports = program.graph().inputs();
    for (std::size_t i = 0; i < ports.size(); ++i) slots_[liveness_.index(ports[i].value)] = &runner.inputs.at(i);
  }

  [[nodiscard]] const Program& program() const { return program_; }

  void run(std::span<const Destination> destinations) {
    std::ranges::copy(runner_.symbols_, symbols_.begin());
    if (program_.draws_random_numbers()) random_keys_ = executor_.next_random_keys();
    try {
      for (std::size_t i = 0; i < phases_.size(); ++i) run_phase(i, destinations);
      const std::vector<ir::Port>& ports = program_.graph().outputs();
      for (std::size_t i = 0; i < ports.size(); ++i) fetch(ports[i].value, runner_.outputs[i], true);
      for (const ir::Port& port : ports) release(port.value, std::numeric_limits<int>::max());
    } catch (...) {
      for (const ir::Node* node : program_.graph().nodes()) release_around(*node, std::numeric_limits<int>::max());
      throw;
    }
  }

 private:
  struct PhaseState {
    std::vector<Lru<PlanKey, std::unique_ptr<Prepared>>> replays;  // by step
    std::unique_ptr<DynamicNode> dynamic;
  };

  Slot& slot(ir::Expr stored) {
    Slot& found = *slots_[liveness_.index(stored)];
    if (found.kind == Value::Kind::none && stored.is(ir::Op::Constant)) {
      found.assign(program_.target().weights().keep(stored->attributes.tensor("value")));
    }
    return found;
  }

  /// With `for_device`, a constant comes with its place on the device, so that it is not uploaded in every run.
  void fetch(ir::Expr value, Slot& into, bool for_device) {
    if (!value) return into.assign(Value());
    const ir::Expr stored = storage_of(value);
    Slot& from = slot(stored);
    if (for_device && !from.device && stored.is(ir::Op::Constant) && from.type != DataType::string) {
      from.device = program_.target().upload(stored->attributes.tensor("value"));
    }
    into = from;
    if (value != stored) evaluate_into(into.shape, value.shape(), symbols_);
  }

  /// Lets go of a value if no node after `done` needs it.
  void release(ir::Expr value, int done) {
    const ir::Expr stored = storage_of(value);
    if (stored->op == ir::Op::Input || stored->op == ir::Op::Constant) return;
    if (liveness_.last_reader(stored) <= done) slots_[liveness_.index(stored)]->release();
  }

  void release_around(const ir::Node& node, int done) {
    for (const ir::Expr input : node.inputs) {
      if (input) release(input, done);
    }
    for (std::size_t i = 0; i < node.types.size(); ++i) release(node.result(static_cast<int>(i)), done);
  }

  void run_phase(std::size_t index, std::span<const Destination> destinations) {
    const Phase& phase = program_.phases()[index];
    PhaseState& state = phases_[index];
    executor_.stopper().check();
    if (index != 0) check(phase.requirements, symbols_);
    const std::vector<Step>& steps = program_.steps(phase, symbols_);
    state.replays.resize(steps.size());
    for (std::size_t i = 0; i < steps.size(); ++i) {
      if (steps[i].segment) {
        run_segment(*steps[i].segment, state.replays[i], destinations);
      } else {
        timed(*steps[i].host_node, [&] { run_on_host(*steps[i].host_node); });
      }
    }
    if (phase.dynamic == nullptr) return;
    if (!state.dynamic) state.dynamic = std::make_unique<DynamicNode>(program_, phase, executor_);
    if (phase.dynamic->graphs.empty() && phase.dynamic->op != ir::Op::Deferred) {
      timed(*phase.dynamic, [&] { run_dynamic(*phase.dynamic, *state.dynamic); });
    } else {
      run_dynamic(*phase.dynamic, *state.dynamic);
    }
  }

  template <class Work>
  void timed(const ir::Node& node, const Work& work) {
    if (executor_.profiler != nullptr) return executor_.profiler->time_on_host(node, work);
    work();
  }

  Prepared& prepare(const Segment& segment, Lru<PlanKey, std::unique_ptr<Prepared>>& replays) {
    segment.make_key(symbols_, key_);
    if (const auto* known = replays.find(key_)) return **known;
    if (replays.size() >= replay_limit) {
      // Many at a time, since the device must be done with them.
      executor_.synchronize();
      replays.keep_newest(replay_limit * 3 / 4);
    }
    return *replays.add(key_, std::make_unique<Prepared>(segment.plan(symbols_), executor_.work()));
  }

  void run_segment(const Segment& segment, Lru<PlanKey, std::unique_ptr<Prepared>>& replays,
                   std::span<const Destination> destinations) {
    const Prepared& prepared = prepare(segment, replays);
    const Plan& plan = *prepared.plan;
    bases_.assign(Segment::first_import_base, nullptr);
    for (const ir::Expr import : segment.imports()) bases_.push_back(executor_.on_device(slot(import)));
    for (std::size_t i = 0; i < segment.exports().size(); ++i) {
      const ir::Expr result = segment.exports()[i];
      const int output = destinations.empty() ? -1 : liveness_.output(result);
      Slot& into = slot(result);
      into.reset(result.element(), plan.export_shapes[i]);
      Destination destination = output < 0 ? Destination{} : destinations[output];
      if (destination.is_fetched && suits_mapped_memory(result, into))
        destination = {executor_.work().mapped_memory(into.bytes()), into.bytes()};
      place(into, destination);
      bases_.push_back(into.device.get());
      executor_.work().mark_undefined(into.device.get(), into.bytes());
    }
    // An arena that is not used stays out of the bases, where its growth would look like a change.
    if (plan.arena_bytes != 0) bases_[Segment::arena_base] = executor_.arena(plan.arena_bytes);
    executor_.work().mark_undefined(bases_[Segment::arena_base], plan.arena_bytes);

    if (segment.draws_random_numbers()) executor_.work().set_random_keys(random_keys_);
    if (executor_.profiler != nullptr) {
      executor_.profiler->time_on_device(segment, plan, bases_);
    } else if (!plan.schedule.empty()) {
      prepared.replay->run(bases_);
    }
    for (const ir::Expr import : segment.imports()) release(import, segment.tasks().back().node->id);
  }

  /// Nothing reads the last product's result, and it stores whole vectors. Those cross the bus while it still works.
  [[nodiscard]] bool suits_mapped_memory(ir::Expr result, const Slot& slot) const {
    return result.node == liveness_.last_node() && result.index == 0 && ir::is_matmul(*result.node) &&
           slot.bytes() != 0 && slot.shape.back() * static_cast<std::int64_t>(size_of(slot.type)) % 16 == 0;
  }

  void place(Slot& result, const Destination& destination) {
    const std::size_t bytes = result.bytes();
    if (destination.allocate) {
      result.device = executor_.allocate_result(bytes);
      result.fresh = true;
    } else if (destination.data != nullptr && bytes <= destination.capacity) {
      result.device = borrowed(destination.data);
    } else {
      result.device = executor_.acquire(bytes);
    }
  }

  void run_on_host(const ir::Node& node) {
    std::vector<void*> inputs;
    for (const ir::Expr input : node.inputs) {
      auto* data = static_cast<std::byte*>(input ? executor_.on_host(slot(storage_of(input))) : nullptr);
      if (data != nullptr && input.is(ir::Op::View)) {
        data += input->attributes.dim("offset").evaluate(symbols_) * std::int64_t(size_of(input.element()));
      }
      inputs.push_back(data);
    }
    std::vector<void*> outputs;
    bool all_empty = true;
    for (const ir::Expr result : node.results()) {
      const Tensor tensor(result.element(), result_shape(result, symbols_));
      slot(result).assign(tensor);
      outputs.push_back(tensor.data());
      all_empty = all_empty && tensor.size() == 0;
    }
    if (!all_empty) evaluate_on_host(node, symbols_, {inputs, outputs}, random_keys_);
    release_around(node, node.id);
  }

  void run_dynamic(const ir::Node& node, DynamicNode& dynamic) {
    const bool for_device = node.op != ir::Op::ReadDims && node.op != ir::Op::Host;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) fetch(node.inputs[i], dynamic.inputs[i], for_device);
    dynamic.run(symbols_);
    for (std::size_t i = 0; i < node.types.size(); ++i) {
      std::swap(slot(node.result(static_cast<int>(i))), dynamic.outputs[i]);
    }
    release_around(node, node.id);
  }

  const Program& program_;
  const Liveness& liveness_;
  Runner& runner_;
  Executor& executor_;
  std::vector<std::int64_t> symbols_;
  std::vector<Slot> storage_;
  std::vector<Slot*> slots_;  // by value: into `storage_`, or the runner's inputs
  std::vector<PhaseState> phases_;
  ir::RandomKeys random_keys_;
  PlanKey key_;
  std::vector<void*> bases_;
};

void check_input(const ir::Port& port, const Slot& value, SymbolValues symbols) {
  if (fits(value, port.value.type(), symbols)) return;
  fail(ErrorCode::invalid_input, "input '{}' {}", port.name, explain_misfit(value, port.value.type(), port.dim_names));
}

void bind_inputs(const ir::Graph& graph, std::span<const Slot> inputs, std::span<std::int64_t> symbols) {
  const std::vector<ir::Port>& ports = graph.inputs();
  for (std::size_t i = 0; i < ports.size(); ++i) {
    bind_symbols(ports[i].value.type(), inputs[i].shape, symbols, [](int) { return true; });
  }
  for (std::size_t i = 0; i < ports.size(); ++i) check_input(ports[i], inputs[i], symbols);
}

Runner::Runner(std::shared_ptr<const Routine> routine, Executor& executor)
    : inputs(routine->portable().inputs().size()),
      outputs(routine->portable().outputs().size()),
      routine_(std::move(routine)),
      executor_(executor),
      symbols_(routine_->portable().symbol_count()) {}

Runner::~Runner() = default;

void Runner::switch_to(std::shared_ptr<const Routine> routine) {
  frame_ = nullptr;
  frames_.clear();
  routine_ = std::move(routine);
}

void Runner::bind() { bind_inputs(routine_->portable(), inputs, symbols_); }

const Program& Runner::select() {
  if (frame_ != nullptr && symbols_ == accepted_) return frame_->program();
  frame_ = nullptr;
  const Program& program = routine_->program_for(symbols_);
  check(program.phases().front().requirements, symbols_);
  accepted_ = symbols_;
  const auto known = std::ranges::find_if(frames_, [&](const auto& frame) { return &frame->program() == &program; });
  frame_ = known != frames_.end() ? known->get() : frames_.emplace_back(std::make_unique<Frame>(program, *this)).get();
  return program;
}

void Runner::run(std::span<const Destination> destinations) {
  select();
  frame_->run(destinations);
}

void Runner::release() noexcept {
  for (Slot& slot : inputs) slot.release();
  for (Slot& slot : outputs) slot.release();
}

}  // namespace propfan::runtime
