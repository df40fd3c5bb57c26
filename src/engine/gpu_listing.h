// Lists the GPUs in another process. Once a process has started NVIDIA's driver, its forked children cannot use it.
#pragma once

#include <filesystem>
#include <optional>

#include "propfan/device.h"

namespace propfan::engine {

/// What the program `propfan-list-gpus` writes.
std::string write_listing(const std::vector<DeviceInfo>& gpus);
/// Runs that program. Absent if it is missing or fails.
std::optional<std::vector<DeviceInfo>> list_gpus_with(const std::filesystem::path& program);

}  // namespace propfan::engine
