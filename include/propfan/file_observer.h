// Which of the caller's files the library reads and writes.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace propfan {

enum class FileUse : std::uint8_t { read, write };

using FileObserver = std::function<void(FileUse, const std::string& path)>;

/// Calls `observer` before the library opens a model, its external data, an engine, a tensor file, a calibration table
/// or a plugin, from any thread, one call at a time. An Error that it throws fails the call and leaves the file as it
/// is. The cache's own files are not reported. An empty observer ends the calls.
void set_file_observer(FileObserver observer);

}  // namespace propfan
