// Turns the text of build options into BuildOptions.
#pragma once

#include <propfan/options.h>

#include <string>
#include <string_view>
#include <utility>

#include "cli/arguments.h"

namespace propfan::cli {

/// Splits NAME=VALUE at the last '=', so that any tensor name works. `form` is for the error: "--input NAME=FILE".
std::pair<std::string, std::string> split_assignment(const std::string& assignment, std::string_view form);

/// Units are powers of 1024 however they are spelled. A bare number is refused, as tools disagree on its unit.
std::size_t parse_bytes(const std::string& size, std::string_view flag);

BuildOptions parse_options(const ModelArguments& arguments);

}  // namespace propfan::cli
