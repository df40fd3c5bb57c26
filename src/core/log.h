// Writing to the logger.
#pragma once

#include "core/error.h"
#include "propfan/log.h"

namespace propfan {

bool log_enabled(Severity severity);
void log_message(Severity severity, std::string_view message);

template <class... Args>
void log_at(Severity severity, fmt::format_string<Args...> pattern, Args&&... arguments) {
  if (log_enabled(severity))
    log_message(severity, format_arguments(pattern.get(), fmt::make_format_args(arguments...)));
}

/// Whether $PROPFAN_DUMP names a folder for the graph after each pass and the source of each kernel.
bool dump_enabled();
/// Writes a file into that folder, numbered in the order of the calls.
void dump(std::string_view name, std::string_view content);

}  // namespace propfan
