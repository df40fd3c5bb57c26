// Calls NVIDIA's driver, which is opened on first need, in the primary context that engines use too.
#include "provider/gpu_memory.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <bit>

namespace propfan::provider {
namespace {

constexpr std::uint32_t nvidia_vendor_id = 0x10DE;

/// Calls a function of the driver's C interface, whose parameters must have exactly the arguments' sizes.
template <class... Arguments>
int try_driver(const char* name, Arguments... arguments) {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* const function = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (function == nullptr) throw Error(ErrorCode::device, fmt::format("cannot find {} in NVIDIA's driver", name));
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  const int result = try_driver(name, arguments...);
  if (result == 0) return;
  const char* reason = nullptr;
  try_driver("cuGetErrorString", result, &reason);
  throw Error(ErrorCode::device, fmt::format("{} failed: {}", name, reason != nullptr ? reason : "unknown error"));
}

/// Makes a GPU the thread's current one while it lives.
class CurrentGpu {
 public:
  explicit CurrentGpu(Device gpu) { call_driver("cuCtxPushCurrent_v2", primary_context(gpu.index)); }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    void* context = nullptr;
    try_driver("cuCtxPopCurrent_v2", &context);
  }

 private:
  static void* primary_context(int index) {
    static std::mutex mutex;
    static auto* const contexts = new std::map<int, void*>;  // tensors can outlive static objects
    const std::scoped_lock lock(mutex);
    void*& context = (*contexts)[index];
    if (context != nullptr) return context;
    int device = 0;
    call_driver("cuInit", 0U);
    call_driver("cuDeviceGet", &device, index);
    call_driver("cuDevicePrimaryCtxRetain", &context, device);
    return context;
  }
};

/// Eight sizes between two powers of two, so that a tensor that grows a little finds its block again.
std::size_t block_size(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 8, 512);
  return (bytes + step - 1) / step * step;
}

bool can_copy(const OrtDataTransferImpl* /*self*/, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
  const OrtEpApi& api = Ort::GetEpApi();
  const auto is_host = [&](const auto* device) {
    return api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
  };
  const auto is_gpu = [&](const auto* device) {
    return api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
           api.MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_DEFAULT &&
           api.MemoryDevice_GetVendorId(device) == nvidia_vendor_id;
  };
  return (is_gpu(from) && (is_gpu(to) || is_host(to))) || (is_host(from) && is_gpu(to));
}

OrtStatus* copy_tensors(OrtDataTransferImpl* /*self*/, const OrtValue** sources, OrtValue** targets,
                        OrtSyncStream** streams, std::size_t count) noexcept {
  return to_status([&] {
    for (std::size_t i = 0; i < count; ++i) {
      const Ort::ConstValue from(sources[i]);
      Ort::UnownedValue to(targets[i]);
      const Device gpu = device_of(to).kind == Device::Kind::cuda ? device_of(to) : device_of(from);
      // Only another provider's tensors come with a stream.
      if (streams != nullptr && streams[i] != nullptr)
        synchronize(gpu, {Ort::GetApi().SyncStream_GetHandle(streams[i])});
      copy_on(gpu, to.GetTensorMutableRawData(), from.GetTensorRawData(), from.GetTensorSizeInBytes());
    }
  });
}

}  // namespace

void copy_on(Device gpu, void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const CurrentGpu current(gpu);
  call_driver("cuMemcpy", to, from, bytes);
  // The call above may return before a copy to the GPU has arrived.
  call_driver("cuStreamSynchronize", Stream().handle);
}

void synchronize(Device gpu, Stream stream) {
  const CurrentGpu current(gpu);
  call_driver("cuStreamSynchronize", stream.handle);
}

Ort::MemoryInfo describe_memory(Device gpu) {
  constexpr std::size_t default_alignment = 0;
  return {"Cuda",
          OrtMemoryInfoDeviceType_GPU,
          nvidia_vendor_id,
          static_cast<std::uint32_t>(gpu.index),
          OrtDeviceMemoryType_DEFAULT,
          default_alignment,
          OrtDeviceAllocator};
}

GpuAllocator::GpuAllocator(Device gpu) : OrtAllocator{}, gpu_(gpu), description_(describe_memory(gpu)) {
  version = ORT_API_VERSION;
  // ONNX Runtime takes null for a failure, and has no place for its reason.
  Alloc = [](OrtAllocator* self, std::size_t bytes) {
    void* data = nullptr;
    const Ort::Status dropped(to_status([&] { data = static_cast<GpuAllocator*>(self)->allocate(bytes); }));
    return data;
  };
  Reserve = Alloc;
  Free = [](OrtAllocator* self, void* data) {
    const Ort::Status dropped(to_status([&] { static_cast<GpuAllocator*>(self)->keep(data); }));
  };
  Info = [](const OrtAllocator* self) -> const OrtMemoryInfo* {
    return static_cast<const GpuAllocator*>(self)->description_;
  };
}

GpuAllocator::~GpuAllocator() {
  try {
    free_idle_blocks();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): at exit the driver may be gone, and the memory with it
  }
}

void* GpuAllocator::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::size_t size = block_size(bytes);
  const std::scoped_lock lock(mutex_);
  void* data = nullptr;
  if (const auto block = idle_.extract(size)) {
    data = block.mapped();
    idle_bytes_ -= size;
  } else {
    if (idle_bytes_ > peak_bytes_) free_idle_blocks();
    const CurrentGpu current(gpu_);
    if (try_driver("cuMemAlloc_v2", &data, size) != 0) {
      free_idle_blocks();
      call_driver("cuMemAlloc_v2", &data, size);
    }
  }
  used_.emplace(data, size);
  used_bytes_ += size;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return data;
}

void GpuAllocator::keep(void* data) {
  const std::scoped_lock lock(mutex_);
  const auto block = used_.extract(data);
  if (!block) return;
  idle_.emplace(block.mapped(), data);
  used_bytes_ -= block.mapped();
  idle_bytes_ += block.mapped();
}

void GpuAllocator::free_idle_blocks() {
  if (idle_.empty()) return;
  const CurrentGpu current(gpu_);
  idle_bytes_ = 0;
  for (const auto& [size, data] : std::exchange(idle_, {})) call_driver("cuMemFree_v2", data);
}

OrtDataTransferImpl* make_data_transfer() {
  return new OrtDataTransferImpl{.ort_version_supported = ORT_API_VERSION,
                                 .Release = [](OrtDataTransferImpl* self) noexcept { delete self; },
                                 .CanCopy = can_copy,
                                 .CopyTensors = copy_tensors};
}

}  // namespace propfan::provider
