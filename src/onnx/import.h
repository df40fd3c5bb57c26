// Turning an ONNX model into a graph.
#pragma once

#include <span>
#include <string>

#include "core/files.h"
#include "ir/defaults.h"
#include "ir/graph.h"
#include "propfan/value.h"

namespace propfan::onnx {

struct Imported {
  ir::GraphPtr graph;
  ir::Defaults defaults;
};

/// External data is looked for in `external_data_dir`, and refused if that is empty. `label` names the model in
/// messages, as in "'bert.onnx'" or "the model". The graph keeps no pointer into `bytes`. An input that has an
/// initializer is a constant, unless it is among `fed`.
Imported import_model(const SharedBytes& bytes, const std::string& external_data_dir, const std::string& label,
                      const std::set<std::string>& fed);

/// The graph of a Deferred node, with one input for each of the node's and one output for each of its results. Static
/// inputs are on the host; they and constants are baked in, and the others give only their kind, element type and rank.
/// The graph may hold another Deferred node, with more static inputs.
ir::GraphPtr lower_deferred(const ir::Node& node, std::span<const Value> inputs);

}  // namespace propfan::onnx
