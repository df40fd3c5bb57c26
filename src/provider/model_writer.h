// Turns nodes of ONNX Runtime's graph back into an ONNX model, which is what Propfan reads.
#pragma once

#include <string>
#include <vector>

#include "provider/ort.h"

namespace propfan::provider {

using Nodes = std::vector<Ort::ConstNode>;
using Values = std::vector<Ort::ConstValueInfo>;

struct Model {
  std::string bytes;
  std::string external_data_dir;
};

/// What a node reads, itself or in its subgraphs.
Values reads_of(const Ort::ConstNode& node);

/// A model of all the graph's nodes, in their order, with the constants that they read.
Model write_model(const Ort::ConstGraph& graph, const Values& inputs, const Values& outputs);

}  // namespace propfan::provider
