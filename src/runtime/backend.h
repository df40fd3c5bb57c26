// What a device has to provide. A Backend makes a Kernel for each node once, a Kernel makes a Launch for each shape,
// and a Queue runs Schedules of Launches for one context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/site.h"
#include "propfan/options.h"
#include "runtime/stopper.h"

namespace propfan::runtime {

class Queue;
class WeightStore;

/// Valid values of a graph's symbols, beside the typical ones; see further_sizes.h.
struct FurtherSize {
  std::vector<std::int64_t> values;
  bool is_between = false;  // too near to others to be worth kernels of its own
};

/// Memory from Backend::allocate and offsets in an arena are multiples of this. A caller's buffers are multiples of
/// `buffer_alignment`, or the runtime copies them.
constexpr std::size_t memory_alignment = 256;
constexpr std::size_t buffer_alignment = 16;

/// The device addresses for one call. An input is dense unless it is a View: then its address includes the offset, and
/// the kernel takes the strides from the View node. Outputs overlap nothing.
struct Arguments {
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  void* workspace = nullptr;
};

/// A node at fixed sizes. Immutable and shared between contexts, so `run` is called from many threads at once.
class Launch {
 public:
  virtual ~Launch() = default;
  virtual void run(Queue& queue, const Arguments& arguments) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes() const { return 0; }
};

/// A node on a device, for any sizes. It outlives its Launches, and its node outlives it.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Thread-safe. Not called when all results are empty; inputs can still be empty. The Launch may depend only on the
  /// symbols that the node and its Views use: it serves every plan in which those have the same values.
  [[nodiscard]] virtual std::unique_ptr<Launch> plan(SymbolValues symbols) const = 0;
  [[nodiscard]] virtual std::string tactic() const = 0;
  /// False for a constant of which the kernel keeps its own, packed copy: it is not uploaded, and its address is null.
  [[nodiscard]] virtual bool reads_input(std::size_t /*index*/) const { return true; }
};

/// An offset from one of the bases that each run supplies. Base 0 is always null, which makes the offset an address.
struct Address {
  std::uint32_t base = 0;
  std::uintptr_t offset = 0;
};

struct Call {
  const ir::Node* node = nullptr;
  std::shared_ptr<const Launch> launch;
  std::vector<Address> inputs;
  std::vector<Address> outputs;
  Address workspace;
  /// The earlier calls that must end before it starts; if not given, the one before.
  std::optional<std::vector<std::size_t>> after = {};
};

/// Calls with no host work between them. They can run in order, or side by side as far as `after` allows.
using Schedule = std::vector<Call>;

/// One context's way to repeat a Schedule, such as a CUDA graph.
class Replay {
 public:
  virtual ~Replay() = default;
  virtual void run(std::span<void* const> bases) = 0;
};

enum class Direction : std::uint8_t { to_device, to_host, within_device };

/// Orders one context's work. Used by one thread at a time, and only between `begin` and `end`.
class Queue {
 public:
  virtual ~Queue() = default;

  /// Makes the device current, and sends work to the caller's stream, or with none to the queue's own. That work
  /// follows all the queue's earlier work, whichever stream had it.
  virtual void begin(std::optional<Stream> /*stream*/) {}
  virtual void end() noexcept {}
  /// Where a custom operator's CUDA function starts its work.
  virtual Stream custom_stream() { return {}; }

  /// Whether the caller is capturing the stream, so that the work will be replayed with no help from the host.
  [[nodiscard]] virtual bool is_captured() const noexcept { return false; }
  /// Says that the work which follows writes this memory before it reads it. A device may spoil it, to test that.
  virtual void mark_undefined(void* /*data*/, std::size_t /*bytes*/) {}

  /// The schedule outlives the Replay. By default it calls each Launch in turn.
  virtual std::unique_ptr<Replay> prepare(const Schedule& schedule);
  /// Ordered like a launch. Host memory may be reused once a copy from it returns, unless the caller has pinned it,
  /// and read after `synchronize`.
  virtual void copy(void* to, const void* from, std::size_t bytes, Direction direction);
  /// Copies device memory into a new host tensor, which is filled by the end of the next `synchronize`.
  virtual void fetch(Tensor& to, const void* from) { copy(to.data(), from, to.bytes(), Direction::to_host); }
  /// Host memory that kernels can write, from which `fetch` needs no transfer; null if there is none for so many bytes.
  /// It is the same each time.
  virtual void* mapped_memory(std::size_t /*bytes*/) { return nullptr; }
  /// Waits for all work so far, and throws errors that were found on the device.
  virtual void synchronize() {}
  /// Sets the keys of Random nodes for the work that follows.
  virtual void set_random_keys(ir::RandomKeys keys) { random_keys_ = keys; }
  [[nodiscard]] ir::RandomKeys random_keys() const { return random_keys_; }

