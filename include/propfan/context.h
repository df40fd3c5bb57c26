// One caller's way to run an engine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "propfan/device.h"
#include "propfan/layer.h"
#include "propfan/tensor.h"
#include "propfan/value.h"

namespace propfan {

using Bindings = std::map<std::string, TensorView>;

/// Things that belong to a model's inputs or outputs, in the model's order.
template <class T>
class Named : public std::vector<std::pair<std::string, T>> {
  using Base = std::vector<std::pair<std::string, T>>;

 public:
  using Base::Base;
  /// Throws if there is no such name.
  [[nodiscard]] const T& at(std::string_view name) const;
};

namespace detail {
[[noreturn]] void no_such_name(std::string_view name, const std::vector<std::string_view>& names);
}

template <class T>
const T& Named<T>::at(std::string_view name) const {
  for (const auto& item : *this) {
    if (item.first == name) return item.second;
  }
  std::vector<std::string_view> names;
  names.reserve(this->size());
  for (const auto& item : *this) names.emplace_back(item.first);
  detail::no_such_name(name, names);
}

/// Holds one caller's buffers and state, and keeps its engine alive. Use it from one thread at a time.
class Context {
 public:
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  /// Returns finished tensors that the caller owns: on the host if all inputs were, else on the engine's device.
  /// Work that writes inputs on a GPU must be finished, or ordered before the legacy default stream.
  Named<Tensor> run(const Bindings& inputs);
  /// The same for models with sequences or optionals. An optional input that is left out is empty.
  Named<Value> run_values(const std::map<std::string, Value>& inputs);

  /// Starts a run on the caller's stream and buffers, which must stay valid until it is finished. Every output needs
  /// a dense buffer of its type; the buffer's shape only states its capacity.
  void enqueue(const Bindings& inputs, const Bindings& outputs, Stream stream = {});
  /// Waits for the last `enqueue` and returns its outputs' shapes. Throws errors that were found on the device.
  /// One is an overflow of float16, after which the engine is wider and the run can be enqueued again.
  Named<Shape> wait();

  /// Milliseconds for each of `runs` runs after `warmups` untimed ones, with inputs and outputs on the device.
  std::vector<double> time(const Bindings& inputs, int runs, int warmups = 10);
  /// The time of each layer that runs for these inputs, in the order in which they first run. Layers are timed one by
  /// one, so their sum can differ from `time`.
  std::vector<LayerTime> profile(const Bindings& inputs, int runs = 10);

  /// Keeps a copy of `tensor` on the device, for every run that leaves that input out.
  void bind(std::string_view input, const TensorView& tensor);
  /// Makes `output` of each run the `input` of the next, with no copy, unless that run is given the input. The first
  /// run needs it given or bound. `run` no longer returns the output, and `enqueue` needs no buffer for it.
  void carry(std::string_view output, std::string_view input);
  /// Carries a decoder's cache by its usual names, as `present.0.key` to `past_key_values.0.key`, and returns the
  /// inputs' names. Unless bound, they start empty. It also sets the `use_cache_branch` of a merged decoder.
  std::vector<std::string> carry_cache();
  /// Forgets the carried values, so that the next run is a first one.
  void reset();

  /// Uses the caller's device memory, aligned to 256 bytes, for the temporaries of the runs that follow; null goes back
  /// to the context's own. Its content need not survive between runs. `Engine::scratch_bytes` gives the size.
  void set_scratch(void* data, std::size_t bytes);
  /// Waits for the last run and frees the memory that the next one can allocate again.
  void release_memory();

  /// Waits for the last run, and makes a context with copies of this one's bound and carried values, for another
  /// thread or stream. With a device, it is a context of `Engine::clone`.
  Context clone(std::optional<Device> device = {});

  /// Restarts the generator that random operators draw from.
  void seed(std::uint64_t seed);

  // These two hold for the runs that follow. A run stops between two steps that the host takes, such as the iterations
  // of a Loop; the context and its carried values are then as before it.

  /// A run that goes on for longer throws ErrorCode::timed_out. No value lifts the limit.
  void set_timeout(std::optional<double> seconds);
  /// A run calls `should_stop` often, on its own thread, and throws ErrorCode::cancelled once that returns true. To
  /// cancel from another thread, let it read an atomic flag or a std::stop_token. Null removes it.
  void stop_when(std::function<bool()> should_stop);

  struct Impl;

 private:
  friend class Engine;
  explicit Context(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace propfan
