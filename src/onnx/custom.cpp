// Carries an ONNX node's attributes into a Custom node.
#include "onnx/custom.h"

#include <algorithm>

#include "onnx/model.h"

namespace propfan::onnx {
namespace {

thread_local std::size_t lowered_count = 0;

void store_attribute(const AttributeDef& attribute, ir::Attributes& stored) {
  const std::string plain = text("{}{}", eval::kPlain, attribute.name);
  const std::string list = text("{}{}", eval::kList, attribute.name);
  std::visit(
      [&]<class T>(const T& value) {
        if constexpr (std::is_same_v<T, std::vector<double>>) {
          stored.set_tensor(list, make_tensor(DataType::float64, {std::ssize(value)}, value));
        } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
          const Tensor tensor(DataType::string, {std::ssize(value)});
          std::ranges::copy(value, tensor.data<std::string>());
          stored.set_tensor(list, tensor);
        } else if constexpr (std::is_constructible_v<OperatorAttribute, T>) {
          stored.set(plain, value);
        } else {
          unsupported("attribute '{}' is of a kind that a custom operator cannot take", attribute.name);
        }
      },
      attribute.value);
}

}  // namespace

std::size_t lowered_customs() { return lowered_count; }

Exprs lower_custom(Call& call, const CustomOperator& custom) {
  ++lowered_count;
  std::vector<TensorType> inputs;
  for (std::size_t i = 0; i < call.input_count(); ++i) {
    const TypeDef type = call.has_input(i) ? declare_type(call.input(i).type()) : TypeDef{};
    inputs.push_back({type.element, type.shape});
  }
  ir::Attributes attributes;
  attributes.set_text("domain", custom.domain).set_text("name", custom.name);
  for (const AttributeDef& attribute : call.node().attributes) store_attribute(attribute, attributes);
  std::vector<ir::Type> types;
  for (const TensorType& output : eval::apply_rule(custom, inputs, eval::load_attributes(attributes),
                                                   call.output_count(), ErrorCode::invalid_model)) {
    types.push_back(
        make_type(call.graph(), {.kind = ir::Type::Kind::tensor, .element = output.type, .shape = output.shape}));
  }
  return call.graph().add_typed(ir::Op::Custom, call.values(), attributes, types).results();
}

}  // namespace propfan::onnx
