// One context's hold on the device: its queue, its memory and its random generator.
#pragma once

#include <map>
#include <set>

#include "runtime/backend.h"
#include "runtime/result_pool.h"
#include "runtime/slot.h"

namespace propfan::runtime {

class Profiler;

inline bool is_aligned(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % buffer_alignment == 0; }

/// All work goes through one queue in order, so memory that a slot lets go of can be used again at once. Memory goes
/// back to the back end only when the queue is idle.
class Executor {
 public:
  /// The time between Queue::begin and Queue::end.
  class Scope {
   public:
    Scope(Executor& executor, std::optional<Stream> stream);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { executor_.queue_->end(); }

   private:
    Executor& executor_;
  };

  /// `seed` is for the nodes that have one in the model.
  Executor(Backend& backend, std::uint64_t seed, std::shared_ptr<ResultPool> results = nullptr);

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] bool shares_host_memory() const { return shared_; }
  /// What a Tensor in the device's memory has as its device.
  [[nodiscard]] Device memory_device() const { return memory_device_; }

  [[nodiscard]] Stopper& stopper() const { return queue_->stopper; }

  /// As far as the device has been waited for.
  [[nodiscard]] bool has_overflowed() const;
  /// The same, as a list; they are then forgotten.
  std::vector<ir::Site> take_overflows();
  /// Whether a graph of the caller's holds work of this executor.
  [[nodiscard]] bool was_captured() const { return !captured_.empty(); }

  // Inside a Scope.

  /// The queue, for starting work.
  Queue& work();
  void copy(void* to, const void* from, std::size_t bytes, Direction direction);
  /// Throws errors that were found on the device.
  void synchronize();
  /// Waits for the work of the present Scope, if it has started any, and drops its errors.
  void abandon() noexcept;

  [[nodiscard]] bool is_captured() const { return is_captured_; }
  /// Throws if the caller is capturing the stream. `reason` completes "this run …".
  void refuse_capture(const char* reason) const;

  /// The memory for one segment's temporaries. It is valid until the executor is next asked for memory.
  void* arena(std::size_t bytes);
  /// Device memory for a value that outlives a segment. The same calls in the same order give the same addresses.
  std::shared_ptr<void> acquire(std::size_t bytes);
  /// Device memory that may be handed to the caller. With a pool, the Scope must be on the legacy default stream.
  std::shared_ptr<void> allocate_result(std::size_t bytes);
  /// Gives back all memory that no slot holds, after a wait if there is any.
  void drop_idle_memory();
  /// About as much as that would give back.
  [[nodiscard]] std::size_t idle_bytes() const;

  /// These copy the tensor if it is not there yet.
  void* on_device(Slot& slot);
  void* on_host(Slot& slot);
  /// Copies a tensor of numbers, from wherever it is, into memory from `acquire`.
  void stage(Slot& slot);
  /// With `anywhere`, tensors stay where they are; else they are on the host.
  Value to_value(Slot& slot, bool anywhere);
  /// Starts to copy a tensor's elements to the host or to the device.
  void copy_out(const Slot& slot, void* to, bool to_host);

  // Outside a Scope.

  /// Waits for all work, and throws errors that were found on the device.
  void finish();
  /// `finish`, and then `drop_idle_memory`.
  void release_memory();
  /// Uses the caller's memory as the arena of every segment that fits in it.
  void set_arena(void* data, std::size_t bytes);

  /// Without it, the draws of nodes that have no seed in the model start from the system's randomness.
  void seed(std::uint64_t seed);
  ir::RandomKeys next_random_keys();

  struct Generator {
    ir::RandomKeys state;
    bool is_seeded = false;
    int process = 0;  // that last took randomness from the system
  };

  Generator generator;  // a run that is repeated puts it back
  Profiler* profiler = nullptr;
  /// Gets what the nodes of passes/precision/observe.h show.
  std::function<void(const ir::Node&, const Tensor&)> observer;
  /// The importer's, as in onnx/import.h.
  ir::GraphPtr (*lower_deferred)(const ir::Node&, std::span<const Value>) = nullptr;
  /// Overflows that no wider type can mend.
  ir::Sites tolerated;

 private:
  struct Block {
    std::shared_ptr<void> memory;  // free when nothing else refers to it
    std::uint64_t last_used = 0;   // in Scopes
  };

  struct Blocks {
    std::vector<Block> all;
    // The search for a free one: its place, and its calls and Scope since it last started over.
    std::size_t next = 0;
    std::size_t calls = 0;
    std::uint64_t scope = 0;
  };

  std::shared_ptr<void> allocate(std::size_t bytes);
  std::shared_ptr<void> hold_if_captured(std::shared_ptr<void> memory);
  void drop_arena();
  std::shared_ptr<void> take_larger_block(std::size_t size);
  void drop_blocks(std::uint64_t unused_since, std::size_t least_bytes = 0);

  Backend& backend_;
  bool shared_;
  Device memory_device_;
  std::shared_ptr<void> arena_;
  std::size_t arena_bytes_ = 0;
  std::span<std::byte> callers_arena_;
  std::map<std::size_t, Blocks> blocks_;  // by size
  std::shared_ptr<ResultPool> results_;
  std::set<std::shared_ptr<void>> captured_;  // a graph of the caller's may hold their addresses
  std::unique_ptr<Queue> queue_;
  std::uint64_t scopes_ = 0;
  std::uint64_t last_sweep_ = 0;
  bool busy_ = false;         // work may be pending
  bool is_captured_ = false;  // the present Scope's stream
  bool started_ = false;      // the present Scope has started work
};

}  // namespace propfan::runtime
