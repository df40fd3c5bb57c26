// Asking the driver about GPUs, and for their memory.
#include "backends/cuda/driver/gpu.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"
#include "core/files.h"
#include "runtime/backend.h"

namespace propfan::cuda {
namespace {

constexpr int oldest_architecture = 75;

/// The figures that differ within the families, and those of a common card for dry runs.
struct Generation {
  int architecture;
  int shared_kib;
  int resident_threads;
  int largest_cluster;
  int float32_rate;
  int float16_rate;
  int multiprocessors;
  int cache_mib;
  double memory_bytes_per_cycle;
};

// clang-format off
constexpr std::array generations = {
    //         sm   KiB  threads cluster FP32  FP16  SMs  L2   bytes
    Generation{75,  64,  1024,   1,      64,   512,  40,  4,   200},   // T4
    Generation{80,  163, 2048,   1,      64,   1024, 108, 40,  1100},  // A100
    Generation{86,  99,  1536,   1,      128,  512,  72,  6,   350},   // A10
    Generation{89,  99,  1536,   1,      128,  512,  58,  48,  150},   // L4
    Generation{90,  227, 2048,   16,     128,  2048, 132, 50,  1700},  // H100
    Generation{100, 227, 2048,   16,     128,  4096, 148, 126, 4000},  // B200
    Generation{120, 99,  1536,   8,      128,  512,  170, 96,  750}};  // RTX 5090
// clang-format on

const Generation& generation_of(int architecture) {
  const auto* const next = std::ranges::upper_bound(generations, architecture, {}, &Generation::architecture);
  return next == generations.begin() ? *next : *(next - 1);
}

void set_architecture(Gpu& gpu, int architecture) {
  const Generation& generation = generation_of(architecture);
  gpu.architecture = architecture;
  static_cast<Capabilities&>(gpu) = {.has_async_copy = architecture >= 80,
                                     .has_bf16 = architecture >= 80,
                                     .has_tf32 = architecture >= 80,
                                     .has_fp8 = architecture >= 89,
                                     .has_early_launch = architecture >= 90,
                                     .has_tma = architecture >= 90,
                                     .has_wgmma = architecture == 90,
                                     .largest_cluster = generation.largest_cluster,
                                     .shared_bytes = generation.shared_kib * 1024,
                                     .reserved_shared_bytes = architecture >= 80 ? 1024 : 0,
                                     .resident_threads = generation.resident_threads,
                                     .float32_rate = generation.float32_rate,
                                     .float16_rate = generation.float16_rate};
}

/// From a variable whose value is such as "sm_86".
int architecture_in(const char* variable) {
  const std::string value = environment(variable);
  const char* const end = value.data() + value.size();
  int architecture = 0;
  if (!value.starts_with("sm_") || std::from_chars(value.data() + 3, end, architecture).ptr != end || architecture <= 0)
    fail(ErrorCode::device, "{} is '{}', but must name an architecture, such as sm_86", variable, value);
  return architecture;
}

Gpu dry_run_gpu() {
  Gpu gpu;
  set_architecture(gpu, architecture_in("PROPFAN_CUDA_DRY_RUN"));
  const Generation& generation = generation_of(gpu.architecture);
  gpu.name = text("dry run for sm_{}", gpu.architecture);
  gpu.multiprocessors = generation.multiprocessors;
  gpu.cache_bytes = generation.cache_mib * 1024 * 1024;
  gpu.memory_bytes_per_cycle = generation.memory_bytes_per_cycle;
  gpu.driver_version = 13000;
  return gpu;
}

/// The GPU as $PROPFAN_CUDA_AS wants it to be seen.
Gpu as_asked(const Gpu& real) {
  if (environment("PROPFAN_CUDA_AS").empty()) return real;
  Gpu gpu = real;
  set_architecture(gpu, architecture_in("PROPFAN_CUDA_AS"));
  gpu.stand_in_architecture = real.architecture;
  if (!gpu.has_async_copy) gpu.most_streamed_bytes = 0;
  gpu.name = text("{} as sm_{}", real.name, gpu.architecture);
  const auto lacks = [&](auto Capabilities::* what) { return real.*what < gpu.*what; };
  if (lacks(&Gpu::has_async_copy) || lacks(&Gpu::has_fp8) || lacks(&Gpu::has_wgmma) || lacks(&Gpu::largest_cluster) ||
      lacks(&Gpu::shared_bytes)) {
    fail(ErrorCode::device, "{} cannot do all that sm_{} can, so it cannot stand in for it; unset PROPFAN_CUDA_AS",
         real.name, gpu.architecture);
  }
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

bool Capabilities::multiplies(DataType type) const {
  return type == DataType::float16 || type == DataType::int8 || (type == DataType::bfloat16 && has_bf16) ||
         (type == DataType::float32 && has_tf32) || (type == DataType::float8e4m3fn && has_fp8);
}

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
  if (is_dry_run()) return as_asked(dry_run_gpu());
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "find the GPU");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device), "describe the GPU");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "name the GPU");
  Gpu gpu;
  set_architecture(gpu, (10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) +
                            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  gpu.index = index;
  gpu.name = name.data();
  gpu.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  gpu.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  gpu.resident_threads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  gpu.cache_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  gpu.most_streamed_bytes = static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE));
  // Each wire of the bus carries two bits in a cycle of the memory's clock.
  gpu.memory_bytes_per_cycle = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 4.0 *
                               attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) /
                               std::max(attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE), 1);
  check(driver().cuDeviceTotalMem(&gpu.memory_bytes, device), "measure the GPU's memory");
  check(driver().cuDriverGetVersion(&gpu.driver_version), "tell its version");
  return as_asked(gpu);
}

void check_usable(const Gpu& gpu) {
  if (gpu.architecture < oldest_architecture) {
    fail(ErrorCode::device, "{} has compute capability {}.{}, but Propfan needs 7.5 or later", gpu.name,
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
