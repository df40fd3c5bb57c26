// The steps of a compiled model, and the time they take.
#pragma once

#include <string>
#include <vector>

namespace propfan {

/// One step of the program that runs on the device.
struct Layer {
  std::string kind;                  // "Conv", "MatMul", "Attention", "Fused", …
  std::string detail;                // what it computes, with what was fused into it, and its result's type
  std::string tactic;                // how it computes that at the `opt` shapes
  std::vector<std::string> sources;  // the ONNX nodes it stands for
  bool on_host = false;
};

struct LayerTime {
  Layer layer;
  double milliseconds = 0;  // in one run of the model, over all calls: the median of the runs
  int calls = 0;            // in one run; more than 1 inside a Loop
};

}  // namespace propfan
