// Arithmetic on small integer tensors whose elements are Dims. It makes the shape computations of exporters vanish.
#include <algorithm>

#include "core/dim_terms.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/float_sizes.h"
#include "ir/simplify.h"

namespace propfan::ir {
namespace {

using std::int64_t;
using std::size_t;

bool can_be_known(const Type& type) {
  const bool is_whole =
      type.element == DataType::int64 || type.element == DataType::int32 || type.element == DataType::boolean;
  return is_whole && has_few_elements(type);
}

Dim truncating_div(const Dim& a, const Dim& b) {
  // Exporters write a strided size as (size - kernel) / stride + 1. With a select, Reshape would have to allow for it
  // being -1, and no later size would cancel against it.
  if (b.is_constant() && b.constant() > 0) return max(floor_div(a, b), 0) + min(-floor_div(-a, b), 0);
  const Dim same_sign = equal(less(a, 0), less(b, 0));
  return select(same_sign, floor_div(a, b), -floor_div(-a, b));
}

/// A Dim cannot cancel a divisor that may be 0, since division by 0 gives 0.
Dim unless_zero(const Dim& divisor, const Dim& result) { return select(divisor, result, 0); }

/// Remainders cancel in a formula: ((3 n mod m) * 3) mod m is 9 n mod m. So its terms could overflow where the
/// model's own numbers stay small.
bool has_small_terms(const Dim& dividend) {
  constexpr int64_t most = 1 << 24;
  return std::ranges::all_of(DimAccess::terms_of(dividend), [](const Term& term) {
    return term.factors.empty() || (term.factors.size() <= 2 && term.coefficient <= most && term.coefficient >= -most);
  });
}

std::optional<Dim> apply(Scalar op, DataType type, const Dims& x) {
  const bool boolean = type == DataType::boolean;
  if ((op == Scalar::mod || op == Scalar::fmod) && !has_small_terms(x[0])) return std::nullopt;
  // clang-format off
  switch (op) {
    case Scalar::neg: return -x[0];
    case Scalar::abs: return max(x[0], -x[0]);
    case Scalar::relu: return max(x[0], 0);
    case Scalar::logical_not: return 1 - x[0];
    case Scalar::add: return x[0] + x[1];
    case Scalar::sub: return x[0] - x[1];
    case Scalar::mul: return x[0] * x[1];
    case Scalar::div: return unless_zero(x[1], truncating_div(x[0], x[1]));
    case Scalar::mod: return unless_zero(x[1], floor_mod(x[0], x[1]));
    case Scalar::fmod: return unless_zero(x[1], x[0] - truncating_div(x[0], x[1]) * x[1]);
    case Scalar::min: return min(x[0], x[1]);
    case Scalar::max: return max(x[0], x[1]);
    case Scalar::bit_and: return boolean ? std::optional(min(x[0], x[1])) : std::nullopt;
    case Scalar::bit_or: return boolean ? std::optional(max(x[0], x[1])) : std::nullopt;
    case Scalar::bit_xor: return boolean ? std::optional(1 - equal(x[0], x[1])) : std::nullopt;
    case Scalar::equal: return equal(x[0], x[1]);
    case Scalar::less: return less(x[0], x[1]);
    case Scalar::less_equal: return less_equal(x[0], x[1]);
    case Scalar::select: return select(x[0], x[1], x[2]);
    case Scalar::cast: return boolean ? 1 - equal(x[0], 0) : x[0];
    default: return std::nullopt;
  }
  // clang-format on
}

/// The place in a dense tensor of the element at `position`.
size_t place_of(const Shape& position, const Dims& shape) {
  int64_t place = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) place = (place * shape[axis].constant()) + position[axis];
  return static_cast<size_t>(place);
}

/// Computes the elements of a node's result, one at a time.
class Folder {
 public:
  Folder(const Proposal& node, std::vector<Dims> operands) : node_(node), operands_(std::move(operands)) {}

  [[nodiscard]] std::optional<Dims> all() const {
    const Shape shape = evaluate(node_.type.shape, {});
    Dims values;
    Shape position(shape.size());
    for (int64_t place = 0; place < element_count(shape); ++place) {
      const std::optional<Dim> value = node_.op == Op::Iota ? Dim(place) : at(position);
      if (!value) return std::nullopt;
      values.push_back(*value);
      for (size_t axis = shape.size(); axis-- > 0;) {
        if (++position[axis] < shape[axis]) break;
        position[axis] = 0;
      }
    }
    return values;
  }

 private:
  [[nodiscard]] std::optional<Dim> at(Shape position) const {
    const Attributes& attributes = node_.attributes;
    const size_t place = place_of(position, node_.type.shape);
    switch (node_.op) {
      case Op::Map:
        return map(place);
      case Op::Reshape:
        return operands_[0][place];
      case Op::Transpose: {
        Shape source = position;
        for (size_t i = 0; i < position.size(); ++i) {
          source[static_cast<size_t>(attributes.ints("permutation")[i])] = position[i];
        }
        return element(0, source);
      }
      case Op::Broadcast:
        for (size_t i = 0; i < position.size(); ++i) position[i] = node_.inputs[0].shape()[i] == 1 ? 0 : position[i];
        return element(0, position);
      case Op::Slice:
        if (!is_static(attributes.dims("starts"))) return std::nullopt;
        for (size_t i = 0; i < position.size(); ++i) {
          position[i] = attributes.dims("starts")[i].constant() + (position[i] * attributes.ints("steps")[i]);
        }
        return element(0, position);
      case Op::Concat:
        return concat(position);
      case Op::Gather:
        return gather(position);
      case Op::Reduce:
        return reduce();
      default:
        return std::nullopt;
    }
  }

