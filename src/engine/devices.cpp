// Finds the machine's devices, loading the CUDA module on first need.
#include "engine/devices.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>

#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "core/files.h"
#include "core/guard.h"
#include "core/log.h"
#include "core/types.h"
#include "engine/gpu_listing.h"

namespace propfan {
namespace {

struct CudaModule {
  runtime::DeviceModule* module = nullptr;
  std::string problem;  // why there is none
};

std::atomic<runtime::DeviceModule*> replacement = nullptr;

/// Found when the library is loaded: its path can be relative to a working folder that changes later.
const std::filesystem::path& library_folder() {
  static const auto* const folder = [] {
    Dl_info library = {};
    const bool found = ::dladdr(&replacement, &library) != 0 && library.dli_fname != nullptr;
    std::error_code problem;
    return new std::filesystem::path(std::filesystem::absolute(found ? library.dli_fname : "", problem).parent_path());
  }();
  return *folder;
}

CudaModule load_cuda_module() {
  const std::string path = library_folder() / "libpropfan_cuda.so";
  if (::access(path.c_str(), F_OK) != 0) {
    return {nullptr, text("this Propfan was built without CUDA (there is no '{}')", path)};
  }
  // Never closed: memory that it allocated can outlive every engine.
  void* const handle = ::dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* const entry = handle != nullptr ? ::dlsym(handle, "propfan_cuda_module") : nullptr;
  if (entry == nullptr) {
    const char* const reason = ::dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread
    return {nullptr, text("cannot load the CUDA module: {}", reason != nullptr ? reason : path)};
  }
  return {reinterpret_cast<runtime::DeviceModule* (*)()>(entry)(), ""};
}

CudaModule cuda_module() {
  if (runtime::DeviceModule* module = replacement.load()) return {module, ""};
  static const auto* const loaded = new CudaModule(load_cuda_module());
  return *loaded;
}

runtime::DeviceModule& require_cuda_module(Device device) {
  const CudaModule cuda = cuda_module();
  if (cuda.module == nullptr) fail(ErrorCode::device, "cannot use {}: {}", to_string(device), cuda.problem);
  return *cuda.module;
}

std::vector<DeviceInfo> with_libraries_checked(std::vector<DeviceInfo> gpus) {
  if (runtime::DeviceModule* const module = cuda_module().module) {
    for (DeviceInfo& gpu : gpus) module->check_libraries(gpu);
  }
  return gpus;
}

Tensor transfer(const Tensor& tensor, Device device) {
  const Device gpu = device.kind == Device::Kind::cuda ? device : tensor.device();
  return api::guarded([&] { return require_cuda_module(gpu).transfer(tensor, device); });
}

[[maybe_unused]] const bool initialised = (library_folder(), set_transfer_function(transfer), true);

Device requested_device(const LoadOptions& options) {
  if (options.device) return *options.device;
  const std::string name = environment("PROPFAN_DEVICE");
  try {
    return name.empty() ? Device{Device::Kind::automatic} : Device::parse(name);
  } catch (const Error& error) {
    rethrow_within(error, "$PROPFAN_DEVICE");
  }
}

std::unique_ptr<runtime::Backend> open_first_usable_gpu(runtime::BackendOptions& options) {
  // A worker that fell back to the CPU would be slow for a reason that its owner can mend.
  if (runtime::DeviceModule* const module = cuda_module().module) module->check_not_forked();
  for (DeviceInfo& gpu : with_libraries_checked(engine::gpus())) {
    if (gpu.problem.empty()) {
      try {
        options.load.device = gpu.device;
        return require_cuda_module(gpu.device).make_backend(options);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::device && error.code() != ErrorCode::out_of_memory) throw;
        gpu.problem = error.what();
      }
    }
    log_at(Severity::warning, "not using {} ({}): {}", to_string(gpu.device), gpu.name, gpu.problem);
  }
  return nullptr;
}

}  // namespace

std::vector<DeviceInfo> engine::gpus() {
  const CudaModule cuda = cuda_module();
  if (cuda.module != nullptr) return cuda.module->devices();
  if (::access("/dev/nvidiactl", F_OK) != 0) return {};
  return {{.device = Device::cuda(), .name = "NVIDIA GPU", .problem = cuda.problem}};
}

std::vector<DeviceInfo> engine::list_devices() {
  runtime::DeviceModule* const module = cuda_module().module;
  std::optional<std::vector<DeviceInfo>> listed;
  if (module != nullptr && module->is_driver_asleep())
    listed = engine::list_gpus_with(library_folder() / "propfan-list-gpus");
  std::vector<DeviceInfo> all = with_libraries_checked(listed ? std::move(*listed) : engine::gpus());
  all.insert(all.begin(), cpu::device_info());
  return all;
}

std::unique_ptr<runtime::Backend> engine::open_backend(runtime::BackendOptions& options) {
  Device device = requested_device(options.load);
  if (device.kind == Device::Kind::automatic) {
    if (auto backend = open_first_usable_gpu(options)) return backend;
    device = Device::cpu();
  }
  options.load.device = device;
  if (device.kind == Device::Kind::cuda) return require_cuda_module(device).make_backend(options);
  if (device.kind == Device::Kind::cpu) return cpu::make_backend(options);
  if (device.kind == Device::Kind::reference) return reference::make_backend(options);
  return nullptr;
}

std::string engine::device_name(Device device) {
  if (device.kind == Device::Kind::cpu) return cpu::device_info().name;
  if (device.kind == Device::Kind::cuda) {
    for (const DeviceInfo& gpu : gpus()) {
      if (gpu.device == device) return gpu.name;
    }
  }
  return to_string(device);
}

void engine::replace_device_module(runtime::DeviceModule* module) { replacement = module; }

}  // namespace propfan
