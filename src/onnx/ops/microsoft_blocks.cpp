// ONNX Runtime's products and tables whose weights have a few bits each, and a scale for each block.
#include <array>

#include "core/types.h"
#include "eval/evaluate.h"
#include "onnx/ops/codes.h"
#include "onnx/ops/microsoft.h"
#include "onnx/ops/pack_rows.h"

namespace propfan::onnx {
namespace {

std::int64_t read_bits(Call& call) {
  const std::int64_t bits = call.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) unsupported("bits is {}; Propfan takes 2, 4 or 8", bits);
  return bits;
}

/// The first `count` codes of each of `rows` rows of bytes.
Expr unpack_rows(const Call& call, Expr bytes, const Dim& rows, const Dim& count, std::int64_t bits) {
  const Dim width = ceil_div(count * bits, 8);
  call.require(equal(product(bytes.shape()), rows * width), "there are {} bytes for {} rows of {} packed values",
               {product(bytes.shape()), rows, count});
  return slice_axis(unpack(reshape(bytes, {rows, width}), bits), 1, 0, count);
}

/// Weights [column, row] from codes [column, block, place], where `owners` names the block whose scale and zero point
/// each row has.
Expr decode_by_owner(Expr codes, Expr zero, Expr scales, Expr owners) {
  ir::Graph& graph = codes.graph();
  const Dim depth = owners.dim(0);
  const Expr rows = slice_axis(flatten_at(codes, 1), 1, 0, depth);
  // GPTQ only reorders the rows. With them put back into blocks, constant folding decodes the weights once.
  const auto [sorted, order] = sort(cast(owners, DataType::int64), depth, false);
  const Expr in_place = map(Scalar::equal, sorted, iota(graph, depth) / dim_scalar(graph, codes.dim(2)));
  const std::optional<Tensor> only_reordered =
      eval::constant_value(reduce(cast(in_place, DataType::int32), {0}, "min"));
  if (only_reordered && to_integers(*only_reordered)[0] == 1) {
    const Expr blocks =
        reshape(pad(gather(rows, order, 1), {0, 0}, {0, codes.dim(1) * codes.dim(2) - depth}), codes.shape());
    return gather(flatten_at((blocks - zero) * scales, 1), sort(order, depth, false).second, 1);
  }
  const auto by_row = [&](Expr x) { return gather(flatten_at(broadcast_to(x, scales.shape()), 1), owners, 1); };
  return (rows - by_row(zero)) * by_row(scales);
}

Expr matmul_n_bits(Call& call) {
  const std::int64_t bits = read_bits(call);
  if (call.integer("weight_prepacked", 0) != 0) unsupported("weights that are packed for one device are not supported");
  const std::int64_t accuracy_level = call.integer("accuracy_level", 0);
  const Expr a = call.input(0);
  const Dim depth = positive_integer(call, "K"), columns = positive_integer(call, "N");
  const Dim block = positive_integer(call, "block_size"), blocks = ceil_div(depth, block);
  if (product(call.input(1).shape()) == 0) {
    // This is how a model leaves out an adapter.
    const Expr zeros = broadcast_to(scalar_like(a, 0), joined(dims_between(a, 0, a.rank() - 1), {columns}));
    return plus_optional(zeros, call.optional_input(5));
  }

  const auto finish = [&](Expr weights) {
    return plus_optional(matmul(a, transpose(weights, {1, 0})), call.optional_input(5));
  };
  const bool fits =
      !call.has_input(4) && product(call.input(1).shape()) == columns * ceil_div(blocks * block * bits, 8);
  if (auto rows = fits ? pack_rows({.rows = {columns},
                                    .columns = depth.constant(),
                                    .bits = bits,
                                    .block = block.constant(),
                                    .is_packed = true,
                                    .codes = call.input(1),
                                    .scales = call.input(2),
                                    .zero_points = call.optional_input(3)})
                       : std::nullopt) {
    // The lower levels allow floats of 16 bits, which `precision` decides here.
    if (accuracy_level == 4) rows->attributes.set_int("accuracy_level", accuracy_level);
    return finish(rows->dequantised(rows->bytes, a.element()));
  }

  const auto by_block = [&](Expr x, const Dim& size) { return cast(reshape(x, {columns, blocks, size}), a.element()); };
  Expr zero = scalar_like(a, 1 << (bits - 1));
  if (const Expr stated = call.optional_input(3)) {
    zero = by_block(is_float(stated.element()) ? stated : unpack_rows(call, stated, columns, blocks, bits), 1);
  }
  const Expr codes = by_block(unpack_rows(call, call.input(1), columns, blocks * block, bits), block);
  const Expr scales = by_block(call.input(2), 1);
  const Expr weights = call.has_input(4)
                           ? decode_by_owner(codes, zero, scales, slice_axis(call.input(4, 1), 0, 0, depth))
                           : slice_axis(flatten_at((codes - zero) * scales, 1), 1, 0, depth);
  return finish(weights);
}

/// What the codes of bitsandbytes' two formats stand for: FP4, with a sign bit and in twelfths, and NF4, the quantiles
/// of a normal distribution.
double bnb4_level(bool is_normal, int code) {
  constexpr std::array<double, 8> fp4 = {0, 0.0625, 8, 12, 4, 6, 2, 3};
  constexpr std::array<double, 16> nf4 = {
      -1,         -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
      0.07958030, 0.16093020,  0.24611230,  0.33791524,  0.44070983,  0.56261700,  0.72295684,  1};
  return is_normal ? nf4[code] : fp4[code % 8] / (code < 8 ? 12 : -12);
}

Expr matmul_bnb4(Call& call) {
  const bool is_normal = call.flag("quant_type");
  call.ignore("training_mode");
  const Dim depth = positive_integer(call, "K"), columns = positive_integer(call, "N"), count = depth * columns;
  const Blocks blocks({count}, 0, positive_integer(call, "block_size"));
  const Expr a = call.input(0);
  const auto flat = [](Expr x) { return reshape(x, {product(x.shape())}); };

  // The two weights of each byte; the high bits come first.
  std::vector<double> pairs;
  for (int byte = 0; byte < 256; ++byte) {
    pairs.insert(pairs.end(), {bnb4_level(is_normal, byte / 16), bnb4_level(is_normal, byte % 16)});
  }
  const Expr table = constant(call.graph(), make_tensor(DataType::float32, {256, 2}, pairs));
  const Expr bytes = unpack(with_shape(call, flat(call.input(1)), {ceil_div(count, 2)}, "B"), 8);
  const Expr levels = slice_axis(flat(gather(table, bytes, 0)), 0, 0, count);
  const Expr scales = with_shape(call, flat(call.input(2)), blocks.parameter_shape(), "absmax");
  const Expr real = blocks.join(blocks.split(levels) * blocks.spread(widen(scales)));
  const Expr weights = cast(reshape(real, {columns, depth}), a.element());
  return matmul(a, call.flag("transB", true) ? transpose(weights, {1, 0}) : weights);
}

/// The float32 codes of those entries of a table that `indices` name.
Expr gather_codes(Expr table, Expr indices, int axis, std::int64_t bits) {
  if (table.element() == DataType::uint8) return cast(unpack(gather(table, indices, axis), bits), DataType::float32);
  const Expr pairs = axis < table.rank() - 1 ? packed_pairs(table) : Expr{};
  if (!pairs) return cast(gather(table, indices, axis), DataType::float32);
  return unpack_pairs(gather(pairs, indices, axis), table.element());
}

/// For a table of that many elements, which is quantised along its last axis.
std::optional<PackedRows> pack_table(const Call& call, const Dims& shape, std::int64_t bits, std::int64_t block) {
  const Expr table = call.input(0), zero_points = call.optional_input(3);
  const bool is_packed = table.element() == DataType::uint8;
  if (!is_static(shape) || (zero_points && zero_points.element() != table.element())) return std::nullopt;
  if (call.input(2).shape() != Blocks(shape, table.rank() - 1, block).parameter_shape()) return std::nullopt;
  return pack_rows({.rows = dims_between(table, 0, table.rank() - 1),
                    .columns = shape.back().constant(),
                    .bits = is_packed ? bits : bit_width(table.element()),
                    .block = block,
                    .is_packed = is_packed,
                    .codes = table,
                    .scales = call.input(2),
                    .zero_points = zero_points});
}

/// Only the entries that are asked for are decoded.
Expr gather_block_quantized(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr table = call.input(0), given = cast(call.input(1), DataType::int64);
  const int rank = table.rank(), axis = call.axis("gather_axis", 0, rank),
            blocked = call.axis("quantize_axis", 1, rank);
  const bool is_packed = table.element() == DataType::uint8;
  call.ignore("bits");
  const std::int64_t bits = is_packed ? read_bits(call) : 8;
  if (is_packed && (blocked != rank - 1 || axis == blocked)) {
    unsupported("a uint8 table must be quantised along its last axis, and gathered along another");
  }
  Dims shape = table.shape();
  shape.back() = shape.back() * (8 / bits);
  std::int64_t block = call.integer("block_size", 128);
  if (block < 0) invalid("block_size is {}; expected 0 or more", block);
  if (block == 0) block = std::max<std::int64_t>(call.static_size(0, blocked) * (8 / bits), 1);
  Dims by_block = Blocks(shape, blocked, block).parameter_shape();

  // An index that is out of range gives zeros.
  const Expr size = dim_scalar(graph, shape[axis]);
  const Expr inside = map(Scalar::bit_and, given >= -size, given < size);
  const Expr indices = select(inside, select(given < 0, given + size, given), dim_scalar(graph, 0));
  const Expr keep = reshape(inside, joined(inside.shape(), Dims(rank - 1 - axis, 1)));
  if (const auto rows = blocked == rank - 1 && axis != blocked ? pack_table(call, shape, bits, block) : std::nullopt) {
    const Expr real = rows->dequantised(gather(rows->bytes, indices, axis), call.input(2).element());
    return select(keep, real, scalar_like(real, 0));
  }
  const Expr owners = axis == blocked ? indices / dim_scalar(graph, block) : indices;

  // A table of small floats may have one scale for all indices of an axis.
  const Expr all_scales = call.input(2, rank);
  call.require(equal(all_scales.dim(blocked), by_block[blocked]), "there are {} scales for {} blocks",
               {all_scales.dim(blocked), by_block[blocked]});
  const Expr scale = widen(gather(broadcast_to(all_scales, by_block), owners, axis));
  Expr zero = ir::scalar(graph, DataType::float32, is_packed ? 1 << (bits - 1) : 0);
  if (call.has_input(3)) {
    if (call.input(3).element() != table.element()) invalid("the table and its zero points differ in type");
    by_block.back() = ceil_div(by_block.back(), 8 / bits);
    zero = gather_codes(with_shape(call, call.input(3), by_block, "zero_points"), owners, axis, bits);
    if (is_packed) zero = slice_axis(zero, -1, 0, scale.dim(-1));
  }
  Expr real = gather_codes(table, indices, axis, bits);
  if (axis == blocked) {
    real = (real - zero) * scale;
  } else {
    const Blocks blocks(real.shape(), blocked < axis ? blocked : blocked + indices.rank() - 1, block);
    real = blocks.join((blocks.split(real) - (call.has_input(3) ? blocks.spread(zero) : zero)) * blocks.spread(scale));
  }
  return cast(select(keep, real, scalar_like(real, 0)), all_scales.element());
}

const Family family("ONNX Runtime's weights in blocks", [](Registry& registry) {
  registry.add("com.microsoft.GatherBlockQuantized", 1, with_inputs<4, gather_block_quantized>);
  registry.add("com.microsoft.MatMulBnb4", 1, with_inputs<3, matmul_bnb4>).note = "the weights are widened in memory";
  registry.add("com.microsoft.MatMulNBits", 1, with_inputs<6, matmul_n_bits>).note =
      "2, 4 or 8 bits, not prepacked; with `g_idx` the weights are widened in memory";
});

}  // namespace
}  // namespace propfan::onnx
