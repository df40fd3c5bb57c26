// Finding where an engine of reduced precision loses accuracy, and winning it back.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "propfan/options.h"
#include "propfan/value.h"

namespace propfan {

/// A stretch of the model between tensors that the engine stores. Errors are relative L2 distances from FP32, and are
/// infinite where FP32 is finite and the engine is not.
struct LayerError {
  std::string tensor;                // in which it ends
  std::vector<std::string> sources;  // its ONNX nodes
  double error = 0;                  // of that tensor
  double added = 0;                  // beyond that of the tensors it starts from, taking errors to add in squares
};

/// Runs the engine that `options` describe, with its fusions, beside FP32. The most added error comes first.
std::vector<LayerError> compare_layers(const std::string& onnx_path, const BuildOptions& options,
                                       std::span<const std::map<std::string, Value>> samples);

/// `options.node_precisions` with as few more nodes as the search finds that bring the relative L2 error of each
/// floating-point output, over all samples, within `max_error` of FP32. Throws if even FP32 is not that close.
std::map<std::string, Precision> choose_node_precisions(const std::string& onnx_path, const BuildOptions& options,
                                                        std::span<const std::map<std::string, Value>> samples,
                                                        double max_error);

}  // namespace propfan
