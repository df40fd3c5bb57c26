// The names of the files that this process has read or will read.
#include "cli/sources.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "cli/console.h"

namespace propfan::cli {
namespace {

/// By path, whether it is protected. Only the main thread opens files.
std::map<std::string, bool> sources;

}  // namespace

void watch_sources() {
  set_file_observer(
      [](FileUse use, const std::string& path) { use == FileUse::read ? add_source(path) : protect_sources(path); });
}

void add_source(const std::string& path) { sources.try_emplace(path, true); }

void allow_replacing(const std::string& source) { sources[source] = false; }

bool is_source(const std::string& path) {
  std::error_code missing;
  return std::filesystem::is_regular_file(path, missing) && std::ranges::any_of(sources, [&](const auto& source) {
           return source.second && std::filesystem::equivalent(path, source.first, missing);
         });
}

void protect_sources(const std::string& path) {
  if (is_source(path)) refuse("writing '{}' would replace a file that this command reads; choose another name", path);
}

}  // namespace propfan::cli
