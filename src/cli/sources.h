// The rule that a command never replaces a file that it reads.
#pragma once

#include <string>

namespace propfan::cli {

/// From now on, each file that the library reads is a source, and the library's writes go through `protect_sources`.
void watch_sources();

/// For a file that another program reads, or that will be read only later.
void add_source(const std::string& path);

/// Lets a command replace the source of that name.
void allow_replacing(const std::string& source);

/// Whether `path` is a source under any name.
bool is_source(const std::string& path);

/// Throws if `path` is a source.
void protect_sources(const std::string& path);

}  // namespace propfan::cli
