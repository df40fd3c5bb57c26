// Copies nodes, attributes, types and constants into ONNX's messages.
#include "provider/model_writer.h"

#include <onnx/onnx_pb.h>

#include <filesystem>
#include <set>

namespace propfan::provider {
namespace {

/// Protobuf's limit is 2 GiB, of which this leaves some for the nodes.
constexpr std::size_t most_embedded_bytes = std::size_t{1900} << 20U;

std::string name_of(const Ort::ConstValueInfo& value) { return value != nullptr ? value.GetName() : ""; }

void write_type(const Ort::ConstTypeInfo& type, ::onnx::TypeProto& out) {
  if (type == nullptr) return;
  switch (type.GetONNXType()) {
    case ONNX_TYPE_TENSOR: {
      const auto tensor = type.GetTensorTypeAndShapeInfo();
      out.mutable_tensor_type()->set_elem_type(tensor.GetElementType());
      if (!tensor.HasShape()) return;
      ::onnx::TensorShapeProto& shape = *out.mutable_tensor_type()->mutable_shape();
      const std::vector<const char*> names = tensor.GetSymbolicDimensions();
      for (const std::int64_t size : tensor.GetShape()) {
        const std::string name = names.at(shape.dim_size());
        auto& dim = *shape.add_dim();
        if (size >= 0) dim.set_dim_value(size);
        if (size < 0 && !name.empty()) dim.set_dim_param(name);
      }
      return;
    }
    case ONNX_TYPE_SEQUENCE:
      return write_type(type.GetSequenceTypeInfo().GetSequenceElementType().GetConst(),
                        *out.mutable_sequence_type()->mutable_elem_type());
    case ONNX_TYPE_OPTIONAL:
      return write_type(type.GetOptionalTypeInfo().GetOptionalElementType().GetConst(),
                        *out.mutable_optional_type()->mutable_elem_type());
    default:
      return;
  }
}

void write_value(const Ort::ConstValueInfo& value, ::onnx::ValueInfoProto& out) {
  out.set_name(value.GetName());
  const OrtTypeInfo* type = nullptr;
  const Ort::Status has_type(Ort::GetApi().GetValueInfoTypeInfo(value, &type));
  if (has_type.IsOK()) write_type(Ort::ConstTypeInfo(type), *out.mutable_type());
}

void write_shape(const Ort::ConstTensorTypeAndShapeInfo& type, ::onnx::TensorProto& out) {
  out.set_data_type(type.GetElementType());
  for (const std::int64_t size : type.GetShape()) out.add_dims(size);
}

void write_tensor(const Ort::ConstValue& tensor, ::onnx::TensorProto& out) {
  const Ort::TensorTypeAndShapeInfo type = tensor.GetTensorTypeAndShapeInfo();
  write_shape(type.GetConst(), out);
  if (type.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    out.mutable_raw_data()->assign(static_cast<const char*>(tensor.GetTensorRawData()), tensor.GetTensorSizeInBytes());
    return;
  }
  for (std::size_t i = 0; i < type.GetElementCount(); ++i) out.add_string_data(tensor.GetStringTensorElement(i));
}

template <class T>
T single(const Ort::ConstOpAttr& attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <class T, class Field>
void write_list(const Ort::ConstOpAttr& attribute, Field& out) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  out.Assign(values.begin(), values.end());
}

/// False for the kinds that ONNX Runtime does not hand out, such as a type or a sparse tensor.
bool write_attribute(const Ort::ConstOpAttr& attribute, OrtOpAttrType kind, ::onnx::AttributeProto& out) {
  using Proto = ::onnx::AttributeProto;
  out.set_name(attribute.GetName());
  switch (kind) {
    case ORT_OP_ATTR_INT:
      out.set_type(Proto::INT);
      out.set_i(single<std::int64_t>(attribute));
      return true;
    case ORT_OP_ATTR_FLOAT:
      out.set_type(Proto::FLOAT);
      out.set_f(single<float>(attribute));
      return true;
    case ORT_OP_ATTR_STRING:
      out.set_type(Proto::STRING);
      out.set_s(single<std::string>(attribute));
      return true;
    case ORT_OP_ATTR_INTS:
      out.set_type(Proto::INTS);
      write_list<std::int64_t>(attribute, *out.mutable_ints());
      return true;
    case ORT_OP_ATTR_FLOATS:
      out.set_type(Proto::FLOATS);
      write_list<float>(attribute, *out.mutable_floats());
      return true;
    case ORT_OP_ATTR_STRINGS:
      out.set_type(Proto::STRINGS);
      write_list<std::string>(attribute, *out.mutable_strings());
      return true;
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor;
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
      out.set_type(Proto::TENSOR);
      write_tensor(tensor.GetConst(), *out.mutable_t());
      return true;
    }
    default:
      return false;
  }
}

class Writer {
 public:
  void write_graph(const Ort::ConstGraph& graph, const Values& inputs, const Values& outputs, const Values& constants,
                   ::onnx::GraphProto& out) {
    out.set_name("graph");  // ONNX Runtime's names differ between sessions, and would miss the cache
    for (const auto& value : inputs) write_value(value, *out.add_input());
    for (const auto& value : outputs) write_value(value, *out.add_output());
    for (const auto& value : constants) constants_.emplace_back(value, out.add_initializer());
    for (const Ort::ConstNode& node : graph.GetNodes()) {
      write_node(node, *out.add_node());
      for (const auto& value : node.GetOutputs()) {
        if (value != nullptr) write_value(value, *out.add_value_info());
      }
    }
  }

