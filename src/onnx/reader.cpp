// Reads an ONNX file into the structures of model.h.
#include <algorithm>
#include <climits>
#include <unordered_set>

#include "core/types.h"
#include "onnx/identify.h"
#include "onnx/protobuf.h"

namespace propfan::onnx {
namespace {

using Kind = ir::Type::Kind;

std::string normalise_domain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

template <class Imports>
Opsets read_opsets(const Imports& imports) {
  Opsets opsets;
  for (const pb::OperatorSetIdProto& entry : imports) {
    int& version = opsets[normalise_domain(entry.domain())];
    version = static_cast<int>(std::clamp<std::int64_t>(entry.version(), version, INT_MAX));
  }
  return opsets;
}

TypeDef read_tensor_type(const pb::TypeProto::Tensor& proto) {
  TypeDef type{.kind = proto.has_shape() ? Kind::tensor : Kind::unranked};
  if (is_data_type(proto.elem_type())) {
    type.element = static_cast<DataType>(proto.elem_type());
  } else if (proto.elem_type() == pb::TensorProto::COMPLEX64 || proto.elem_type() == pb::TensorProto::COMPLEX128) {
    type.unsupported = "a tensor of complex numbers";
  } else if (proto.elem_type() != pb::TensorProto::UNDEFINED) {
    type.unsupported = text("a tensor of element type number {}", proto.elem_type());
  }
  for (const auto& dim : proto.shape().dim()) {
    type.shape.push_back(dim.has_dim_value() && dim.dim_value() >= 0 ? dim.dim_value() : -1);
    type.dim_names.push_back(dim.dim_param());
  }
  return type;
}

template <class Infos>
std::vector<ValueDef> read_values(const Infos& infos) {
  std::vector<ValueDef> values;
  for (const pb::ValueInfoProto& info : infos) {
    TypeDef& type = values.emplace_back(info.name(), read_type(info.type())).type;
    if (!type.unsupported.empty()) type.proto = serialize_message(info.type());
  }
  return values;
}

/// The first files did not state an attribute's kind.
pb::AttributeProto::AttributeType kind_of(const pb::AttributeProto& proto) {
  using Proto = pb::AttributeProto;
  if (proto.type() != Proto::UNDEFINED) return proto.type();
  if (proto.has_f()) return Proto::FLOAT;
  if (proto.has_i()) return Proto::INT;
  if (proto.has_s()) return Proto::STRING;
  if (proto.has_t()) return Proto::TENSOR;
  if (proto.has_g()) return Proto::GRAPH;
  if (proto.floats_size() > 0) return Proto::FLOATS;
  return proto.strings_size() > 0 ? Proto::STRINGS : Proto::INTS;
}

GraphDef read_graph(pb::GraphProto& proto, const std::string& folder);

AttributeDef read_attribute(pb::AttributeProto& proto, const std::string& folder) {
  using Proto = pb::AttributeProto;
  const std::string& name = proto.name();
  if (!proto.ref_attr_name().empty()) return {name, AttributeDef::Reference{proto.ref_attr_name(), proto.type()}};
  switch (kind_of(proto)) {
    case Proto::INT:
      return {name, std::int64_t{proto.i()}};
    case Proto::FLOAT:
      return {name, double{proto.f()}};
    case Proto::STRING:
      return {name, proto.s()};
    case Proto::INTS:
      return {name, ir::Ints(proto.ints().begin(), proto.ints().end())};
    case Proto::FLOATS:
      return {name, std::vector<double>(proto.floats().begin(), proto.floats().end())};
    case Proto::STRINGS:
      return {name, std::vector<std::string>(proto.strings().begin(), proto.strings().end())};
    case Proto::TENSOR:
      return {name, read_tensor(*proto.mutable_t(), folder)};
    case Proto::SPARSE_TENSOR:
      return {name, read_sparse_tensor(*proto.mutable_sparse_tensor(), folder)};
    case Proto::GRAPH:
      return {name, std::make_shared<const GraphDef>(read_graph(*proto.mutable_g(), folder))};
    case Proto::TYPE_PROTO:
      return {name, read_type(proto.tp())};
    default:
      return {name, AttributeDef::Opaque{serialize_message(proto)}};
  }
}

std::vector<NodeDef> read_nodes(google::protobuf::RepeatedPtrField<pb::NodeProto>& protos, const std::string& folder) {
  std::vector<NodeDef> nodes;
  for (pb::NodeProto& proto : protos) {
    NodeDef node{.name = proto.name(),
                 .op_type = proto.op_type(),
                 .domain = normalise_domain(proto.domain()),
                 .overload = proto.overload(),
                 .inputs = {proto.input().begin(), proto.input().end()},
                 .outputs = {proto.output().begin(), proto.output().end()},
                 .index = nodes.size()};
    for (pb::AttributeProto& attribute : *proto.mutable_attribute()) {
      try {
        node.attributes.push_back(read_attribute(attribute, folder));
      } catch (const Error& error) {
        rethrow_within(error,
                       text("{} (node '{}'): attribute '{}'", node.qualified_type(), node.label(), attribute.name()));
      }
    }
    nodes.push_back(std::move(node));
  }
  return nodes;
}

GraphDef read_ports(const pb::GraphProto& proto) {
  GraphDef graph{.name = proto.name(), .inputs = read_values(proto.input()), .outputs = read_values(proto.output())};
  // Before IR version 4 every initializer had to be listed as an input, and some exporters still list them.
  std::unordered_set<std::string_view> constants;
  for (const auto& tensor : proto.initializer()) constants.insert(tensor.name());
  for (const auto& tensor : proto.sparse_initializer()) constants.insert(tensor.values().name());
  for (ValueDef& input : std::exchange(graph.inputs, {})) {
    (constants.contains(input.name) ? graph.defaulted : graph.inputs).push_back(std::move(input));
  }
  return graph;
}

GraphDef read_graph(pb::GraphProto& proto, const std::string& folder) {
  GraphDef graph = read_ports(proto);
  graph.value_info = read_values(proto.value_info());
  std::string name;
  try {
    for (pb::TensorProto& tensor : *proto.mutable_initializer()) {
      name = tensor.name();
      graph.initializers.push_back({name, read_tensor(tensor, folder)});
    }
    for (pb::SparseTensorProto& tensor : *proto.mutable_sparse_initializer()) {
      name = tensor.values().name();
      graph.initializers.push_back({name, read_sparse_tensor(tensor, folder)});
    }
  } catch (const Error& error) {
    rethrow_within(error, text("initializer '{}'", name));
  }
  graph.nodes = read_nodes(*proto.mutable_node(), folder);
  graph.link();
  return graph;
}

}  // namespace

TypeDef read_type(const pb::TypeProto& proto) {
  if (proto.has_tensor_type()) return read_tensor_type(proto.tensor_type());
  if (proto.has_optional_type()) {
    TypeDef content = read_type(proto.optional_type().elem_type());
    content.optional = true;
    return content;
  }
  if (proto.has_sequence_type()) {
    const TypeDef item = read_type(proto.sequence_type().elem_type());
    TypeDef sequence{.kind = Kind::sequence, .element = item.element};
    if (item.kind == Kind::sequence || item.optional || !item.unsupported.empty()) {
      sequence.unsupported = "a sequence of something other than plain tensors";
    }
    return sequence;
  }
  if (proto.has_map_type()) return {.unsupported = "a map"};
  if (proto.has_sparse_tensor_type()) return {.unsupported = "a sparse tensor"};
  if (proto.value_case() != pb::TypeProto::VALUE_NOT_SET) return {.unsupported = "an opaque value"};
  return {};
}

FunctionDef read_function(pb::FunctionProto& proto, const std::string& external_data_dir) {
  FunctionDef function{.name = proto.name(),
                       .domain = normalise_domain(proto.domain()),
                       .overload = proto.overload(),
                       .attribute_names = {proto.attribute().begin(), proto.attribute().end()},
                       .opsets = read_opsets(proto.opset_import())};
  try {
    for (pb::AttributeProto& attribute : *proto.mutable_attribute_proto()) {
      function.defaults.push_back(read_attribute(attribute, external_data_dir));
    }
    for (const std::string& name : proto.input()) function.body.inputs.push_back({name});
    for (const std::string& name : proto.output()) function.body.outputs.push_back({name});
    function.body.nodes = read_nodes(*proto.mutable_node(), external_data_dir);
    function.body.link();
  } catch (const Error& error) {
    rethrow_within(error, text("function '{}'", function.name));
  }
  return function;
}

ModelDef read_model(std::span<const std::byte> bytes, const std::string& external_data_dir, const std::string& label,
                    Parts parts) {
  google::protobuf::Arena arena;
  pb::ModelProto& proto = *google::protobuf::Arena::Create<pb::ModelProto>(&arena);
  if (!parse_message(bytes, proto) || !proto.has_graph()) {
    fail(ErrorCode::invalid_model, "{} {}", label, explain_not_onnx(bytes));
  }
  ModelDef model{.ir_version = proto.ir_version(), .opsets = read_opsets(proto.opset_import())};
  if (model.opsets.empty()) {
    fail(ErrorCode::invalid_model, "{} imports no operator set, so it is cut off or not an ONNX model", label);
  }
  if (parts == Parts::ports) {
    model.graph = read_ports(proto.graph());
    return model;
  }
  try {
    model.graph = read_graph(*proto.mutable_graph(), external_data_dir);
    for (pb::FunctionProto& function : *proto.mutable_functions()) {
      model.functions.push_back(read_function(function, external_data_dir));
    }
  } catch (const Error& error) {
    rethrow_within(error, label);
  }
  return model;
}

}  // namespace propfan::onnx
