// What can be learnt about an ONNX model without building it.
#pragma once

#include <string>
#include <vector>

#include "propfan/engine.h"

namespace propfan {

struct Signature {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

/// The inputs and outputs as the file declares them. Cheap: no node is looked at.
Signature read_signature(const std::string& onnx_path);

}  // namespace propfan
