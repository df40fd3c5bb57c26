// Writing a model's reduced precision into standard ONNX, for tools that take it from the file alone.
#pragma once

#include <string>

#include "propfan/options.h"

namespace propfan {

/// Writes the model with the Cast nodes of an fp16 engine, or the QuantizeLinear and DequantizeLinear nodes of an int8
/// or fp8 engine, whose other layers keep the model's types. Replaces `destination` whole or not at all.
void export_model(const std::string& onnx_path, const std::string& destination, const BuildOptions& options);

}  // namespace propfan
