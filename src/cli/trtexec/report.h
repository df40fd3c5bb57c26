// trtexec's lines on stdout, and its JSON files. Each function does what the flags ask for, which may be nothing.
#pragma once

#include <propfan/engine.h>

#include <string_view>

#include "cli/trtexec/flags.h"
#include "cli/trtexec/timing.h"

namespace propfan::cli::trtexec {

/// One line, after the date and "[I]": scripts count those fields.
void inform(std::string_view line);

void report_layers(const Flags& flags, const Engine& engine);
void report_times(const Flags& flags, const Trace& trace);
void report_outputs(const Flags& flags, const Engine& engine, const Bindings& inputs);
void report_bindings(const Flags& flags, const Engine& engine, const Bindings& inputs);
void report_profile(const Flags& flags, const Engine& engine, const Bindings& inputs);

}  // namespace propfan::cli::trtexec
