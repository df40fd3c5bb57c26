// Care around the files that a command writes.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace propfan::cli {

/// Fails now, not after a long build, if `path` cannot be written or is already known to be a source.
void check_destination(const std::string& path);
/// The same for each that is not empty. Two of them must not name one file.
void check_destinations(const std::vector<std::string>& paths);

/// Holds back Ctrl-C and SIGTERM until `write` is over, so that they leave no temporary file.
void write_uninterrupted(const std::function<void()>& write);

/// Replaces `path` whole or not at all, and never a source.
void write_whole(const std::string& path, std::string_view content);

}  // namespace propfan::cli
