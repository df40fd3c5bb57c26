// Writes a product's terms as a graph, and finds them there again.
#include "ir/product.h"

#include <algorithm>
#include <array>

#include "core/types.h"
#include "ir/body.h"
#include "ir/build.h"
#include "ir/scalar_ops.h"

namespace propfan::ir {
namespace {

using Operand = std::pair<Expr ProductTerms::*, std::size_t>;
/// In the order of their places.
constexpr std::array operands = {Operand{&ProductTerms::bias, ProductInput::bias},
                                 Operand{&ProductTerms::residual, ProductInput::residual},
                                 Operand{&ProductTerms::scale, ProductInput::scale},
                                 Operand{&ProductTerms::zero, ProductInput::zero},
                                 Operand{&ProductTerms::weight_zeros, ProductInput::weight_zeros},
                                 Operand{&ProductTerms::offsets, ProductInput::offsets}};

/// A Map that nothing simplifies or reorders, so that it is found as it was written.
Expr step(Scalar op, Expr x, Expr operand = {}) {
  const Exprs inputs = operand ? Exprs{x, operand} : Exprs{x};
  return x.graph().add(Op::Map, inputs, Attributes().set_text("op", to_string(op))).result();
}

/// `operand` is one number, one for each column, or null for no step.
Expr step_by(Scalar op, Expr x, Expr operand) { return operand ? step(op, x, broadcast_to(operand, x.shape())) : x; }

Expr step_by(Scalar op, Expr x, double number, double neutral) {
  return number == neutral ? x : step_by(op, x, scalar_like(x, number));
}

Expr write_core(Op op, Expr a, Expr weights, const Attributes& attributes, const ProductTerms& terms) {
  if (terms.zero) {
    Dims by_column(weights.rank(), 1);
    (op == Op::Conv ? by_column.front() : by_column.back()) = terms.weight_zeros.dim(0);
    a = cast(a, DataType::int32) - cast(terms.zero, DataType::int32);
    weights = cast(weights, DataType::int32) - reshape(terms.weight_zeros, by_column);
  }
  return a.graph().add(op, {a, weights}, attributes).result();
}

Expr saturate(Expr x, DataType type) {
  const double lowest = type == DataType::int8 ? -128 : 0;
  return step_by(Scalar::min, step_by(Scalar::max, x, scalar_like(x, lowest)), scalar_like(x, lowest + 255));
}

/// It ends with a cast even to float32, which sets it apart from the rest.
Expr write_encoding(Expr x, const ProductTerms& terms) {
  x = step_by(Scalar::mul, x, terms.result_factor, 1);
  if (is_integer(terms.type))
    x = saturate(step_by(Scalar::add, step(Scalar::round, x), terms.result_zero, 0), terms.type);
  const Attributes to_type = Attributes().set_text("op", "cast").set_type("type", terms.type).set_int("saturate", 1);
  return x.graph().add(Op::Map, {x}, to_type).result();
}

Expr write_epilogue(Expr x, const ProductTerms& terms) {
  x = step_by(Scalar::add, x, terms.offsets);
  if (terms.scale) x = step_by(Scalar::mul, cast(x, DataType::float32), terms.scale);
  x = step_by(Scalar::add, x, terms.bias);
  if (terms.code_scale != 0) {
    x = step_by(Scalar::mul, saturate(step(Scalar::round, x), DataType::int8), scalar_like(x, terms.code_scale));
    x = step_by(Scalar::add, x, scalar_like(x, terms.code_shift));
  }
  if (terms.residual) {
    x = step(Scalar::add, x, step_by(Scalar::mul, cast(terms.residual, x.element()), terms.residual_scale, 1));
  }
  if (terms.activation) x = step(*terms.activation, x);
  return terms.scale ? write_encoding(x, terms) : x;
}

/// Follows the only readers of a core's result, for as long as they are what `write_epilogue` makes.
class TermReader {
 public:
  TermReader(const Node& node, const Node& core) : node_(node), uses_(*core.graph), value_(core.result()) {}

  [[nodiscard]] Expr value() const { return value_; }

  ProductTerms read() {
    ProductTerms terms;
    if (is_integer_product(node_)) {
      terms.zero = node_.input(ProductInput::zero);
      terms.weight_zeros = node_.input(ProductInput::weight_zeros);
      terms.offsets = take_input(Scalar::add, ProductInput::offsets);
      take(Scalar::cast);
    }
    terms.scale = take_input(Scalar::mul, ProductInput::scale);
    terms.bias = take_input(Scalar::add, ProductInput::bias);
    if (terms.scale) read_code(terms);
    terms.residual = take_input(Scalar::add, ProductInput::residual);
    if (terms.residual && value_->input(1).is(Scalar::mul)) terms.residual_scale = number_in(value_->input(1));
    if (is_product_activation(next())) {
      value_ = next();
      terms.activation = value_->scalar;
    }
    if (terms.scale) read_encoding(terms);
    return terms;
  }

