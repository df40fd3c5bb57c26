// From trtexec's flags to an engine and its inputs.
#pragma once

#include "cli/inputs.h"
#include "cli/trtexec/flags.h"

namespace propfan::cli::trtexec {

/// Builds --onnx, or loads --loadEngine.
Engine make_engine(const Flags& flags);

/// From --loadInputs, and else made up, at the shapes to run.
Inputs make_inputs(const Flags& flags, const Engine& engine);

}  // namespace propfan::cli::trtexec
