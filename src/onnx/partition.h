// Cutting a model into the pieces that Propfan can and cannot run.
#pragma once

#include "onnx/scope.h"

namespace propfan::onnx {

/// `scope` has lowered the model's main graph, and so knows the types of its tensors.
std::vector<Piece> partition(const Scope& scope, const std::vector<Problem>& problems);

}  // namespace propfan::onnx
