// A lowering's view of its node's inputs and attributes.
#include <algorithm>

#include "core/hash.h"
#include "eval/evaluate.h"
#include "onnx/lowering.h"
#include "onnx/scope.h"

namespace propfan::onnx {
namespace {

/// Null if the attribute is missing.
template <class T>
const T* find_as(Call& call, std::string_view name, const char* kind) {
  const AttributeDef* attribute = call.attribute(name);
  if (attribute == nullptr) return nullptr;
  const T* value = std::get_if<T>(&attribute->value);
  if (value == nullptr) reject(ErrorCode::invalid_model, "attribute '{}' must be {}", name, kind);
  return value;
}

template <class T>
T get(Call& call, std::string_view name, const char* kind, std::optional<T> fallback = std::nullopt) {
  if (const T* value = find_as<T>(call, name, kind)) return *value;
  if (!fallback) invalid("attribute '{}' is required", name);
  return std::move(*fallback);
}

void check_single(const Call& call, std::size_t index, std::int64_t count) {
  if (count != 1) invalid("input {} ('{}') must have one element, but has {}", index, call.node().inputs[index], count);
}

}  // namespace

Call::Call(Scope& scope, const NodeDef& node, int opset, Exprs inputs)
    : scope_(scope), node_(node), opset_(opset), inputs_(std::move(inputs)), read_(node.attributes.size()) {}

ir::Graph& Call::graph() const { return scope_.graph(); }

const std::string& Call::op_type() const { return node_.op_type; }

std::size_t Call::output_count() const { return node_.outputs.size(); }

bool Call::has_output(std::size_t index) const { return index < output_count() && !node_.outputs[index].empty(); }

Expr Call::input(std::size_t index) const {
  const Expr x = value(index);
  if (!x) invalid("input {} is required", index);
  if (x.type().kind == ir::Type::Kind::sequence) {
    invalid("input {} ('{}') must be a tensor, but is a sequence", index, node_.inputs[index]);
  }
  if (!x.type().is_tensor()) throw Defer{Defer::Need::type, index};
  return x;
}

Expr Call::input(std::size_t index, int rank) const {
  const Expr x = input(index);
  if (x.rank() != rank) {
    invalid("input {} ('{}') must have rank {}, but has rank {}", index, node_.inputs[index], rank, x.rank());
  }
  return x;
}

Expr Call::optional_input(std::size_t index) const { return has_input(index) ? input(index) : Expr{}; }

Expr Call::scalar_input(std::size_t index) const {
  const Expr x = input(index);
  const Dim count = product(x.shape());
  require(equal(count, 1), "input {} must have one element, but has {}", {static_cast<std::int64_t>(index), count});
  return reshape(x, {});
}

Exprs Call::inputs() const {
  Exprs all;
  for (std::size_t i = 0; i < input_count(); ++i) all.push_back(input(i));
  return all;
}

Dims Call::dims(std::size_t index, bool may_be_negative) const {
  constexpr std::int64_t kMostSizes = 1 << 16;
  const Expr x = input(index);
  if (!is_integer(x.element()) && x.element() != DataType::boolean) {
    invalid("input {} ('{}') must hold integers, but is {}", index, node_.inputs[index], x.element());
  }
  if (const std::int64_t count = element_count(static_shape(index)); count > kMostSizes) {
    unsupported("input {} ('{}') holds {} sizes; the limit is {}", index, node_.inputs[index], count, kMostSizes);
  }
  if (auto known = known_values(x)) return std::move(*known);
  if (const auto tensor = eval::constant_value(x)) return to_dims(to_integers(*tensor));
  return read_dims(x, may_be_negative);
}

Dim Call::dim(std::size_t index, bool may_be_negative) const {
  const Dims values = dims(index, may_be_negative);
  check_single(*this, index, std::ssize(values));
  return values[0];
}

Tensor Call::static_tensor(std::size_t index) const {
  const Expr x = input(index);
  if (is_static(x.shape()) && product(x.shape()) == Dim(0)) return {x.element(), static_shape(index)};
  if (auto tensor = eval::constant_value(x)) return std::move(*tensor);
  throw Defer{Defer::Need::value, index};
}

Ints Call::static_ints(std::size_t index) const { return to_integers(static_tensor(index)); }

std::int64_t Call::static_int(std::size_t index) const {
  const Tensor tensor = static_tensor(index);
  check_single(*this, index, tensor.size());
  return to_integers(tensor)[0];
}

Shape Call::static_shape(std::size_t index) const {
  const Dims& shape = input(index).shape();
  if (!is_static(shape)) throw Defer{Defer::Need::shape, index};
  return evaluate(shape, {});
}

std::int64_t Call::static_size(std::size_t index, std::int64_t axis) const {
  const Expr x = input(index);
  const Dim& size = x.dim(ir::normalise_axis(axis, x.rank()));
  if (!size.is_constant()) throw Defer{Defer::Need::shape, index};
  return size.constant();
}

std::optional<Ints> Call::static_ints_or_attribute(std::size_t index, std::string_view name) {
  if (has(name)) return ints(name);
  if (has_input(index)) return static_ints(index);
  return std::nullopt;
}

bool Call::has(std::string_view name) const { return node_.find(name) != nullptr; }

const AttributeDef* Call::attribute(std::string_view name) {
  const AttributeDef* found = node_.find(name);
  if (found != nullptr) read_[found - node_.attributes.data()] = true;
  return found;
}

std::int64_t Call::integer(std::string_view name, std::optional<std::int64_t> fallback) {
  return get(*this, name, "an integer", fallback);
}

bool Call::flag(std::string_view name, bool fallback) {
  // Other engines disagree on what other numbers mean.
  const std::int64_t number = integer(name, fallback ? 1 : 0);
  if (number != 0 && number != 1)
    reject(ErrorCode::invalid_model, "attribute '{}' must be 0 or 1, but is {}", name, number);
  return number == 1;
}

double Call::real(std::string_view name, std::optional<double> fallback) {
  // Attributes are float32, and so are the defaults that the specification gives for them.
  if (fallback) fallback = static_cast<float>(*fallback);
  return get(*this, name, "a float", fallback);
}

std::string Call::text(std::string_view name, std::optional<std::string_view> fallback) {
  return get<std::string>(*this, name, "a string", std::optional<std::string>(fallback));
}

std::string Call::choice(std::string_view name, std::initializer_list<std::string_view> choices) {
  std::string given = text(name, *choices.begin());
  if (std::ranges::find(choices, given) == choices.end()) {
    reject(ErrorCode::invalid_model, "attribute '{}' is '{}', but must be one of: {}", name, given,
           join(std::vector<std::string>(choices.begin(), choices.end())));
  }
  return given;
}

Ints Call::ints(std::string_view name) { return get<Ints>(*this, name, "a list of integers"); }

Ints Call::ints(std::string_view name, Ints fallback) { return has(name) ? ints(name) : std::move(fallback); }

std::vector<double> Call::reals(std::string_view name) {
  return get<std::vector<double>>(*this, name, "a list of floats", std::vector<double>{});
}

std::vector<std::string> Call::texts(std::string_view name) {
  return get<std::vector<std::string>>(*this, name, "a list of strings", std::vector<std::string>{});
}

Tensor Call::tensor(std::string_view name) { return get<Tensor>(*this, name, "a tensor"); }

const GraphDef& Call::subgraph(std::string_view name) { return *get<GraphDefPtr>(*this, name, "a graph"); }

DataType Call::data_type(std::string_view name, std::optional<DataType> fallback) {
  if (fallback && !has(name)) return *fallback;
  const std::int64_t number = integer(name);
  if (number == 0 && fallback) return *fallback;
  if (number == 0 || !is_data_type(number)) {
    unsupported("attribute '{}' names element type number {}, which is not supported", name, number);
  }
  return static_cast<DataType>(number);
}

ir::Type Call::type(std::string_view name) {
  const auto declared = get<TypeDef>(*this, name, "a type");
  if (!declared.unsupported.empty()) unsupported("{} is not supported", declared.unsupported);
  const auto kind = declared.kind == ir::Type::Kind::tensor ? ir::Type::Kind::unranked : declared.kind;
  return {.element = declared.element, .kind = kind, .optional = declared.optional};
}

int Call::axis(std::string_view name, std::optional<std::int64_t> fallback, int rank) {
  return ir::normalise_axis(integer(name, fallback), rank);
}

void Call::ignore(std::string_view name) { attribute(name); }

void Call::require(const Dim& condition, std::string_view message, Dims arguments) const {
  graph().require(condition, message, std::move(arguments));
}

std::int64_t Call::random_stream(std::optional<double> seed) const {
  // Taken in any case, so that a seed on one node leaves the others' streams as they are.
  const std::int64_t unique = scope_.import().next_stream();
  return seed ? ~static_cast<std::int64_t>(hash_combine(0, std::bit_cast<std::uint64_t>(*seed)) >> 2U) : unique;
}

void Call::check_attributes_read() const {
  for (std::size_t i = 0; i < read_.size(); ++i) {
    // Before opset 6, consumed_inputs was a hint about reusing memory.
    const std::string& name = node_.attributes[i].name;
    if (!read_[i] && name != "consumed_inputs") unsupported("attribute '{}' is not supported", name);
  }
}

}  // namespace propfan::onnx
