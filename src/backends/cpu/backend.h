// The CPU back end.
#pragma once

#include <memory>

#include "propfan/device.h"
#include "runtime/backend.h"

namespace propfan::cpu {

std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options);
DeviceInfo device_info();

}  // namespace propfan::cpu
