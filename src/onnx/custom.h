// The Custom nodes that stand for registered operators.
#pragma once

#include "eval/custom_operators.h"
#include "onnx/lowering.h"

namespace propfan::onnx {

Exprs lower_custom(Call& call, const CustomOperator& custom);
/// How many nodes this thread has passed to `lower_custom`.
std::size_t lowered_customs();

}  // namespace propfan::onnx
