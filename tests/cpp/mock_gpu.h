// A stand-in for a GPU, for testing the runtime where there is none. The host cannot touch its memory, its work is done
// only when a stream is synchronised, and it records every breach of the rules in runtime/backend.h.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "runtime/backend.h"

namespace propfan::testing {

/// It must outlive the engines and tensors that use it.
class MockGpu final : public runtime::DeviceModule {
 public:
  struct Counts {
    int launches = 0;
    int copies = 0;
    int synchronisations = 0;
    int allocations = 0;
    int uploads = 0;
    int compilations = 0;
    int plans = 0;
    int base_changes = 0;  // how often a Replay ran with other addresses than the time before
  };

  std::vector<DeviceInfo> devices() override;
  std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options) override;
  Tensor transfer(const Tensor& tensor, Device device) override;

  /// Does the work that is pending on a stream, as the caller's own cudaStreamSynchronize would.
  void flush(void* stream);
  [[nodiscard]] std::size_t bytes_in_use();

  std::set<ir::Op> left_to_host;
  std::set<void*> captured_streams;  // their work is still done
  std::string name = "Mock GPU";
  std::string problem;
  bool discards_work = false;  // it then allocates nothing to start a run
  std::size_t capacity = std::numeric_limits<std::size_t>::max();

  Counts counts;
  std::int64_t planned_with_typical = 0;  // the first symbol's typical value, for the kernel that was planned last
  std::vector<std::string> breaches;

 private:
  class Backend;
  class Kernel;
  class Launch;
  class Queue;

  struct Work {
    const Queue* queue = nullptr;
    std::vector<const void*> addresses;
    std::function<void()> run;
  };

  std::shared_ptr<void> allocate(std::size_t bytes);
  /// Where the content of device memory really is.
  void* content(const void* address, std::size_t bytes);

  std::recursive_mutex mutex_;
  std::map<const std::byte*, std::vector<std::byte>> memory_;
  std::map<void*, std::vector<Work>> pending_;  // by stream
};

}  // namespace propfan::testing
