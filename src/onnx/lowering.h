// What a lowering sees of an ONNX node, and how it is registered. A file in ops/ holds one family:
//
//   Expr leaky_relu(Call& call) {
//     const Expr x = call.input(0);
//     return select(x < 0, x * call.real("alpha", 0.01), x);
//   }
//   const Family family("Activations", [](Registry& registry) { registry.add("LeakyRelu", 6, leaky_relu); });
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/types.h"
#include "ir/build.h"

namespace propfan::onnx {

using ir::Expr;
using ir::Exprs;
using ir::Ints;
using ir::Scalar;

struct AttributeDef;
struct GraphDef;
struct NodeDef;
class Scope;

/// The node is against the specification. The importer adds the node's name and operator to the message.
template <class... Args>
[[noreturn]] void invalid(fmt::format_string<Args...> pattern, Args&&... arguments) {
  fail_with(ErrorCode::invalid_model, pattern.get(), fmt::make_format_args(arguments...));
}

/// The node is valid, but Propfan cannot run it.
template <class... Args>
[[noreturn]] void unsupported(fmt::format_string<Args...> pattern, Args&&... arguments) {
  fail_with(ErrorCode::unsupported, pattern.get(), fmt::make_format_args(arguments...));
}

/// A fault that the node has whatever the types and sizes of its inputs turn out to be.
struct NodeFault : Error {
  using Error::Error;
};

template <class... Args>
[[noreturn]] void reject(ErrorCode code, fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw NodeFault(code, format_arguments(pattern.get(), fmt::make_format_args(arguments...)));
}

/// Thrown by Call when a lowering asks for something that shows only at run time. The importer then makes a Deferred
/// node, and the lowering runs again when it is known. Lowerings never catch it.
struct Defer {
  enum class Need : std::uint8_t { type, shape, value };
  Need need = Need::type;
  std::size_t input = 0;
};

/// One node being lowered. Before the lowering runs, the number of inputs and their element types have been checked
/// against libonnx's schema, if it has one. Ranks and sizes have not.
class Call {
 public:
  Call(Scope& scope, const NodeDef& node, int opset, Exprs inputs);

  [[nodiscard]] ir::Graph& graph() const;
  [[nodiscard]] const std::string& op_type() const;
  /// The version of the node's domain that the model imports.
  [[nodiscard]] int opset() const { return opset_; }

  // Inputs. The counts include those left empty.
  [[nodiscard]] std::size_t input_count() const { return inputs_.size(); }
  [[nodiscard]] std::size_t output_count() const;
  [[nodiscard]] bool has_input(std::size_t index) const { return static_cast<bool>(value(index)); }
  [[nodiscard]] bool has_output(std::size_t index) const;
  /// A tensor of known element type and rank; defers if they are not known.
  [[nodiscard]] Expr input(std::size_t index) const;
  /// The same, and invalid unless it has that rank.
  [[nodiscard]] Expr input(std::size_t index, int rank) const;
  /// The same, or null.
  [[nodiscard]] Expr optional_input(std::size_t index) const;
  /// An input with one element, as rank 0.
  [[nodiscard]] Expr scalar_input(std::size_t index) const;
  [[nodiscard]] Exprs inputs() const;
  /// An input of any kind (sequence, optional, unranked), or null. Never defers.
  [[nodiscard]] Expr value(std::size_t index) const { return index < inputs_.size() ? inputs_[index] : Expr{}; }
  [[nodiscard]] const Exprs& values() const { return inputs_; }

  /// The elements of an integer input, symbolic where they follow from shapes, else read at run time. Prefer it to the
  /// static ones for sizes, counts and offsets, since a new value then needs no new program.
  [[nodiscard]] Dims dims(std::size_t index, bool may_be_negative = true) const;
  /// The same, for an input with one element.
  [[nodiscard]] Dim dim(std::size_t index, bool may_be_negative = true) const;

