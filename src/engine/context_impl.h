// What a Context holds, and the steps that its ways of running share.
#pragma once

#include "engine/buffers.h"
#include "engine/engine_impl.h"
#include "runtime/stepper.h"

namespace propfan {

struct Context::Impl {
  struct Input {
    const TensorView* view = nullptr;  // in the present call
    engine::Extent extent;
    runtime::Slot bound;
    runtime::Slot carried;      // it has no memory while the stepper holds it
    int carried_from = -1;      // an output
    bool is_cache = false;      // it starts empty, and a placeholder output leaves it as it was
    runtime::Slot after_a_run;  // if it has a value: what is carried in place of an output
    bool has_value_range = false;
  };

  struct Output {
    const TensorView* view = nullptr;  // in the present call
    engine::Extent extent;
    bool carried = false;
    bool known_early = false;  // it is a tensor whose shape follows from the inputs' shapes
    Shape shape;               // in the last `enqueue`
  };

  using Values = std::map<std::string, Value>;

  explicit Impl(std::shared_ptr<Engine::Impl> shared);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  /// Describes the inputs to the runner and checks them, without starting any work. `others` is null, or has the
  /// inputs that are no tensors. Returns whether any is on a GPU.
  bool accept(const Bindings& tensors, const Values* others = nullptr);
  /// Checks that the ordinary program can take the accepted inputs.
  void admit();
  /// Calls `work` with the accepted inputs attached. After an error, none of its work is pending.
  template <class Work>
  void with_inputs(std::optional<Stream> stream, const Work& work);
  /// Adds the inputs' shapes to an error that they may have caused.
  [[noreturn]] void rethrow_with_shapes(const Error& error) const;

  void bind(std::string_view input, const TensorView& tensor);
  Named<Value> run(const Bindings& tensors, const Values* others);
  Named<Value> run_values(const Values& values);
  void enqueue(const Bindings& tensors, const Bindings& buffers, Stream stream);
  /// Calls `measure` with a function that runs the model once, on inputs that are on the device already.
  void repeat(const Bindings& tensors, const std::function<void(const std::function<void()>&)>& measure);

  // One attempt at each. They leave the carried values to be advanced.
  Named<Value> run_once(const Bindings& tensors, const Values* others);
  /// Returns whether it has waited for the run.
  bool enqueue_once(const Bindings& tensors, const Bindings& buffers, Stream stream);

  // Carried values, in carried.cpp.

  void carry(std::size_t output, std::size_t input);
  std::vector<std::string> carry_cache();
  /// Describes a cache before its first run.
  void start_empty(std::size_t input, const Bindings& tensors);
  /// In two steps, so that a run that fails leaves the carried values as they were.
  void keep_carried_values();
  void advance_carried_values();
  /// Copies the bound and carried values of a context of the same model, and what it carries where.
  void copy_state(Impl& from);

  // These are called inside an Executor::Scope, and all but the last with the inputs attached.

  /// Decides whether the run is a step on caches that stay in place, and gets the caches to where it needs them.
  /// A caller that waits for the run anyway lets it free memory too.
  void choose_program(bool may_wait = false);
  void run_program(std::span<const runtime::Destination> places = {});
  /// Gives the outputs of a step their memory, if any cache among them is wanted.
  void read_out_caches();
  /// Makes carried values like any other of the caches that the stepper holds.
  void take_caches_back();

  // The guard against overflow, in overflow.cpp.

  /// Repeats an attempt to run these inputs, and widens the engine in between, until nothing is seen to overflow.
  void until_in_range(const Bindings& tensors, const Values* others, const std::function<void()>& attempt);
  /// Waits for what has been enqueued. If that has overflowed, widens the engine and throws.
  void check_enqueued();
  /// Returns false, and tolerates `first` from now on, if nothing can be wider. The engine's `widening` is locked.
  bool widen(const std::vector<ir::Site>& sites, const ir::Site& first);
  void follow_engine();

  void accept_buffers(const Bindings& buffers);
  void check_buffer(std::size_t output, DataType type, const Shape& shape) const;

  std::shared_ptr<Engine::Impl> engine;
  const ir::Graph& graph;
  int revision;  // of the engine; the runner's is no older
  std::vector<std::shared_ptr<const runtime::Routine>> captured_routines;
  runtime::Executor executor;
  runtime::Runner runner;
  runtime::Stepper stepper;
  engine::StridedCopier strided;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<runtime::Destination> destinations;
  std::vector<runtime::Slot> next_carried;            // by input
  std::optional<std::vector<std::int64_t>> admitted;  // the symbols that last passed the checks of ranges and scratch
  std::optional<std::size_t> scratch_bytes;           // of the caller's
  bool may_step = false;  // the accepted inputs have carried values for all that may be caches
  bool is_step = false;   // the present run
  bool enqueued = false;
  bool has_unchecked_run = false;  // that was enqueued, and may have overflowed
  bool must_wait = false;          // an enqueued run has overflowed, and may do so again further on
};

}  // namespace propfan
