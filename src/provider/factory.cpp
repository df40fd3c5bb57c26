// The library's entry points, and the devices that it offers to ONNX Runtime.
//
// A session that is given a provider's name gets that provider's first device, and with it the memory that its tensors
// live in. So there are two names: one for the GPUs where there are any, and one that always means the CPU.
#include <algorithm>
#include <memory>

#include "propfan/engine.h"
#include "provider/gpu_memory.h"
#include "provider/provider.h"

namespace propfan::provider {
namespace {

std::vector<Device> best_devices(const Ort::Logger& logger) {
  std::vector<Device> gpus;
  for (const DeviceInfo& info : devices()) {
    if (info.device.kind != Device::Kind::cuda) continue;
    if (info.problem.empty()) {
      gpus.push_back(info.device);
    } else {
      log(logger, ORT_LOGGING_LEVEL_WARNING, "Propfan is not using " + to_string(info.device) + ": " + info.problem);
    }
  }
  return gpus.empty() ? std::vector{Device::cpu()} : gpus;
}

class Factory : public OrtEpFactory {
 public:
  Factory(const char* name, std::vector<Device> offered) : OrtEpFactory{}, name_(name), devices_(std::move(offered)) {
    ort_version_supported = ORT_API_VERSION;
    GetName = [](const OrtEpFactory* self) noexcept { return static_cast<const Factory*>(self)->name_; };
    GetVendor = [](const OrtEpFactory* /*self*/) noexcept { return "Propfan"; };
    GetVendorId = [](const OrtEpFactory* /*self*/) noexcept { return std::uint32_t{0}; };
    GetVersion = [](const OrtEpFactory* /*self*/) noexcept { return version(); };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, std::size_t count,
                             OrtEpDevice** results, std::size_t most, std::size_t* made) noexcept {
      return to_status([&] { *made = static_cast<Factory*>(self)->offer({hardware, count}, {results, most}); });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const* /*hardware*/,
                  const OrtKeyValuePairs* const* metadata, std::size_t count, const OrtSessionOptions* options,
                  const OrtLogger* logger, OrtEp** result) noexcept {
      return to_status([&] {
        if (count != 1) throw Error(ErrorCode::invalid_argument, "a session runs on one device; give it only that");
        const Device device = Device::parse(Ort::ConstKeyValuePairs(metadata[0]).GetValue("device"));
        *result = std::make_unique<Provider>(static_cast<Factory*>(self)->name_, device, options, logger).release();
      });
    };
    ReleaseEp = [](OrtEpFactory* /*self*/, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
    // Every run and every copy is finished when it returns, so ONNX Runtime has no streams to order.
    IsStreamAware = [](const OrtEpFactory* /*self*/) noexcept { return false; };
    CreateSyncStreamForDevice = [](OrtEpFactory* /*self*/, const OrtMemoryDevice* /*device*/,
                                   const OrtKeyValuePairs* /*options*/, OrtSyncStreamImpl** result) noexcept {
      return to_status([&] { *result = nullptr; });
    };
    // It is asked only for the memory that `offer` has described, which is that of GPUs.
    CreateAllocator = [](OrtEpFactory* /*self*/, const OrtMemoryInfo* memory, const OrtKeyValuePairs* /*options*/,
                         OrtAllocator** result) noexcept {
      return to_status([&] {
        *result = std::make_unique<GpuAllocator>(Device::cuda(Ort::ConstMemoryInfo(memory).GetDeviceId())).release();
      });
    };
    ReleaseAllocator = [](OrtEpFactory* /*self*/, OrtAllocator* allocator) noexcept {
      delete static_cast<GpuAllocator*>(allocator);
    };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** result) noexcept {
      const bool has_gpus = static_cast<Factory*>(self)->devices_[0].kind == Device::Kind::cuda;
      return to_status([&] { *result = has_gpus ? make_data_transfer() : nullptr; });
    };
  }

 private:
  /// ONNX Runtime finds no GPUs in many containers, and does not number them as CUDA does. So each device is entered
  /// under the CPU, and its metadata says which it is.
  std::size_t offer(std::span<const OrtHardwareDevice* const> hardware, std::span<OrtEpDevice*> results) {
    const auto cpu = std::ranges::find(hardware, OrtHardwareDeviceType_CPU, Ort::GetApi().HardwareDevice_Type);
    const std::size_t count = cpu == hardware.end() ? 0 : std::min(devices_.size(), results.size());
    for (std::size_t i = 0; i < count; ++i) {
      const Device device = devices_[i];
      Ort::KeyValuePairs metadata;
      metadata.Add("device", to_string(device).c_str());
      Ort::KeyValuePairs options;
      options.Add("device_id", std::to_string(device.index).c_str());
      Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(this, *cpu, metadata, options, &results[i]));
      if (device.kind != Device::Kind::cuda) continue;
      memories_.push_back(describe_memory(device));
      Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(results[i], memories_.back()));
    }
    return count;
  }

  const char* name_;
  std::vector<Device> devices_;
  std::vector<Ort::MemoryInfo> memories_;  // ONNX Runtime refers to them
};

}  // namespace
}  // namespace propfan::provider

extern "C" OrtStatus* CreateEpFactories(const char* /*registered_name*/, const OrtApiBase* base,
                                        const OrtLogger* logger, OrtEpFactory** factories, std::size_t most,
                                        std::size_t* made) {
  using namespace propfan;
  using namespace propfan::provider;
  // Earlier versions do not give a fused node the values that its subgraphs capture.
  constexpr std::uint32_t oldest_version = 27;
  const OrtApi* const api = base->GetApi(oldest_version);
  if (api == nullptr) return base->GetApi(1)->CreateStatus(ORT_FAIL, "Propfan needs ONNX Runtime 1.27 or later");
  Ort::InitApi(api);
  return to_status([&] {
    if (most < 2) throw Error(ErrorCode::unsupported, "this ONNX Runtime takes only one provider from a library");
    factories[0] = new Factory("PropfanExecutionProvider", best_devices(Ort::Logger(logger)));
    factories[1] = new Factory("PropfanCpuExecutionProvider", {Device::cpu()});
    *made = 2;
  });
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<propfan::provider::Factory*>(factory);
  return nullptr;
}
