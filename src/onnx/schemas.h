// What libonnx knows about the standard operators: their signatures, and the bodies of those defined as functions.
#pragma once

#include "onnx/model.h"

namespace propfan::onnx {

/// The newest version of ONNX's own domain.
int newest_opset();

/// Throws if the node's inputs, outputs or attribute names do not fit its operator. One with no schema passes.
void check_signature(const NodeDef& node, int opset, const ir::Exprs& inputs);

/// The kind and element type of each output, as far as the schema ties them to the inputs; never a rank.
std::vector<ir::Type> signature_types(const NodeDef& node, int opset, const ir::Exprs& inputs);

/// What a schema says about the type of one input or output.
struct TypeRule {
  std::string group;  // those of one group have one element type; empty for none
  DataType element = DataType::undefined;
  DataType guess = DataType::undefined;  // one that is allowed, where float32 is not
  bool is_index = false;                 // int32 or int64
  bool is_sequence = false;
};
/// For the inputs and then the outputs. Empty if the node has no schema, or does not fit it.
std::vector<TypeRule> type_rules(const NodeDef& node, int opset);

enum class Body : std::uint8_t { none, fixed, depends_on_types };
Body standard_body(const std::string& domain, const std::string& name, int opset);
/// Throws ErrorCode::unsupported if libonnx has no body for these attributes and types.
FunctionDef standard_function(const NodeDef& node, int opset, const ir::Exprs& inputs);

/// The first opset that has the operator; 0 if none does.
int first_opset(const std::string& domain, const std::string& name);
/// Those of ONNX's own domain, sorted.
std::vector<std::string> standard_operators();

}  // namespace propfan::onnx
