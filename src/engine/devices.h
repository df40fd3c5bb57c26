// Choosing a device and making its back end.
#pragma once

#include "runtime/backend.h"

namespace propfan::engine {

/// Sets `options.load.device` to the device in use. Returns null for Device::Kind::none.
std::unique_ptr<runtime::Backend> open_backend(runtime::BackendOptions& options);

/// The CPU and every GPU. It leaves the driver asleep in this process if it can.
std::vector<DeviceInfo> list_devices();

/// As the driver sees them. Asking starts it in this process.
std::vector<DeviceInfo> gpus();

/// What an engine file keeps a device's tuning under, such as "NVIDIA H100".
std::string device_name(Device device);

/// Stands in for the CUDA module in tests, which have no GPU; null ends that.
void replace_device_module(runtime::DeviceModule* module);

}  // namespace propfan::engine