  [[nodiscard]] bool has_used(const std::string& domain) const { return domains_.contains(domain); }

  /// Fills the initializers. If they are too large for one message, those in files stay there.
  void write_constants() {
    std::size_t total = 0;
    for (const auto& [value, out] : constants_) {
      const auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
      const auto element = type.GetElementType();
      total += type.GetElementCount() * (is_shared_type(element) ? size_of(static_cast<DataType>(element)) : 1);
    }
    for (const auto& [value, out] : constants_) {
      out->set_name(value.GetName());
      if (const Ort::ExternalInitializerInfo file = file_of(value); file != nullptr && total > most_embedded_bytes) {
        write_shape(value.TypeInfo().GetTensorTypeAndShapeInfo(), *out);
        write_location(file, *out);
        continue;
      }
      Ort::ConstValue tensor;
      Ort::ThrowOnError(value.GetInitializer(tensor));
      write_tensor(tensor, *out);
    }
  }

 private:
  static Ort::ExternalInitializerInfo file_of(const Ort::ConstValueInfo& value) {
    Ort::ExternalInitializerInfo file(nullptr);
    Ort::ThrowOnError(value.GetExternalInitializerInfo(file));
    return file;
  }

  static void write_location(const Ort::ExternalInitializerInfo& file, ::onnx::TensorProto& out) {
    const auto add = [&](const char* key, const std::string& text) {
      auto& entry = *out.add_external_data();
      entry.set_key(key);
      entry.set_value(text);
    };
    out.set_data_location(::onnx::TensorProto::EXTERNAL);
    add("location", file.GetFilePath());
    add("offset", std::to_string(file.GetFileOffset()));
    if (file.GetByteSize() != 0) add("length", std::to_string(file.GetByteSize()));
  }

  void write_node(const Ort::ConstNode& node, ::onnx::NodeProto& out) {
    out.set_name(node.GetName());
    out.set_domain(node.GetDomain());
    domains_.insert(node.GetDomain());
    out.set_op_type(node.GetOperatorType());
    for (const auto& value : node.GetInputs()) out.add_input(name_of(value));
    for (const auto& value : node.GetOutputs()) out.add_output(name_of(value));
    for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
      OrtOpAttrType kind = ORT_OP_ATTR_UNDEFINED;
      const Ort::Status is_known(Ort::GetApi().OpAttr_GetType(attribute, &kind));
      if (kind == ORT_OP_ATTR_GRAPH || write_attribute(attribute, kind, *out.add_attribute())) continue;
      // Without the attribute it would mean something else, so it becomes an operator that Propfan lacks.
      out.mutable_attribute()->RemoveLast();
      out.set_domain("unreadable");
    }
    for (const auto& [name, graph] : node.GetSubgraphs()) {
      ::onnx::AttributeProto& attribute = *out.add_attribute();
      attribute.set_name(name);
      attribute.set_type(::onnx::AttributeProto::GRAPH);
      Values own = graph.GetInitializers();
      std::erase_if(own, [](const auto& value) { return value.IsFromOuterScope(); });
      write_graph(graph, graph.GetInputs(), graph.GetOutputs(), own, *attribute.mutable_g());
    }
  }

  std::vector<std::pair<Ort::ConstValueInfo, ::onnx::TensorProto*>> constants_;
  std::set<std::string> domains_;
};

}  // namespace

Values reads_of(const Ort::ConstNode& node) {
  Values values = node.GetInputs();
  for (const auto& value : node.GetImplicitInputs()) values.push_back(value);
  std::erase_if(values, [](const auto& value) { return value == nullptr; });
  return values;
}

Model write_model(const Ort::ConstGraph& graph, const Values& inputs, const Values& outputs) {
  ::onnx::ModelProto model;
  model.set_ir_version(::onnx::IR_VERSION);
  Values constants;
  std::set<std::string> seen;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    for (const auto& value : reads_of(node)) {
      if (value.IsConstantInitializer() && seen.insert(value.GetName()).second) constants.push_back(value);
    }
  }
  Writer writer;
  writer.write_graph(graph, inputs, outputs, constants, *model.mutable_graph());
  writer.write_constants();
  // ONNX Runtime adds every domain that it knows, in no fixed order.
  std::map<std::string, std::int64_t> opsets;
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    if (writer.has_used(domain)) opsets.emplace(domain, version);
  }
  for (const auto& [domain, version] : opsets) {
    ::onnx::OperatorSetIdProto& opset = *model.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(version);
  }
  if (model.ByteSizeLong() > static_cast<std::size_t>(std::numeric_limits<int>::max())) {
    throw Error(ErrorCode::unsupported, "over 2 GB of the model's weights are in no external data file");
  }
  const std::string path = graph.GetModelPath();
  return {model.SerializeAsString(), path.empty() ? "" : std::filesystem::absolute(path).parent_path().string()};
}

}  // namespace propfan::provider
