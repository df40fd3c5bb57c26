// An ONNX model as plain structures, so that only the reader and the writer need protobuf.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"

namespace propfan::onnx {

/// A type as the file declares it. A tensor without a shape is `unranked`.
struct TypeDef {
  ir::Type::Kind kind = ir::Type::Kind::unknown;
  DataType element = DataType::undefined;
  bool optional = false;
  Shape shape = {};                         // -1 for a dynamic size
  std::vector<std::string> dim_names = {};  // per axis
  std::string unsupported = {};             // what it is, if Propfan has no such type: "a map"
  std::string proto = {};                   // such a type's TypeProto
};

struct ValueDef {
  std::string name;
  TypeDef type = {};
};

struct GraphDef;
using GraphDefPtr = std::shared_ptr<const GraphDef>;

struct AttributeDef {
  /// In a function's body: the name of the caller's attribute that stands here, and ONNX's number for its kind.
  struct Reference {
    std::string name;
    int kind = 0;
  };
  /// A list of tensors, graphs or types, which no operator reads, as its AttributeProto.
  struct Opaque {
    std::string bytes;
  };

  std::string name;
  std::variant<std::int64_t, double, std::string, ir::Ints, std::vector<double>, std::vector<std::string>, Tensor,
               GraphDefPtr, TypeDef, Reference, Opaque>
      value;
};

struct NodeDef {
  std::string name;
  std::string op_type;
  std::string domain;  // empty for ONNX's own
  std::string overload;
  std::vector<std::string> inputs;  // an empty name is an input left out
  std::vector<std::string> outputs;
  std::vector<AttributeDef> attributes;
  std::size_t index = 0;  // its place in the file's graph, before sorting

  /// Its name, or "#index" if it has none.
  [[nodiscard]] std::string label() const;
  /// "Relu" or "com.microsoft.Gelu".
  [[nodiscard]] std::string qualified_type() const;
  [[nodiscard]] const AttributeDef* find(std::string_view attribute) const;
  [[nodiscard]] bool has_subgraphs() const;
  /// The tensors from outside that its subgraphs read.
  [[nodiscard]] std::vector<std::string> captures() const;
  /// Its inputs and captures, each once.
  [[nodiscard]] std::vector<std::string> reads() const;
};

struct Initializer {
  std::string name;
  Tensor tensor;
};

struct GraphDef {
  std::string name;
  std::vector<ValueDef> inputs;  // without those that have an initializer
  std::vector<ValueDef> outputs;
  std::vector<ValueDef> value_info;
  std::vector<Initializer> initializers;
  std::vector<ValueDef> defaulted;    // the inputs that have an initializer
  std::vector<NodeDef> nodes;         // in an order in which they can run
  std::vector<std::string> captures;  // the names that it reads and does not define

  /// Sorts the nodes and finds the captures. Throws on a cycle or a name that is defined twice.
  void link();
  /// Moves those of `defaulted` that are among `names` to the end of the inputs, and gives up their initializers.
  std::map<std::string, Tensor> release_defaults(const std::set<std::string>& names);
};

/// By domain.
using Opsets = std::map<std::string, int>;

struct FunctionDef {
  std::string name;
  std::string domain;
  std::string overload;
  GraphDef body;
  std::vector<std::string> attribute_names;  // those without a default
  std::vector<AttributeDef> defaults;
  Opsets opsets;

  /// The body with each reference replaced by the caller's attribute or the default, or dropped if there is neither.
  [[nodiscard]] GraphDef instantiate(const NodeDef& caller) const;
};

struct ModelDef {
  std::int64_t ir_version = 0;
  GraphDef graph;
  Opsets opsets;
  std::vector<FunctionDef> functions;
};

enum class Parts : std::uint8_t { all, ports };

/// `label` names the model in messages. With Parts::ports, only the graph's inputs and outputs are filled.
ModelDef read_model(std::span<const std::byte> bytes, const std::string& external_data_dir, const std::string& label,
                    Parts parts = Parts::all);
/// With all weights inside, so at most 2 GB.
std::string write_model(const ModelDef& model);

/// Each dynamic size is a fresh symbol of `graph`.
ir::Type make_type(ir::Graph& graph, const TypeDef& declared);
TypeDef declare_type(const ir::Type& type);

}  // namespace propfan::onnx
