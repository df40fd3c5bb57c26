// The CUDA back end, and the entry through which the library finds it.
#include "backends/cuda/driver/queue.h"
#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tuning/selection.h"

namespace propfan::cuda {
namespace {

class Backend final : public runtime::Backend {
 public:
  explicit Backend(const runtime::BackendOptions& options) : session_(options) {}

  [[nodiscard]] Device device() const override { return Device::cuda(session_.gpu.index); }
  [[nodiscard]] bool shares_host_memory() const override { return false; }
  [[nodiscard]] bool runs_side_by_side() const override { return true; }
  [[nodiscard]] ir::GraphPtr lower(const ir::Graph& graph) const override {
    return cuda::lower(graph, session_.options.precision, session_.gpu);
  }

  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes,
                                                        SymbolValues typical) override {
    return select_kernels(session_, nodes, typical);
  }

  std::vector<std::unique_ptr<runtime::Kernel>> compile_for_range(
      std::span<const ir::Node* const> nodes, SymbolValues typical,
      std::span<const runtime::FurtherSize> further) override {
    return select_kernels(session_, nodes, typical, further);
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return session_.allocate(bytes); }

  std::shared_ptr<void> upload(const Tensor& tensor) override {
    std::shared_ptr<void> memory = allocate(tensor.bytes());
    copy_now(session_.gpu, memory.get(), tensor.data(), tensor.bytes());
    return memory;
  }

  std::unique_ptr<runtime::Queue> make_queue() override { return std::make_unique<Queue>(session_); }

 private:
  Session session_;
};

DeviceInfo device_info(int index) {
  DeviceInfo info{.device = Device::cuda(index), .name = "NVIDIA GPU"};
  try {
    const Gpu gpu = describe_gpu(index);
    info.name = gpu.name;
    info.memory_bytes = gpu.memory_bytes;
    info.details =
        text("compute capability {}.{}, {} multiprocessors, driver for CUDA {}.{}", gpu.architecture / 10,
             gpu.architecture % 10, gpu.multiprocessors, gpu.driver_version / 1000, gpu.driver_version % 1000 / 10);
    check_usable(gpu);
  } catch (const Error& error) {
    info.problem = error.what();
  }
  return info;
}

class Module final : public runtime::DeviceModule {
 public:
  std::vector<DeviceInfo> devices() override {
    int count = 1;
    try {
      count = gpu_count();
    } catch (const Error&) {
      // A driver that does not start stands for one GPU, whose description gives the reason.
      return {device_info(0)};
    }
    std::vector<DeviceInfo> all;
    all.reserve(static_cast<std::size_t>(count));
    for (int index = 0; index < count; ++index) all.push_back(device_info(index));
    return all;
  }

  void check_libraries(DeviceInfo& gpu) override {
    try {
      if (gpu.problem.empty()) gpu.details += ", NVRTC " + compiler_version();
    } catch (const Error& error) {
      gpu.problem = error.what();
    }
  }

  bool is_driver_asleep() override { return cuda::is_driver_asleep(); }
  void check_not_forked() override { cuda::check_not_forked(); }

  std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options) override {
    return std::make_unique<Backend>(options);
  }

  Tensor transfer(const Tensor& tensor, Device device) override {
    if (tensor.type() == DataType::string) fail(ErrorCode::invalid_argument, "strings cannot be on a GPU");
    const bool to_gpu = device.kind == Device::Kind::cuda;
    const Gpu& gpu = opened(to_gpu ? device.index : tensor.device().index);
    Tensor result = to_gpu ? Tensor(tensor.type(), tensor.shape(), allocate(gpu, tensor.bytes()), device)
                           : Tensor(tensor.type(), tensor.shape());
    copy_now(gpu, result.data(), tensor.data(), tensor.bytes());
    return result;
  }

 private:
  const Gpu& opened(int index) {
    const std::scoped_lock lock(mutex_);
    if (!gpus_.contains(index)) gpus_.emplace(index, open_gpu(index));
    return gpus_.at(index);
  }

  std::mutex mutex_;
  std::map<int, Gpu> gpus_;
};

}  // namespace
}  // namespace propfan::cuda

extern "C" propfan::runtime::DeviceModule* propfan_cuda_module() {
  static propfan::cuda::Module module;
  return &module;
}
