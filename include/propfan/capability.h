// What can be learnt about an ONNX model without building it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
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
/// The same, and after the other inputs those among `fed` that have a default. Others of that kind are constants.
Signature read_signature(const std::string& onnx_path, const std::vector<std::string>& fed);

/// A node that keeps a model from being built.
struct Problem {
  std::string node;     // its name, or "#N" for the unnamed node at index N of its graph
  std::string op_type;  // with the domain, unless that is ONNX's own; "input" for an input of the model
  std::string reason;
  std::vector<std::string> stack;  // the function calls and subgraphs around it, outermost first, as "node (Operator)"
  std::int64_t index = -1;         // in the file's main graph, of the node or the outermost one around it
};

/// A longest run of nodes that are all supported, or all not, as a model of its own.
struct Piece {
  bool supported = false;
  std::int64_t first_node = 0;  // the least and the greatest index in the file's main graph
  std::int64_t last_node = 0;
  std::vector<std::byte> model;
};

struct Capability {
  std::vector<Problem> problems;  // empty if the model can be built
  std::vector<Piece> pieces;      // run in this order, they compute the model
};

struct CapabilityOptions {
  /// Whether to cut a model that has problems into pieces.
  bool partition = false;
  /// Where a model given as bytes has its external data.
  std::string external_data_dir;
};

/// Finds every problem in one pass of the importer. It needs no device, and throws only if the file cannot be read as
/// a model.
Capability capability(const std::string& onnx_path, const CapabilityOptions& options = {});
Capability capability(std::span<const std::byte> onnx_bytes, const CapabilityOptions& options = {});

}  // namespace propfan
