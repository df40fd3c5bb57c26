// Writes quantisation as the lowerings of QuantizeLinear and DequantizeLinear do, and matches what the rewrites leave
// of either.
#include "passes/quantise/quantised.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

double lowest_integer(DataType type) { return type == DataType::uint8 ? 0 : -128; }

bool is_scale(double number) { return number > 0 && std::isfinite(number); }

bool is_zero_point(double number, DataType type) {
  if (!is_integer(type)) return number == 0;
  return number == std::round(number) && number >= lowest_integer(type) && number <= lowest_integer(type) + 255;
}

/// If `x` is `op` of a value and a number: moves `x` to that value, and returns the number.
std::optional<double> peel(Expr& x, Scalar op) {
  for (int side = 0; x.is(op) && side < (is_commutative(op) ? 2 : 1); ++side) {
    if (const std::optional<double> number = uniform_value(x->input(1 - side))) {
      x = without_float_casts(x->input(side));
      return number;
    }
  }
  return std::nullopt;
}

std::optional<std::vector<double>> channel_scales(const Node& product, Expr factor) {
  const Shape shape = channel_shape(product);
  const Tensor* tensor = tensor_of(unbroadcast(factor));
  if (!tensor || (tensor->size() != 1 && tensor->shape() != shape)) return std::nullopt;
  std::vector<double> scales = to_doubles(*tensor);
  scales.resize(element_count(shape), scales.empty() ? 1 : scales[0]);
  return scales;
}

}  // namespace

bool is_code_type(DataType type) {
  return type == DataType::int8 || type == DataType::uint8 || type == DataType::float8e4m3fn;
}

DataType signed_code_type(DataType type) { return type == DataType::uint8 ? DataType::int8 : type; }

double largest_code(DataType type) { return is_integer(type) ? 127 : 448; }

Expr encode(Expr x, Expr scale, DataType type, double zero) {
  const Expr steps = cast(x, DataType::float32) / scale;
  if (!is_integer(type)) return cast(steps, type);
  const double lowest = lowest_integer(type);
  return cast(map(Scalar::min, map(Scalar::max, map(Scalar::round, steps) + zero, lowest), lowest + 255), type);
}

Expr decode(Expr codes, Expr scale, DataType type, double zero) {
  return cast((cast(codes, DataType::float32) - zero) * scale, type);
}

Expr without_float_casts(Expr x) {
  while (is_float_cast(x)) x = x->input(0);
  return x;
}

bool commutes_with_encoding(Expr x) {
  return x.is(Op::Reshape) || x.is(Op::Transpose) || x.is(Op::Slice) ||
         (x.is(Op::Window) && x->attributes.text("op") == "max");
}

std::optional<Encoded> match_encoded(Expr codes) {
  if (!codes.is(Scalar::cast) || !is_code_type(codes.element())) return std::nullopt;
  if (!is_arithmetic_float(codes->input(0).element())) return std::nullopt;
  Encoding encoding{codes.element()};
  Expr x = without_float_casts(codes->input(0));
  if (is_integer(encoding.type)) {
    const double lowest = lowest_integer(encoding.type);
    if (peel(x, Scalar::min) != lowest + 255) return std::nullopt;
    if (lowest == 0 && x.is(Scalar::relu)) {
      x = x->input(0);
    } else if (peel(x, Scalar::max) != lowest) {
      return std::nullopt;
    }
    encoding.zero = peel(x, Scalar::add).value_or(0);
    if (!x.is(Scalar::round)) return std::nullopt;
    x = without_float_casts(x->input(0));
  } else if (!codes->attributes.flag("saturate")) {
    return std::nullopt;
  }
  encoding.scale = peel(x, Scalar::div).value_or(1);
  if (!is_scale(encoding.scale) || !is_zero_point(encoding.zero, encoding.type)) return std::nullopt;
  return Encoded{x, encoding};
}

std::optional<Decoded> match_decoded(Expr x) {
  if (!is_arithmetic_float(x.element())) return std::nullopt;
  Decoded found;
  for (x = without_float_casts(x);;) {
    if (commutes_with_encoding(x)) {
      found.moves.push_back(x);
      x = without_float_casts(x->input(0));
    } else if (const std::optional<double> factor = peel(x, Scalar::mul)) {
      if (!is_scale(*factor)) return std::nullopt;
      found.encoding.scale *= *factor;
    } else {
      break;
    }
  }
  found.encoding.zero = peel(x, Scalar::sub).value_or(0);
  if (!x.is(Scalar::cast) || !is_code_type(x->input(0).element())) return std::nullopt;
  found.codes = x->input(0);
  found.encoding.type = found.codes.element();
  return is_zero_point(found.encoding.zero, found.encoding.type) ? std::optional(found) : std::nullopt;
}

Exprs widened_codes(Expr x) {
  constexpr int most_steps = 64;
  Exprs found;
  Exprs pending = {x};
  for (int step = 0; step < most_steps && !pending.empty(); ++step) {
    x = pending.back();
    pending.pop_back();
    if (!x.is(Op::Map) && !x.is(Op::Gather) && !x.is(Op::Window) && !is_movement(x->op)) continue;
    const DataType from = x->input(0).element();
    if (x.is(Scalar::cast) && from != DataType::boolean && size_of(from) == 1 && size_of(x.element()) > 1) {
      found.push_back(x);
    } else {
      // The further operands of others are zero points, indices and the like.
      const bool has_peers = x.is(Scalar::mul) || x.is(Op::Concat);
      pending.insert(pending.end(), x->inputs.begin(), has_peers ? x->inputs.end() : x->inputs.begin() + 1);
    }
  }
  return found;
}

bool is_plain_product(const Node& node) {
  if (node.op != Op::Conv && (node.op != Op::MatMul || node.input(1).rank() != 2)) return false;
  const DataType type = node.type().element;
  return node.input(1).element() == type && (type == DataType::float32 || type == DataType::float16) &&
         is_static(node.input(1).shape()) && product(node.input(1).shape()) != 0;
}

bool has_padding(const Node& node) {
  const auto pads = [&](const char* side) {
    return std::ranges::any_of(node.attributes.dims(side), [](const Dim& size) { return size != 0; });
  };
  return node.op == Op::Conv && (pads("before") || pads("after"));
}

Shape channel_shape(const Node& product) {
  const Expr weights = product.input(1);
  Shape shape(weights.rank(), 1);
  const int axis = product.op == Op::MatMul ? 1 : 0;
  shape[axis] = weights.dim(axis).constant();
  return shape;
}

std::optional<QuantisedProduct> match_quantised_product(const Node& node) {
  if (!is_plain_product(node)) return std::nullopt;
  std::optional<Decoded> operand = match_decoded(node.input(0));
  if (!operand) return std::nullopt;
  Expr weights = without_float_casts(node.input(1));
  std::optional scales = std::vector<double>(element_count(channel_shape(node)), 1);
  if (weights.is(Scalar::mul)) {
    scales = channel_scales(node, weights->input(1));
    weights = weights->input(0);
  }
  if (!scales || !weights.is(Scalar::cast) || !weights->input(0).is(Op::Constant)) return std::nullopt;
  if (weights->input(0).element() != signed_code_type(operand->encoding.type)) return std::nullopt;
  return QuantisedProduct{std::move(*operand), weights, std::move(*scales)};
}

}  // namespace propfan::passes
