// Questions to libonnx's registry of operator schemas.
#include "onnx/schemas.h"

#include <algorithm>
#include <set>

#include "core/types.h"
#include "onnx/lowering.h"
#include "onnx/protobuf.h"

namespace propfan::onnx {
namespace {

using Kind = ir::Type::Kind;
using Parameter = pb::OpSchema::FormalParameter;

const pb::OpSchema* find_schema(const NodeDef& node, int opset) {
  return pb::OpSchemaRegistry::Schema(node.op_type, opset, node.domain);
}

/// The last parameter may stand for any number of values.
const Parameter& parameter_at(const std::vector<Parameter>& parameters, std::size_t index) {
  return parameters[std::min(index, parameters.size() - 1)];
}

/// Reads a schema's "optional(seq(tensor(float)))". libonnx does not export its own parser.
TypeDef parse_type(std::string_view name) {
  TypeDef type{.kind = name.find("seq(") == std::string_view::npos ? Kind::unranked : Kind::sequence,
               .optional = name.starts_with("optional(")};
  const std::size_t start = name.rfind('(') + 1;
  const std::string_view element = name.substr(start, name.find(')') - start);
  if (name.find("map(") != std::string_view::npos || element.starts_with("complex"))
    return {.unsupported = std::string(name)};
  static const auto elements = [] {
    std::map<std::string_view, DataType> by_name = {{"float", DataType::float32}, {"double", DataType::float64}};
    for (int number = 1; number < 256; ++number) {
      if (is_data_type(number)) by_name[to_string(static_cast<DataType>(number))] = static_cast<DataType>(number);
    }
    return by_name;
  }();
  const auto found = elements.find(element);
  if (found == elements.end()) return {.unsupported = std::string(name)};
  type.element = found->second;
  return type;
}

std::vector<TypeDef> allowed_types(const Parameter& parameter) {
  std::vector<TypeDef> types;
  for (const auto& name : parameter.GetTypes()) types.push_back(parse_type(*name));
  return types;
}

bool accepts(const TypeDef& allowed, const ir::Type& type) {
  if (!allowed.unsupported.empty() || (allowed.kind == Kind::sequence) != (type.kind == Kind::sequence)) return false;
  // Exporters write bfloat16 into opsets from before the operator gained it.
  return type.element == DataType::undefined || allowed.element == type.element ||
         (allowed.element == DataType::float16 && type.element == DataType::bfloat16);
}

void check_count(const char* what, std::size_t count, int least, int most) {
  if (std::cmp_less(count, least)) reject(ErrorCode::invalid_model, "it needs {} {}, but has {}", least, what, count);
  if (std::cmp_greater(count, most)) {
    reject(ErrorCode::invalid_model, "it takes at most {} {}, but has {}", most, what, count);
  }
}

void check_type(const NodeDef& node, std::size_t index, const Parameter& parameter, const ir::Type& type) {
  const std::vector<TypeDef> allowed = allowed_types(parameter);
  if (std::ranges::any_of(allowed, [&](const TypeDef& candidate) { return accepts(candidate, type); })) return;
  const auto name = [](Kind kind, DataType element) {
    return text("{}{}", kind == Kind::sequence ? "a sequence of " : "", element);
  };
  std::set<std::string> names;
  for (const TypeDef& candidate : allowed) {
    if (candidate.unsupported.empty()) names.insert(name(candidate.kind, candidate.element));
  }
  fail(ErrorCode::invalid_model, "input {} ('{}') is {}, but must be one of: {}", index, node.inputs[index],
       name(type.kind, type.element), join({names.begin(), names.end()}));
}

/// The first input that shares the parameter's type variable and has a known element type.
std::optional<std::size_t> input_of_same_type(const pb::OpSchema& schema, const Parameter& parameter,
                                              const ir::Exprs& inputs) {
  if (!parameter.GetIsHomogeneous()) return std::nullopt;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Parameter& other = parameter_at(schema.inputs(), i);
    if (inputs[i] && inputs[i].element() != DataType::undefined && other.GetIsHomogeneous() &&
        other.GetTypeStr() == parameter.GetTypeStr()) {
      return i;
    }
  }
  return std::nullopt;
}

DataType implied_element(const pb::OpSchema& schema, const Parameter& parameter, const ir::Exprs& inputs) {
  if (parameter.GetTypes().size() == 1) return allowed_types(parameter)[0].element;
  const auto same = input_of_same_type(schema, parameter, inputs);
  return same ? inputs[*same].element() : DataType::undefined;
}

/// Of the opsets for which a schema has a body, the newest that is not above `opset`, else the oldest.
int nearest_version(const std::vector<int>& versions, int opset) {
  const auto after = std::ranges::upper_bound(versions, opset);
  return after == versions.begin() ? *after : *(after - 1);
}

}  // namespace

int newest_opset() { return pb::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second; }

void check_signature(const NodeDef& node, int opset, const ir::Exprs& inputs) {
  const pb::OpSchema* schema = find_schema(node, opset);
  if (schema == nullptr) return;
  for (const AttributeDef& attribute : node.attributes) {
    if (!schema->attributes().contains(attribute.name)) {
      reject(opset > newest_opset() ? ErrorCode::unsupported : ErrorCode::invalid_model,
             "the operator has no attribute '{}' in opset {}", attribute.name, std::min(opset, newest_opset()));
    }
  }
  check_count("inputs", inputs.size(), schema->min_input(), schema->max_input());
  check_count("outputs", node.outputs.size(), schema->min_output(), schema->max_output());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Parameter& parameter = parameter_at(schema->inputs(), i);
    if (!inputs[i] && parameter.GetOption() != pb::OpSchema::Optional) {
      fail(ErrorCode::invalid_model, "input {} ({}) is required, but left empty", i, parameter.GetName());
    }
    if (!inputs[i] || inputs[i].type().kind == Kind::unknown) continue;
    check_type(node, i, parameter, inputs[i].type());
    const auto first = input_of_same_type(*schema, parameter, inputs);
    if (first && inputs[i].element() != DataType::undefined && inputs[i].element() != inputs[*first].element()) {
      fail(ErrorCode::invalid_model, "'{}' is {} and '{}' is {}, but they must have one type", node.inputs[*first],
           inputs[*first].element(), node.inputs[i], inputs[i].element());
    }
  }
}

