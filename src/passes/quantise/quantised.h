// The arithmetic that stands for quantisation in a graph: how it is written, and how it is found again.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace propfan::passes {

/// int8, uint8 or float8e4m3fn.
bool is_code_type(DataType type);
/// The type in which a product takes such codes: uint8 is shifted into int8.
DataType signed_code_type(DataType type);
/// 127 for int8, 448 for float8e4m3fn.
double largest_code(DataType type);

/// A real number is (code - zero) * scale.
struct Encoding {
  DataType type = DataType::undefined;
  double scale = 1;
  double zero = 0;

  /// The zero for codes of `signed_code_type`.
  [[nodiscard]] double signed_zero() const { return type == DataType::uint8 ? zero - 128 : zero; }
  friend bool operator==(const Encoding&, const Encoding&) = default;
};

/// The nearest code for `x / scale + zero`, saturated. `scale` is float32 and broadcasts.
ir::Expr encode(ir::Expr x, ir::Expr scale, DataType type, double zero = 0);
/// `(codes - zero) * scale` in a floating-point type.
ir::Expr decode(ir::Expr codes, ir::Expr scale, DataType type, double zero = 0);

ir::Expr without_float_casts(ir::Expr x);
/// A Reshape, Transpose, Slice or max pooling: it gives the same whether it runs before or after quantisation.
bool commutes_with_encoding(ir::Expr x);

struct Encoded {
  ir::Expr source;  // without casts between floating-point types
  Encoding encoding;
};
/// If `codes` is the quantisation of a value with one scale.
std::optional<Encoded> match_encoded(ir::Expr codes);

struct Decoded {
  ir::Expr codes;
  Encoding encoding;
  ir::Exprs moves;  // the nodes between that commute with encoding, the last first
};
/// If `x` is the real value of codes with one scale.
std::optional<Decoded> match_decoded(ir::Expr x);

/// The casts that widen the codes from which a few Maps and moves make `x`, however those are spelled.
ir::Exprs widened_codes(ir::Expr x);

/// A MatMul by a matrix or a Conv, on floating-point numbers and with no epilogue.
bool is_plain_product(const ir::Node& node);
/// A Conv that pads its operand.
bool has_padding(const ir::Node& node);
/// The shape in which one number for each output channel broadcasts against a product's weights.
Shape channel_shape(const ir::Node& product);

struct QuantisedProduct {
  Decoded operand;
  ir::Expr weights;            // the cast that reads the constant codes
  std::vector<double> scales;  // of the weights, by output channel
};
/// If both operands of a product are the real values of codes of one kind, and its weights are constant.
std::optional<QuantisedProduct> match_quantised_product(const ir::Node& node);

}  // namespace propfan::passes
