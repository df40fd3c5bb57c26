// Graphs and requirements as text.
#include <algorithm>

#include "core/dim_text.h"
#include "core/types.h"
#include "ir/graph.h"
#include "ir/product.h"

namespace propfan::ir {
namespace {

std::string name_of(Expr value) {
  if (!value) return "_";
  return value->types.size() == 1 ? text("%{}", value->id) : text("%{}.{}", value->id, value.index);
}

std::string attribute_text(const Attribute& value) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&value)) return text("{}", *real);
  if (const auto* ints = std::get_if<Ints>(&value)) return to_string(to_dims(*ints));
  if (const auto* dims = std::get_if<Dims>(&value)) return to_string(*dims);
  if (const auto* string = std::get_if<std::string>(&value)) {
    const bool is_word = std::ranges::all_of(*string, [](unsigned char c) { return c == '_' || std::isalnum(c) != 0; });
    return is_word && string->size() <= 40 ? *string : text("({} bytes)", string->size());
  }
  const auto& tensor = std::get<Tensor>(value);
  if (tensor.size() > 8 || tensor.type() == DataType::string) return "...";
  if (!is_float(tensor.type())) return to_string(to_dims(to_integers(tensor)));
  std::vector<std::string> numbers;
  for (const double number : to_doubles(tensor)) numbers.push_back(text("{:.7g}", number));
  return text("[{}]", join(numbers));
}

void print(const Graph& graph, const std::string& indent, std::string& out) {
  DimWriter sizes(DimWriter::Style::brief);
  const auto define = [&](const Dims& dims) {
    const std::size_t before = sizes.definitions().size();
    for (const Dim& dim : dims) sizes.write(dim);
    for (const std::string& line : std::span(sizes.definitions()).subspan(before)) out += indent + line + '\n';
  };
  for (const Node* node : graph.nodes()) {
    for (const auto& [name, value] : node->attributes.items()) {
      if (const auto* dims = std::get_if<Dims>(&value)) define(*dims);
    }
    for (const Type& type : node->types) define(type.shape);
    out += indent + to_string(*node) + '\n';
    for (const GraphPtr& inner : node->graphs) print(*inner, indent + "    ", out);
  }
  for (const Requirement& requirement : graph.requirements()) {
    define({requirement.condition});
    out += text("{}require {}\n", indent, brief(requirement.condition));
  }
  std::vector<std::string> outputs;
  for (const Port& port : graph.outputs()) outputs.push_back(name_of(port.value));
  out += text("{}return {}\n", indent, join(outputs));
}

}  // namespace

std::string Requirement::explain(SymbolValues values) const {
  std::string result = message;
  std::size_t place = 0;
  for (const Dim& argument : arguments) {
    place = result.find("{}", place);
    if (place == std::string::npos) break;
    result.replace(place, 2, brief(values.empty() ? argument : argument.evaluate(values)));
  }
  return result;
}

std::string to_string(const Type& type) {
  std::string result = text("{}{}", type.element, type.kind == Type::Kind::tensor ? to_string(type.shape) : "[*]");
  if (type.kind == Type::Kind::sequence) result = text("sequence<{}>", type.element);
  if (type.kind == Type::Kind::unknown) result = "unknown";
  return type.optional ? text("optional<{}>", result) : result;
}

std::string to_string(const Node& node) {
  std::vector<std::string> inputs;
  for (const Expr& input : node.inputs) inputs.push_back(name_of(input));
  std::string line = text("%{} = {}({})", node.id, to_string(node.op), join(inputs));
  for (const auto& [name, value] : node.attributes.items()) {
    // The result's type shows these.
    if (name != "shape" && name != "type") line += text(" {}={}", name, attribute_text(value));
  }
  std::vector<std::string> types;
  for (const Type& type : node.types) types.push_back(to_string(type));
  return types.empty() ? line : text("{} : {}", line, join(types));
}

std::string to_string(const Graph& graph) {
  std::string out;
  print(graph, "", out);
  return out;
}

std::string describe(const Node& node) {
  const Op op = node.op == Op::Product ? core_of(node)->op : node.op;
  std::string kind = op == Op::Custom && node.attributes.has("name") ? node.attributes.text("name") : to_string(op);
  if (node.sources.empty()) return kind;
  if (node.sources.size() == 1) return text("{} (node '{}')", kind, node.sources[0]);
  return text("{} (nodes '{}' to '{}')", kind, node.sources.front(), node.sources.back());
}

}  // namespace propfan::ir
