// Writes the structures of model.h as an ONNX file.
#include "onnx/protobuf.h"

namespace propfan::onnx {
namespace {

using Kind = ir::Type::Kind;

void write_graph(const GraphDef& graph, pb::GraphProto& proto);

struct AttributeWriter {
  using Proto = pb::AttributeProto;
  Proto& proto;

  void operator()(std::int64_t value) const { as(Proto::INT).set_i(value); }
  void operator()(double value) const { as(Proto::FLOAT).set_f(static_cast<float>(value)); }
  void operator()(const std::string& value) const { as(Proto::STRING).set_s(value); }
  void operator()(const ir::Ints& list) const { as(Proto::INTS).mutable_ints()->Add(list.begin(), list.end()); }
  void operator()(const std::vector<double>& list) const {
    proto.set_type(Proto::FLOATS);
    for (const double item : list) proto.add_floats(static_cast<float>(item));
  }
  void operator()(const std::vector<std::string>& list) const {
    proto.set_type(Proto::STRINGS);
    for (const std::string& item : list) proto.add_strings(item);
  }
  void operator()(const Tensor& value) const { write_tensor(value, *as(Proto::TENSOR).mutable_t()); }
  void operator()(const GraphDefPtr& value) const { write_graph(*value, *as(Proto::GRAPH).mutable_g()); }
  void operator()(const TypeDef& value) const { write_type(value, *as(Proto::TYPE_PROTO).mutable_tp()); }
  void operator()(const AttributeDef::Reference& value) const {
    as(static_cast<Proto::AttributeType>(value.kind)).set_ref_attr_name(value.name);
  }
  void operator()(const AttributeDef::Opaque& value) const {
    PROPFAN_ASSERT(parse_message(std::as_bytes(std::span(value.bytes)), proto));
  }

  [[nodiscard]] Proto& as(Proto::AttributeType kind) const {
    proto.set_type(kind);
    return proto;
  }
};

void write_attribute(const AttributeDef& attribute, pb::AttributeProto& proto) {
  std::visit(AttributeWriter{proto}, attribute.value);
  proto.set_name(attribute.name);
}

void write_values(const std::vector<ValueDef>& values, google::protobuf::RepeatedPtrField<pb::ValueInfoProto>& protos) {
  for (const ValueDef& value : values) {
    pb::ValueInfoProto& proto = *protos.Add();
    proto.set_name(value.name);
    if (value.type.kind != Kind::unknown) write_type(value.type, *proto.mutable_type());
  }
}

void write_opsets(const Opsets& opsets, google::protobuf::RepeatedPtrField<pb::OperatorSetIdProto>& protos) {
  for (const auto& [domain, version] : opsets) {
    pb::OperatorSetIdProto& proto = *protos.Add();
    proto.set_domain(domain);
    proto.set_version(version);
  }
}

void write_graph(const GraphDef& graph, pb::GraphProto& proto) {
  proto.set_name(graph.name);
  write_values(graph.inputs, *proto.mutable_input());
  write_values(graph.outputs, *proto.mutable_output());
  write_values(graph.value_info, *proto.mutable_value_info());
  for (const Initializer& initializer : graph.initializers) {
    pb::TensorProto& tensor = *proto.add_initializer();
    tensor.set_name(initializer.name);
    write_tensor(initializer.tensor, tensor);
  }
  for (const NodeDef& node : graph.nodes) write_node(node, *proto.add_node());
}

void write_function(const FunctionDef& function, pb::FunctionProto& proto) {
  proto.set_name(function.name);
  proto.set_domain(function.domain);
  if (!function.overload.empty()) proto.set_overload(function.overload);
  for (const ValueDef& input : function.body.inputs) proto.add_input(input.name);
  for (const ValueDef& output : function.body.outputs) proto.add_output(output.name);
  for (const std::string& name : function.attribute_names) proto.add_attribute(name);
  for (const AttributeDef& fallback : function.defaults) write_attribute(fallback, *proto.add_attribute_proto());
  for (const NodeDef& node : function.body.nodes) write_node(node, *proto.add_node());
  write_opsets(function.opsets, *proto.mutable_opset_import());
}

}  // namespace

void write_type(const TypeDef& type, pb::TypeProto& proto) {
  if (!type.proto.empty() && parse_message(std::as_bytes(std::span(type.proto)), proto)) return;
  if (type.kind == Kind::unknown) return;
  pb::TypeProto* inner = &proto;
  if (type.optional) inner = inner->mutable_optional_type()->mutable_elem_type();
  if (type.kind == Kind::sequence) inner = inner->mutable_sequence_type()->mutable_elem_type();
  pb::TypeProto::Tensor& tensor = *inner->mutable_tensor_type();
  tensor.set_elem_type(static_cast<int>(type.element));
  if (type.kind != Kind::tensor) return;
  pb::TensorShapeProto& shape = *tensor.mutable_shape();
  for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
    auto& dim = *shape.add_dim();
    if (type.shape[axis] >= 0) {
      dim.set_dim_value(type.shape[axis]);
    } else if (!type.dim_names[axis].empty()) {
      dim.set_dim_param(type.dim_names[axis]);
    }
  }
}

void write_node(const NodeDef& node, pb::NodeProto& proto) {
  proto.set_op_type(node.op_type);
  if (!node.name.empty()) proto.set_name(node.name);
  if (!node.domain.empty()) proto.set_domain(node.domain);
  if (!node.overload.empty()) proto.set_overload(node.overload);
  for (const std::string& input : node.inputs) proto.add_input(input);
  for (const std::string& output : node.outputs) proto.add_output(output);
  for (const AttributeDef& attribute : node.attributes) write_attribute(attribute, *proto.add_attribute());
}

std::string write_model(const ModelDef& model) {
  // From this version on, initializers need not be inputs too.
  constexpr std::int64_t kOldestVersion = 4;
  // Off an arena, a message cannot be destroyed once memory has run out in the midst of a oneof.
  google::protobuf::Arena arena;
  pb::ModelProto& proto = *google::protobuf::Arena::Create<pb::ModelProto>(&arena);
  proto.set_ir_version(std::max(model.ir_version, kOldestVersion));
  proto.set_producer_name("propfan");
  write_opsets(model.opsets, *proto.mutable_opset_import());
  write_graph(model.graph, *proto.mutable_graph());
  for (const FunctionDef& function : model.functions) write_function(function, *proto.add_functions());
  return serialize_message(proto);
}

}  // namespace propfan::onnx
