// The part of a Triton Inference Server's config.pbtxt that describes an engine's inputs and outputs.
#pragma once

#include <propfan/engine.h>

#include <string>

namespace propfan::cli {

/// With a `max_batch_size` above 0, every tensor must batch on its first axis; with 0, shapes are whole. Throws if
/// Triton cannot describe an input or output.
std::string triton_config(const Engine& engine, std::int64_t max_batch_size = 0);

}  // namespace propfan::cli
