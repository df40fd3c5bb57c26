// Pieces for the operators that ONNX Runtime defines.
#include "onnx/ops/microsoft.h"

namespace propfan::onnx {

void refuse_inputs_from(const Call& call, std::size_t count) {
  for (std::size_t index = count; index < call.input_count(); ++index) {
    if (call.has_input(index)) unsupported("input {} ('{}') is not supported", index, call.node().inputs[index]);
  }
}

AttributeDefs take_attributes(Call& call, std::initializer_list<std::string_view> names) {
  AttributeDefs attributes;
  for (const std::string_view name : names) {
    if (const AttributeDef* attribute = call.attribute(name)) attributes.push_back(*attribute);
  }
  return attributes;
}

Expr lower_as(const Call& call, std::string_view op_type, Exprs inputs, AttributeDefs attributes, int opset) {
  NodeDef node{.op_type = std::string(op_type),
               .inputs = call.node().inputs,
               .outputs = {"result"},
               .attributes = std::move(attributes)};
  node.inputs.resize(inputs.size());
  Call inner(call.scope(), node, opset, std::move(inputs));
  const Expr result = Registry::find("", op_type, opset)->lower(inner).front();
  inner.check_attributes_read();
  return result;
}

Expr plus_optional(Expr x, Expr term) { return term ? x + broadcast_to(term, x.shape()) : x; }

}  // namespace propfan::onnx
