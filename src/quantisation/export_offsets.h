// How an exported ReLU keeps all 256 codes with no zero point, which TensorRT refuses.
//
// The bias before the ReLU is lowered by 128 steps, so that saturation at the lowest code does the ReLU's work. The
// biases after it make up for that.
#pragma once

#include "onnx/editor.h"

namespace propfan::quantisation {

struct Offsets {
  std::map<std::string, double> tensors;  // how far each is below its real value
  std::map<std::string, double> biases;   // by a node's result: what is added to its whole bias
};

/// Those of the `wanted` offsets that biases can make and undo. A convolution that reads such a tensor is among the
/// `products` and has yet to add the offset times its weights. The `stored` tensors are quantised, so cannot move.
Offsets place_offsets(const onnx::Editor& editor, const std::map<std::string, double>& wanted,
                      const std::set<std::string>& products, const std::set<std::string>& stored);

/// A new constant: the bias of a Conv or a BatchNormalization plus `terms`, one for each channel or one for all.
std::string changed_bias(onnx::Editor& editor, const onnx::NodeDef& node, const std::vector<double>& terms);

}  // namespace propfan::quantisation
