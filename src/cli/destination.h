// Care around the files that a command writes.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace propfan::cli {

/// Fails now, not after a long build, if `path` cannot be written or is one of the files in `sources`.
void check_destination(const std::string& path, const std::vector<std::string>& sources);

/// Holds back Ctrl-C and SIGTERM until `write` is over, so that they leave no temporary file.
void write_uninterrupted(const std::function<void()>& write);

/// Replaces `path` whole or not at all.
void write_whole(const std::string& path, std::string_view content);

}  // namespace propfan::cli
