// Asking the driver about GPUs, and for their memory.
#include "backends/cuda/driver/gpu.h"

#include <unistd.h>

#include <array>
#include <charconv>

#include "core/error.h"
#include "core/files.h"
#include "runtime/backend.h"

namespace propfan::cuda {
namespace {

Gpu dry_run_gpu() {
  const std::string target = environment("PROPFAN_CUDA_DRY_RUN");
  Gpu gpu{.name = "dry run for " + target, .multiprocessors = 132, .cache_bytes = 50 << 20, .driver_version = 13000};
  if (target.starts_with("sm_")) std::from_chars(target.data() + 3, target.data() + target.size(), gpu.architecture);
  gpu.shared_bytes = gpu.architecture == 90 ? 227 << 10 : 99 << 10;
  return gpu;
}

/// Null if there is none, or if it is too old to have all the functions.
const Driver* usable_driver() {
  try {
    return is_dry_run() ? nullptr : &driver();
  } catch (const Error&) {
    return nullptr;
  }
}

/// Asks the driver once, so a forked child of a process that saw no GPU does not ask again.
CUresult start_driver() {
  static const auto [process, result] = std::pair(::getpid(), driver().cuInit(0));
  return result == CUDA_SUCCESS && process != ::getpid() ? CUDA_ERROR_NOT_INITIALIZED : result;
}

}  // namespace

bool is_dry_run() { return !environment("PROPFAN_CUDA_DRY_RUN").empty(); }

bool is_driver_asleep() {
  CUcontext current = nullptr;
  return usable_driver() != nullptr && driver().cuCtxGetCurrent(&current) == CUDA_ERROR_NOT_INITIALIZED;
}

void check_not_forked() {
  const CUresult result = usable_driver() != nullptr ? start_driver() : CUDA_SUCCESS;
  if (result == CUDA_ERROR_NOT_INITIALIZED) check(result, "start");
}

int gpu_count() {
  if (is_dry_run()) return 1;
  try {
    const Library present("libcuda.so.1", nullptr);
  } catch (const Error&) {
    return 0;
  }
  const CUresult result = start_driver();
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) return 0;
  check(result, "start");
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

Gpu describe_gpu(int index) {
  const int count = gpu_count();
  if (count == 0)
    fail(ErrorCode::device, "there is no cuda:{}: this machine has no NVIDIA GPU, or no driver for one", index);
  if (index < 0 || index >= count)
    fail(ErrorCode::device, "there is no cuda:{}; the last is cuda:{}", index, count - 1);
  if (is_dry_run()) return dry_run_gpu();
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "find the GPU");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device), "describe the GPU");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "name the GPU");
  Gpu gpu{.index = index,
          .name = name.data(),
          .architecture = (10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) +
                          attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .cache_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
  check(driver().cuDeviceTotalMem(&gpu.memory_bytes, device), "measure the GPU's memory");
  check(driver().cuDriverGetVersion(&gpu.driver_version), "tell its version");
  return gpu;
}

void check_usable(const Gpu& gpu) {
  if (gpu.architecture < 80) {
    fail(ErrorCode::device, "{} has compute capability {}.{}, but Propfan needs 8.0 or later", gpu.name,
         gpu.architecture / 10, gpu.architecture % 10);
  }
  if (gpu.driver_version < 13000) {
    fail(ErrorCode::device, "the driver supports CUDA {}.{}, but Propfan needs 13.0 or later; update it",
         gpu.driver_version / 1000, gpu.driver_version % 1000 / 10);
  }
}

Gpu open_gpu(int index) {
  Gpu gpu = describe_gpu(index);
  check_usable(gpu);
  gpu.in_race_mode = !environment("PROPFAN_CUDA_RACE").empty();
  if (is_dry_run()) return gpu;
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "find the GPU");
  check(driver().cuDevicePrimaryCtxRetain(&gpu.context, device), "make a context");
  return gpu;
}

// A failure here, as when the process is ending, shows in the next call that is checked.
ContextScope::ContextScope(CUcontext context) noexcept
    : pushed_(context != nullptr && driver().cuCtxPushCurrent(context) == CUDA_SUCCESS) {
  if (pushed_) driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

ContextScope::~ContextScope() {
  if (!pushed_) return;
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
}

std::shared_ptr<void> allocate(const Gpu& gpu, std::size_t bytes, const std::shared_ptr<Allocator>& allocator) {
  if (gpu.context == nullptr) return std::make_shared<char>();
  bytes = std::max<std::size_t>(bytes, 1);
  const ContextScope scope(gpu.context);
  const Device device = Device::cuda(gpu.index);
  if (allocator) {
    void* data = allocator->allocate(device, bytes, runtime::memory_alignment);
    if (data == nullptr)
      fail(ErrorCode::out_of_memory, "the allocator has no {} bytes on {}", bytes, to_string(device));
    return {data, [allocator, device, bytes](void* given) { allocator->deallocate(device, given, bytes); }};
  }
  CUdeviceptr data = 0;
  check(driver().cuMemAlloc(&data, bytes), text("allocate {} bytes", bytes).c_str());
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers
  return {reinterpret_cast<void*>(data), [context = gpu.context](void* given) {
            const ContextScope inner(context);
            driver().cuMemFree(address_of(given));
          }};
}

void copy_now(const Gpu& gpu, void* to, const void* from, std::size_t bytes) {
  if (gpu.context == nullptr || bytes == 0) return;
  const ContextScope scope(gpu.context);
  check(driver().cuMemcpyAsync(address_of(to), address_of(from), bytes, CU_STREAM_PER_THREAD), "copy a tensor");
  check(driver().cuStreamSynchronize(CU_STREAM_PER_THREAD), "copy a tensor");
}

Owned<CUstream> make_stream(unsigned flags) {
  Owned<CUstream> stream([](CUstream handle) { driver().cuStreamDestroy(handle); });
  check(driver().cuStreamCreate(stream.put(), flags), "make a stream");
  return stream;
}

}  // namespace propfan::cuda
