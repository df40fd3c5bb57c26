// Filling in a kernel's parameters.
#include "backends/cuda/driver/kernel_launch.h"

#include <limits>

namespace propfan::cuda {
namespace {

/// Such a launch needs no L1 cache.
bool is_small(const Geometry& geometry) {
  const auto& [x, y, z] = geometry.grid;
  return std::uint64_t{x} * y * z * geometry.threads <= (1 << 16);
}

class KernelSequence final : public runtime::Launch {
 public:
  KernelSequence(std::vector<KernelCall> calls, std::size_t workspace_bytes)
      : calls_(std::move(calls)), workspace_bytes_(workspace_bytes) {
    for (KernelCall& call : calls_) {
      if (is_small(call.geometry)) call.geometry.prefers_shared = true;
      call.function->check_shared_bytes(call.geometry.shared_bytes);
      call.function->prepare();
    }
  }

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    for (const KernelCall& call : calls_) call.run(Queue::of(queue), arguments);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

 private:
  std::vector<KernelCall> calls_;
  std::size_t workspace_bytes_;
};

}  // namespace

std::int64_t Parameter::resolve(const runtime::Arguments& arguments, Reports* reports, const void* key) const {
  const auto word = [](const void* address) { return reinterpret_cast<std::intptr_t>(address); };
  const auto index = static_cast<std::size_t>(value);
  switch (kind) {
    case Kind::input:
      return index < arguments.inputs.size() ? word(arguments.inputs[index]) : 0;
    case Kind::output:
      return word(arguments.outputs[index]);
    case Kind::workspace:
      return word(arguments.workspace) + value;
    case Kind::reports:
      return word(reports);
    case Kind::random_keys:
      return word(key);
    case Kind::counters:
    case Kind::number:
      break;
  }
  return value;
}

void KernelCall::run(Queue& queue, const runtime::Arguments& arguments) const {
  // Kept from call to call, so that a launch allocates nothing.
  thread_local std::vector<std::int64_t> words;
  thread_local std::vector<void*> pointers;
  words.resize(parameters.size());
  pointers.clear();
  std::array<CUtensorMap, 3> encoded{};
  for (std::size_t i = 0; i < maps.size(); ++i) {
    maps[i](encoded.at(i), arguments);
    pointers.push_back(&encoded[i]);
  }
  if (structure) pointers.push_back(const_cast<void*>(structure.get()));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    words[i] = parameters[i].kind == Parameter::Kind::counters
                   ? Parameter::pointer(queue.take_counters()).value
                   : parameters[i].resolve(arguments, queue.reports(), queue.random_keys_address());
    pointers.push_back(&words[i]);
  }
  Geometry own = geometry;
  if (streamed_bytes != 0) {
    own.streamed = {static_cast<std::byte*>(const_cast<void*>(arguments.inputs[1])),
                    std::min(streamed_bytes, queue.session().gpu.most_streamed_bytes)};
  }
  queue.launch(*function, own, pointers.data());
}

std::unique_ptr<runtime::Launch> make_launch(std::vector<KernelCall> calls, std::int64_t workspace_bytes) {
  return std::make_unique<KernelSequence>(std::move(calls), static_cast<std::size_t>(workspace_bytes));
}

Geometry blocks(std::int64_t count, unsigned threads) {
  if (count > std::numeric_limits<int>::max()) {
    fail(ErrorCode::unsupported, "a kernel would need {} blocks, more than a GPU can launch", count);
  }
  return {.grid = {static_cast<unsigned>(std::max<std::int64_t>(count, 1)), 1, 1}, .threads = threads};
}

}  // namespace propfan::cuda
