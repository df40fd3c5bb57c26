// The steps of a compiled model, and the time they take.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "propfan/data_type.h"

namespace propfan {

/// A part of a context's scratch memory, in use from the layer that writes it to the last that reads it.
struct ScratchBlock {
  std::size_t offset = 0;
  std::size_t bytes = 0;
  std::size_t last_layer = 0;  // its position in the profile
  bool is_workspace = false;   // the tactic's own, not a result
};

/// One step of the program that runs on the device.
struct Layer {
  std::string kind;                  // "Conv", "MatMul", "Attention", "Fused", …
  std::string detail;                // what it computes, with what was fused into it, and its result's type
  std::string tactic;                // how it computes that at the `opt` shapes
  std::vector<std::string> sources;  // the ONNX nodes it stands for
  bool on_host = false;
  DataType type = DataType::undefined;  // of the operands of a product or of attention, else of the first result

  // Only `Context::profile` fills these.
  std::vector<ScratchBlock> scratch = {};  // what it writes in its first call
  double bytes = 0;                        // that it must read and write in one run
  double operations = 0;                   // the multiplications and additions of its products in one run
};

struct LayerTime {
  Layer layer;
  double milliseconds = 0;  // in one run of the model, over all calls: the median of the runs
  int calls = 0;            // in one run; more than 1 inside a Loop
};

}  // namespace propfan
