// The part of a Triton Inference Server's config.pbtxt that describes an engine's inputs and outputs.
#pragma once

#include <propfan/engine.h>

#include <string>

namespace propfan::cli {

/// With whole shapes, so `max_batch_size` is 0. Throws if Triton cannot describe an input or output.
std::string triton_config(const Engine& engine);

}  // namespace propfan::cli