  // These defer unless the answer follows from constants.
  [[nodiscard]] Tensor static_tensor(std::size_t index) const;
  [[nodiscard]] Ints static_ints(std::size_t index) const;
  [[nodiscard]] std::int64_t static_int(std::size_t index) const;
  [[nodiscard]] Shape static_shape(std::size_t index) const;
  [[nodiscard]] std::int64_t static_size(std::size_t index, std::int64_t axis) const;
  /// For a list that later opsets moved from an attribute to an input: whichever is there.
  std::optional<Ints> static_ints_or_attribute(std::size_t index, std::string_view name);

  // Attributes. One without a fallback is required. One that the lowering never reads makes the node unsupported.
  [[nodiscard]] bool has(std::string_view name) const;
  std::int64_t integer(std::string_view name, std::optional<std::int64_t> fallback = std::nullopt);
  bool flag(std::string_view name, bool fallback = false);
  double real(std::string_view name, std::optional<double> fallback = std::nullopt);
  std::string text(std::string_view name, std::optional<std::string_view> fallback = std::nullopt);
  /// A text that must be among `choices`; the first is the default.
  std::string choice(std::string_view name, std::initializer_list<std::string_view> choices);
  Ints ints(std::string_view name);
  Ints ints(std::string_view name, Ints fallback);
  /// These two are empty if the attribute is missing.
  std::vector<double> reals(std::string_view name);
  std::vector<std::string> texts(std::string_view name);
  /// Dense or sparse.
  Tensor tensor(std::string_view name);
  const GraphDef& subgraph(std::string_view name);
  DataType data_type(std::string_view name, std::optional<DataType> fallback = std::nullopt);
  /// A TypeProto attribute's kind, element type and `optional`; a tensor is given as unranked.
  ir::Type type(std::string_view name);
  /// In [0, rank).
  int axis(std::string_view name, std::optional<std::int64_t> fallback, int rank);
  /// For an attribute that has no bearing on the result.
  void ignore(std::string_view name);

  /// A condition on sizes, checked now if it is constant and else when the sizes are known. Each "{}" in the message
  /// stands for the next of `arguments`.
  void require(const Dim& condition, std::string_view message, Dims arguments = {}) const;
  /// A number for ir::random: a negative one that follows from `seed`, or one that no other node of the model gets.
  [[nodiscard]] std::int64_t random_stream(std::optional<double> seed) const;

  // For the importer and for control flow.
  [[nodiscard]] Scope& scope() const { return scope_; }
  [[nodiscard]] const NodeDef& node() const { return node_; }
  /// Marks it read. Null if it is missing.
  const AttributeDef* attribute(std::string_view name);
  void check_attributes_read() const;

 private:
  Scope& scope_;
  const NodeDef& node_;
  int opset_;
  Exprs inputs_;
  std::vector<bool> read_;
};

/// A lowering may return more values than the node has outputs, and null for an output that the node leaves empty.
struct Operator {
  std::string domain;
  std::string name;
  std::string family;
  int since = 1;  // it serves this opset and later ones, until another entry of the same name takes over
  Expr (*lower_one)(Call&) = nullptr;
  Exprs (*lower_many)(Call&) = nullptr;
  std::string note = {};  // a limit, or "runs on the host", for docs/operators.md

  Exprs lower(Call& call) const { return lower_one != nullptr ? Exprs{lower_one(call)} : lower_many(call); }
};

class Registry {
 public:
  /// `name` is "Relu", or "com.microsoft.Gelu" for another domain. Set `note` on the result at once, if at all.
  Operator& add(std::string_view name, int since, Expr (*lower)(Call&));
  Operator& add(std::string_view name, int since, Exprs (*lower)(Call&));

  /// Null if there is none; the importer then tries libonnx's function body.
  static const Operator* find(std::string_view domain, std::string_view name, int opset);
  /// Sorted by domain, name and opset.
  static const std::vector<Operator>& all();

 private:
  std::vector<Operator> operators_;
  std::string family_;
};

/// Define one at namespace scope; nothing else need list it.
struct Family {
  Family(const char* title, void (*fill)(Registry&)) noexcept;

  const char* title;
  void (*fill)(Registry&);
  const Family* next;
};

}  // namespace propfan::onnx