std::vector<ir::Type> signature_types(const NodeDef& node, int opset, const ir::Exprs& inputs) {
  std::vector<ir::Type> types(node.outputs.size(), ir::Type{.kind = Kind::unknown});
  const pb::OpSchema* schema = find_schema(node, opset);
  for (std::size_t i = 0; schema != nullptr && i < types.size(); ++i) {
    const Parameter& parameter = parameter_at(schema->outputs(), i);
    std::vector<TypeDef> allowed = allowed_types(parameter);
    std::erase_if(allowed, [](const TypeDef& type) { return !type.unsupported.empty(); });
    const auto differs = [&](const TypeDef& type) { return type.kind != allowed[0].kind || type.optional; };
    if (allowed.empty() || std::ranges::any_of(allowed, differs)) continue;
    types[i].kind = allowed[0].kind;
    types[i].element = implied_element(*schema, parameter, inputs);
  }
  return types;
}

std::vector<TypeRule> type_rules(const NodeDef& node, int opset) {
  const pb::OpSchema* schema = find_schema(node, opset);
  if (schema == nullptr || (schema->inputs().empty() && !node.inputs.empty())) return {};
  std::vector<TypeRule> rules;
  for (std::size_t i = 0; i < node.inputs.size() + node.outputs.size(); ++i) {
    const Parameter& parameter = i < node.inputs.size() ? parameter_at(schema->inputs(), i)
                                                        : parameter_at(schema->outputs(), i - node.inputs.size());
    std::vector<TypeDef> allowed = allowed_types(parameter);
    std::erase_if(allowed, [](const TypeDef& type) { return !type.unsupported.empty(); });
    TypeRule& rule = rules.emplace_back();
    if (allowed.empty()) continue;
    rule.is_sequence = std::ranges::all_of(allowed, [](const TypeDef& type) { return type.kind == Kind::sequence; });
    rule.is_index = std::ranges::all_of(allowed, [](const TypeDef& type) {
      return type.element == DataType::int32 || type.element == DataType::int64;
    });
    const auto allows = [&](DataType element) { return std::ranges::count(allowed, element, &TypeDef::element) != 0; };
    for (const DataType element : {DataType::uint8, DataType::int64}) {
      if (allows(element) && !allows(DataType::float32)) rule.guess = element;
    }
    if (parameter.GetTypes().size() == 1) rule.element = allowed[0].element;
    // The schemas call a sequence S, and its items T.
    if (parameter.GetIsHomogeneous()) rule.group = parameter.GetTypeStr() == "S" ? "T" : parameter.GetTypeStr();
  }
  return rules;
}

Body standard_body(const std::string& domain, const std::string& name, int opset) {
  const pb::OpSchema* schema = pb::OpSchemaRegistry::Schema(name, opset, domain);
  if (schema != nullptr && schema->HasContextDependentFunction()) return Body::depends_on_types;
  return schema != nullptr && schema->HasFunction() ? Body::fixed : Body::none;
}

FunctionDef standard_function(const NodeDef& node, int opset, const ir::Exprs& inputs) {
  const pb::OpSchema& schema = *find_schema(node, opset);
  pb::FunctionProto proto;
  if (schema.HasContextDependentFunction()) {
    pb::NodeProto caller;
    write_node(node, caller);
    std::vector<pb::TypeProto> types(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]) write_type(declare_type(inputs[i].type()), types[i]);
    }
    bool built = false;
    try {
      built = schema.BuildContextDependentFunction(
          pb::FunctionBodyBuildContextImpl(caller, types), proto,
          nearest_version(schema.context_dependent_function_opset_versions(), opset));
    } catch (const std::runtime_error& error) {
      fail(ErrorCode::invalid_model, "{}", error.what());
    } catch (const std::logic_error& error) {
      fail(ErrorCode::invalid_model, "{}", error.what());
    }
    if (!built) fail(ErrorCode::unsupported, "the operator is not supported with these attributes and types");
  } else {
    proto = *schema.GetFunction(nearest_version(schema.function_opset_versions(), opset));
  }
  for (const auto& [name, attribute] : schema.attributes()) {
    if (attribute.default_value.has_name()) *proto.add_attribute_proto() = attribute.default_value;
  }
  return read_function(proto, "");
}

int first_opset(const std::string& domain, const std::string& name) {
  if (pb::OpSchemaRegistry::Schema(name, domain) == nullptr) return 0;
  for (int opset = 1; opset <= newest_opset(); ++opset) {
    if (pb::OpSchemaRegistry::Schema(name, opset, domain) != nullptr) return opset;
  }
  return 0;
}

std::vector<std::string> standard_operators() {
  std::set<std::string> names;
  for (const pb::OpSchema& schema : pb::OpSchemaRegistry::get_all_schemas()) {
    if (schema.domain().empty()) names.insert(schema.Name());
  }
  return {names.begin(), names.end()};
}

}  // namespace propfan::onnx