  /// Adds a site to `overflows`, once.
  void report_overflow(ir::Site site);

  /// Milliseconds that the work which `enqueue` starts takes on the device; waits for it.
  virtual double time(const std::function<void()>& enqueue);

  /// Checked before each phase of a program, and by the default Replay before each call.
  Stopper stopper;
  /// The results of guarded nodes that were finite until they were rounded, first things first. It is up to date
  /// after `synchronize`, even if that throws.
  std::vector<ir::Site> overflows;

 private:
  ir::RandomKeys random_keys_;
};

/// Tactic choices and compiled kernels: an engine file's disposable part, with the disk cache behind it. A key holds
/// all that its value depends on, the device and library versions included. Thread-safe.
class Store {
 public:
  virtual ~Store() = default;
  virtual std::optional<std::string> find(const std::string& key) = 0;
  virtual void put(const std::string& key, std::string value) = 0;
};

/// What a back end is created with. It outlives the back end.
struct BackendOptions {
  LoadOptions load;  // with the device resolved
  Precision precision = Precision::model;
  std::size_t workspace_bytes = 0;
  Store* store = nullptr;
  std::set<std::string> model_halves = {};  // see passes::find_model_halves
  WeightStore* weights = nullptr;           // which a back end asks for each packed copy

  /// Whether float16 for the node's result is the builder's choice. It must then not overflow unnoticed: a back end
  /// keeps the value wider, or reports it in Queue::overflows.
  [[nodiscard]] bool guards(const ir::Node& node) const;
};

/// One engine's device. Thread-safe, and it outlives all that it makes except memory.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual Device device() const = 0;
  /// Whether host code can read and write its memory.
  [[nodiscard]] virtual bool shares_host_memory() const { return true; }
  /// Whether its Replays use Call::after.
  [[nodiscard]] virtual bool runs_side_by_side() const { return false; }

  /// The device's own passes. They leave the graphs of If and Loop alone, which become programs of their own.
  [[nodiscard]] virtual ir::GraphPtr lower(const ir::Graph& graph) const = 0;
  /// A kernel for each node, tuned for `typical` sizes, or null to have the node evaluated on the host. The runtime
  /// keeps Input, Constant, Reshape, View, the dynamic nodes and nodes with strings to itself. A back end whose packing
  /// can be undone reads constants within a WeightStore::Reading.
  virtual std::vector<std::unique_ptr<Kernel>> compile(std::span<const ir::Node* const> nodes,
                                                       SymbolValues typical) = 0;
  /// The same, for a device whose best kernel depends on the sizes, with further valid sizes to tune for.
  virtual std::vector<std::unique_ptr<Kernel>> compile_for_range(std::span<const ir::Node* const> nodes,
                                                                 SymbolValues typical,
                                                                 std::span<const FurtherSize> /*further*/) {
    return compile(nodes, typical);
  }

  /// Through the caller's allocator if there is one. Throws ErrorCode::out_of_memory. The memory may outlive the back
  /// end, and must not be released while work on it is pending.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// Device memory with the content of a host tensor, finished on return; the tensor's own where memory is shared.
  virtual std::shared_ptr<void> upload(const Tensor& tensor) = 0;
  virtual std::unique_ptr<Queue> make_queue() = 0;
};

/// What libpropfan_cuda.so offers. Its function `propfan_cuda_module`, with C linkage, returns a pointer to one.
class DeviceModule {
 public:
  virtual ~DeviceModule() = default;
  /// Empty on a machine with no GPU. Never throws: a GPU that cannot be used has a `problem`.
  virtual std::vector<DeviceInfo> devices() = 0;
  /// Adds what depends on the libraries that this process finds, which `devices` leaves out. Starts no driver.
  virtual void check_libraries(DeviceInfo& /*gpu*/) {}
  /// Whether `devices` would start the driver, and so cost the children that this process forks their GPU.
  virtual bool is_driver_asleep() { return false; }
  /// Throws ErrorCode::device if this process is such a child.
  virtual void check_not_forked() {}
  /// Throws ErrorCode::device, saying why, if that GPU cannot be used.
  virtual std::unique_ptr<Backend> make_backend(const BackendOptions& options) = 0;
  /// For Tensor::to.
  virtual Tensor transfer(const Tensor& tensor, Device device) = 0;
};

}  // namespace propfan::runtime
