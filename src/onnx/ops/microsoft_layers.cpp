// The fused layers that ONNX Runtime's optimiser and quantiser write into models, other than attention.
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

Expr plus_optional(Expr x, Expr term) { return term ? x + broadcast_to(term, x.shape()) : x; }

Exprs skip_norm(Call& call, bool centre) {
  const Expr sum = plus_optional(plus_optional(call.input(0), call.optional_input(centre ? 4 : 3)), call.input(1));
  const Expr shift = centre ? call.optional_input(3) : Expr{};
  const double epsilon = call.real("epsilon", 1e-12F);
  const Moments rows = moments(widen(sum), {sum.rank() - 1}, centre);
  return {norm(sum, call.input(2), shift, epsilon, centre), cast(rows.mean, DataType::float32),
          cast(map(Scalar::rsqrt, rows.variance + epsilon), DataType::float32), sum};
}

Exprs simplified_norm(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", -1, x.rank());
  const double epsilon = call.real("epsilon", 1e-5F);
  call.ignore("stash_type");
  const Dims inner = dims_between(x, axis, x.rank());
  const Expr scale = reshape(broadcast_to(call.input(1), inner), {product(inner)});
  const Expr rows = reshape(x, joined(dims_between(x, 0, axis), {product(inner)}));
  const Expr result = cast(reshape(norm(rows, scale, {}, epsilon, false), x.shape()), scale.element());
  if (!call.has_output(1)) return {result};
  return {result, map(Scalar::rsqrt, reduce(widen(x) * widen(x), axis_range(axis, x.rank()), "mean") + epsilon)};
}

Exprs embed_norm(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr tokens = call.input(0, 2);
  const Expr positions = call.has_input(8) ? call.input(8, 2) : iota(graph, tokens.dim(1));
  Expr sum = plus_optional(gather(call.input(2, 2), tokens, 0), gather(call.input(3, 2), positions, 0));
  if (call.has_input(1)) sum = plus_optional(sum, gather(call.input(4, 2), call.input(1, 2), 0));
  call.ignore("mask_index_type");
  const Expr counted = call.has_input(7) ? cast(map(Scalar::equal, call.input(7, 2), 1), DataType::int32)
                                         : broadcast_to(dim_scalar(graph, 0, DataType::int32), {tokens.dim(0), 1});
  return {norm(sum, call.input(5), call.optional_input(6), call.real("epsilon", 1e-12F)),
          reduce(counted, {1}, "add", false), sum};
}

Expr gelu(Call& call) { return map(Scalar::gelu, plus_optional(call.input(0), call.optional_input(1))); }

Expr fast_gelu(Call& call) { return map(Scalar::gelu_tanh, plus_optional(call.input(0), call.optional_input(1))); }

Expr quick_gelu(Call& call) { return call.input(0) * map(Scalar::sigmoid, call.input(0) * call.real("alpha", 1.702F)); }

Expr bias_split_gelu(Call& call) {
  const Expr x = plus_optional(call.input(0), call.input(1));
  const Dim half = divide_evenly(call, x.dim(-1), 2, "the hidden size");
  return slice_axis(x, -1, 0, half) * map(Scalar::gelu, slice_axis(x, -1, half, half));
}

Expr fused_matmul(Call& call) {
  const auto operand = [&](std::size_t index, std::string_view flip, std::string_view batch_second) {
    Expr x = call.input(index);
    if (call.flag(batch_second)) x = move_axis(x, 0, -2);
    return call.flag(flip) && x.rank() > 1 ? move_axis(x, -1, -2) : x;
  };
  const Expr a = operand(0, "transA", "transBatchA");
  return matmul(a, operand(1, "transB", "transBatchB")) * call.real("alpha", 1);
}

/// The first `count` codes of each of `rows` rows of bytes, each of which holds its lowest bits first.
Expr unpack(Expr bytes, const Dim& rows, const Dim& count, std::int64_t bits) {
  if (bytes.element() != DataType::uint8) invalid("packed values are {}; expected uint8", bytes.element());
  const Dim width = floor_div(product(bytes.shape()), rows);
  const Expr shifts = iota(bytes.graph(), 8 / bits, DataType::uint8) * static_cast<double>(bits);
  const Expr codes =
      map(Scalar::bit_and, map(Scalar::shift_right, reshape(bytes, {rows, width, 1}), shifts), (1 << bits) - 1);
  return slice_axis(flatten_at(codes, 1), 1, 0, count);
}

Expr matmul_n_bits(Call& call) {
  const Expr a = call.input(0);
  const std::int64_t bits = call.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) unsupported("bits is {}; Propfan takes 2, 4 or 8", bits);
  if (call.flag("weight_prepacked")) unsupported("weights that are packed for one device are not supported");
  call.ignore("accuracy_level");
  const Dim depth = positive_integer(call, "K"), columns = positive_integer(call, "N");
  const Dim block = positive_integer(call, "block_size"), blocks = ceil_div(depth, block);

  const auto by_block = [&](Expr x, const Dim& size) { return cast(reshape(x, {columns, blocks, size}), a.element()); };
  Expr zero = scalar_like(a, 1 << (bits - 1));
  if (const Expr stated = call.optional_input(3)) {
    zero = by_block(is_float(stated.element()) ? stated : unpack(stated, columns, blocks, bits), 1);
  }
  const Expr codes = by_block(unpack(call.input(1), columns, blocks * block, bits), block);
  const Expr scales = by_block(call.input(2), 1);
  Expr weights = slice_axis(flatten_at((codes - zero) * scales, 1), 1, 0, depth);
  if (call.has_input(4)) {
    // Each row of the depth names the block whose scale and zero point it has.
    const Expr owners = slice_axis(call.input(4, 1), 0, 0, depth);
    const auto by_row = [&](Expr x) { return gather(flatten_at(broadcast_to(x, scales.shape()), 1), owners, 1); };
    weights = (slice_axis(flatten_at(codes, 1), 1, 0, depth) - by_row(zero)) * by_row(scales);
  }
  return plus_optional(matmul(a, transpose(weights, {1, 0})), call.optional_input(5));
}

const Family family("ONNX Runtime's fused layers", [](Registry& registry) {
  registry.add("SimplifiedLayerNormalization", 1, simplified_norm);
  registry.add("com.microsoft.BiasGelu", 1, gelu);
  registry.add("com.microsoft.BiasSplitGelu", 1, bias_split_gelu);
  registry.add("com.microsoft.EmbedLayerNormalization", 1, embed_norm);
  registry.add("com.microsoft.FastGelu", 1, fast_gelu);
  registry.add("com.microsoft.FusedMatMul", 1, fused_matmul);
  registry.add("com.microsoft.Gelu", 1, gelu);
  registry.add("com.microsoft.MatMulNBits", 1, matmul_n_bits).note = "2, 4 or 8 bits; the weights are widened";
  registry.add("com.microsoft.QuickGelu", 1, quick_gelu);
  registry.add("com.microsoft.SkipLayerNormalization", 1, [](Call& call) { return skip_norm(call, true); });
  registry.add("com.microsoft.SkipSimplifiedLayerNormalization", 1, [](Call& call) { return skip_norm(call, false); });
});

}  // namespace
}  // namespace propfan::onnx
