// Work that needs an optional Python package, and is left to Propfan's Python module.
#pragma once

#include <string>
#include <vector>

#include "cli/inputs.h"

namespace propfan::cli {

class Model;

/// `path` itself, unless it names a Paddle model: then a file with that as ONNX, which lasts as long as the process.
std::string convert_if_paddle(const std::string& path);

/// With the precision and the profiles that an engine would have. Replaces `destination` whole or not at all.
void write_tensorrt_plan(Model& model, bool limits_workspace, const std::string& destination);

/// What ONNX Runtime computes on the CPU for each of `runs`.
std::vector<Named<Value>> run_onnxruntime(const std::string& path, const std::vector<Port>& outputs,
                                          const std::vector<Inputs>& runs);

}  // namespace propfan::cli