  [[nodiscard]] const Dim& element(size_t input, const Shape& position) const {
    return operands_[input].at(place_of(position, node_.inputs[input].shape()));
  }

  [[nodiscard]] std::optional<Dim> map(size_t place) const {
    Dims values;
    for (const Dims& operand : operands_) values.push_back(operand[place]);
    const std::optional<Scalar> op = find_scalar(node_.attributes.text("op"));
    return op ? apply(*op, node_.type.element, values) : std::nullopt;
  }

  [[nodiscard]] Dim concat(Shape position) const {
    const int64_t axis = node_.attributes.integer("axis");
    int64_t& along = position[static_cast<size_t>(axis)];
    size_t part = 0;
    while (along >= node_.inputs[part].dim(axis).constant()) along -= node_.inputs[part++].dim(axis).constant();
    return element(part, position);
  }

  [[nodiscard]] std::optional<Dim> gather(Shape position) const {
    const int64_t axis = node_.attributes.integer("axis");
    const auto first = position.begin() + axis;
    const auto last = first + node_.inputs[1].rank();
    const Dim index = element(1, Shape(first, last));
    const int64_t size = node_.inputs[0].dim(axis).constant();
    if (!index.is_constant() || index.constant() < -size || index.constant() >= size) return std::nullopt;
    position.insert(position.erase(first, last), (index.constant() + size) % size);
    return element(0, position);
  }

  [[nodiscard]] std::optional<Dim> reduce() const {
    const std::optional<Scalar> op = find_scalar(node_.attributes.text("op"));
    const Dims& values = operands_[0];
    if (!op || values.empty() || product(node_.type.shape) != 1) return std::nullopt;
    std::optional<Dim> total = values[0];
    for (size_t i = 1; i < values.size() && total; ++i) total = apply(*op, node_.type.element, {*total, values[i]});
    return total;
  }

  const Proposal& node_;
  std::vector<Dims> operands_;
};

Dims read_at_run_time(Expr x, bool may_be_negative) {
  Graph& graph = x.graph();
  const int64_t count = product(x.shape()).constant();
  if (count > 4096) fail(ErrorCode::unsupported, "{} values are too many to be sizes", count);
  // Reading a value once spares a synchronisation, and shows that the sizes are equal.
  for (int symbol = 0; symbol < graph.symbol_count(); ++symbol) {
    const Node* reader = graph.definer(symbol);
    if (reader != nullptr && reader->op == Op::ReadDims && reader->inputs[0] == x) {
      return reader->attributes.dims("symbols");
    }
  }
  Dims symbols;
  for (int64_t i = 0; i < count; ++i) symbols.push_back(graph.new_symbol(may_be_negative));
  if (count > 0) graph.add_typed(Op::ReadDims, {x}, Attributes().set_dims("symbols", symbols), {});
  return symbols;
}

}  // namespace

std::optional<Dims> known_values(Expr x) {
  if (x.is(Op::Dims)) return x->attributes.dims("values");
  if (!x.is(Op::Constant) || !can_be_known(x.type())) return std::nullopt;
  return to_dims(to_integers(x->attributes.tensor("value")));
}

bool is_always_true(Expr condition) {
  return !condition || (condition.type().is_tensor() && known_values(condition) == Dims{1});
}

Expr fold_known_values(const Proposal& node) {
  if (!can_be_known(node.type) || node.op == Op::Constant) return {};
  const Shape shape = evaluate(node.type.shape, {});
  if (node.op == Op::Dims) {
    const Dims& values = node.attributes.dims("values");
    if (!is_static(values)) return {};
    return constant(node.graph, make_integers(node.type.element, shape, evaluate(values, {})));
  }
  std::vector<Dims> operands;
  for (const Expr& input : node.inputs) {
    std::optional<Dims> values = known_values(input);
    if (!values) return {};
    operands.push_back(std::move(*values));
  }
  const std::optional<Dims> values = Folder(node, std::move(operands)).all();
  return values ? dims_tensor(node.graph, *values, node.type.element, shape) : Expr{};
}

bool has_few_elements(const Type& type) {
  const auto is_small = [](const Dim& size) { return size.is_constant() && size.upper() <= most_known_values; };
  return type.is_tensor() && type.shape.size() <= 8 && std::ranges::all_of(type.shape, is_small) &&
         is_small(product(type.shape));
}

std::optional<Dim> apply_to_dims(Scalar op, DataType type, const Dims& operands) { return apply(op, type, operands); }

std::optional<Dims> move_values(const Node& node, std::vector<Dims> operands) {
  const Proposal same{*node.graph, node.op, node.inputs, node.attributes, node.type()};
  return Folder(same, std::move(operands)).all();
}

Dims read_dims(Expr x, bool may_be_negative) {
  if (std::optional<Dims> values = known_values(x)) return *values;
  if (!x.type().is_tensor() || !is_static(x.shape()) || !accepts(Scalar::bit_and, x.element())) {
    fail(ErrorCode::invalid_model, "expected integers of a fixed shape, but got {}", to_string(x.type()));
  }
  if (x.is(Op::Constant)) return to_dims(to_integers(x->attributes.tensor("value")));
  Dims sizes = read_at_run_time(x, may_be_negative);
  // A specialised program assumes that the formulas are exact, and then reads nothing.
  const std::vector<std::optional<Formula>> formulas = trace_formulas(x);
  for (size_t i = 0; i < formulas.size(); ++i) {
    if (const std::optional<Formula>& formula = formulas[i])
      sizes[i] = select(formula->is_exact, formula->value, sizes[i]);
  }
  return sizes;
}

}  // namespace propfan::ir