 private:
  static float number_in(Expr map) { return static_cast<float>(uniform_value(map->input(1)).value_or(0)); }

  [[nodiscard]] Expr next() const {
    const std::vector<const Node*>& readers = uses_.readers(*value_.node);
    return readers.size() == 1 ? readers[0]->result() : Expr{};
  }

  bool take(Scalar op) {
    const bool fits = next().is(op);
    if (fits) value_ = next();
    return fits;
  }

  Expr take_input(Scalar op, std::size_t place) {
    Expr source = next().is(op) ? next()->input(1) : Expr{};
    while (source && !source.is(Op::Input)) source = source->input(0);
    if (!source || input_index(*source.node) != place) return {};
    value_ = next();
    return node_.input(place);
  }

  /// The result's own rounding starts alike, but a cast follows it.
  void read_code(ProductTerms& terms) {
    const Expr start = value_;
    if (take(Scalar::round) && take(Scalar::max) && take(Scalar::min) && take(Scalar::mul)) {
      terms.code_scale = number_in(value_);
      PROPFAN_ASSERT(take(Scalar::add));
      terms.code_shift = number_in(value_);
    } else {
      value_ = start;
    }
  }

  void read_encoding(ProductTerms& terms) {
    if (take(Scalar::mul)) terms.result_factor = number_in(value_);
    if (take(Scalar::round)) {
      if (take(Scalar::add)) terms.result_zero = number_in(value_);
      PROPFAN_ASSERT(take(Scalar::max) && take(Scalar::min));
    }
    PROPFAN_ASSERT(take(Scalar::cast));
    terms.type = value_.element();
  }

  const Node& node_;
  Uses uses_;
  Expr value_;
};

const Node* find_in_body(const Node& node, std::initializer_list<Op> ops) {
  const std::vector<Node*>& nodes = node.graphs.at(0)->nodes();
  const auto found = std::ranges::find_first_of(nodes, ops, {}, &Node::op);
  return found == nodes.end() ? nullptr : *found;
}

const Node& product_core(const Node& node) {
  PROPFAN_ASSERT(is_matmul_or_conv(node));
  return *core_of(node);
}

bool has_core(const Node& node, Op op) { return (node.op == Op::Product ? core_of(node)->op : node.op) == op; }

}  // namespace

ProductTerms ProductTerms::on(const Exprs& inputs) const {
  ProductTerms moved = *this;
  for (const auto& [term, place] : operands) {
    if (this->*term) moved.*term = inputs.at(place);
  }
  return moved;
}

Expr make_product(Op core, Expr a, Expr weights, Attributes attributes, const ProductTerms& terms) {
  if (!terms.zero && !terms.has_epilogue()) return a.graph().add(core, {a, weights}, std::move(attributes)).result();
  if (terms.scale && !terms.zero) attributes.set_type("sum_type", DataType::float32);
  Exprs inputs = {a, weights};
  for (const auto& [term, place] : operands) {
    if (!(terms.*term)) continue;
    inputs.resize(place);
    inputs.push_back(terms.*term);
  }
  BodyBuilder body(a.graph());
  for (Expr& input : inputs) input = body.take(input);
  const ProductTerms inner = terms.on(inputs);
  const Expr result = write_epilogue(write_core(core, inputs[0], inputs[1], attributes, inner), inner);
  return body.finish(Op::Product, std::move(attributes), {result}).result();
}

Product::Product(const Node& node) : core(product_core(node)), finished{.node = const_cast<Node*>(&core)} {
  if (node.op != Op::Product) return;
  norm = find_in_body(node, {Op::Norm});
  TermReader reader(node, core);
  terms = reader.read();
  finished = reader.value();
  has_rest = finished != node.graphs[0]->outputs()[0].value;
}

std::size_t Product::normalised_input() const {
  Expr source = norm->inputs[0];
  while (!source.is(Op::Input)) source = source->input(0);
  return input_index(*source.node);
}

const Node* core_of(const Node& node) {
  const std::initializer_list<Op> cores = {Op::MatMul, Op::Conv, Op::Attention, Op::CachedAttention};
  if (node.op == Op::Fused || node.op == Op::Product) return find_in_body(node, cores);
  return std::ranges::count(cores, node.op) != 0 ? &node : nullptr;
}

bool is_matmul(const Node& node) { return has_core(node, Op::MatMul); }
bool is_conv(const Node& node) { return has_core(node, Op::Conv); }
bool is_8_bit_product(const Node& node) { return node.attributes.has("sum_type"); }

bool is_integer_product(const Node& node) {
  return node.op == Op::Product && core_of(node)->type().element == DataType::int32;
}

bool is_product_activation(Expr x) {
  constexpr std::array activations = {Scalar::relu, Scalar::relu6,      Scalar::gelu,    Scalar::gelu_tanh,
                                      Scalar::silu, Scalar::hard_swish, Scalar::sigmoid, Scalar::tanh};
  return x.is(Op::Map) && std::ranges::count(activations, x->scalar) > 0;
}

}  // namespace propfan::ir
