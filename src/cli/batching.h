// Whether a server may join the requests for a model along their first axes.
#pragma once

#include <propfan/engine.h>

#include <string>

namespace propfan::cli {

/// Why the shapes rule it out; empty if every input and output has one row for each item of a batch.
std::string obstacle_to_batching(const Engine& engine);

/// For an engine with no such obstacle: whether a trial shows one row's results to depend on another row's inputs.
/// False if the engine cannot run on made-up inputs.
bool mixes_rows(const Engine& engine);

}  // namespace propfan::cli
