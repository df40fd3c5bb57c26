// The rows are a Concat of the model's own tensors where it can be, so that passes::join_rows makes the only copy.
// Signed codes and their zero points are raised to unsigned ones.
#include "onnx/ops/pack_rows.h"

#include <algorithm>

#include "eval/evaluate.h"
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

/// Rows of codes as a model has them.
class Codes {
 public:
  Codes(Tensor tensor, std::int64_t rows, const BlockedWeights& weights)
      : tensor_(std::move(tensor)),
        width_(tensor_.size() / rows),
        bits_(weights.bits),
        per_element_(weights.is_packed ? 8 / bits_ : 1),
        rise_(is_signed_integer(tensor_.type()) ? 1U << (bits_ - 1) : 0),
        is_whole_(width_ * rows == tensor_.size()) {}

  [[nodiscard]] bool has(std::int64_t columns) const { return is_whole_ && width_ * per_element_ >= columns; }
  [[nodiscard]] bool has_just(std::int64_t columns) const { return has(columns) && !has(columns + per_element_); }
  [[nodiscard]] unsigned rise() const { return rise_; }

  [[nodiscard]] unsigned at(std::int64_t row, std::int64_t column) const {
    const unsigned element = start_of(row)[column / per_element_];
    return ((element >> (column % per_element_ * bits_)) + rise_) % (1U << bits_);
  }

  /// So many columns of each row, unsigned and packed, in at most `room` bytes. It shares memory where it can.
  [[nodiscard]] Tensor packed(std::int64_t columns, std::int64_t room) const {
    if (per_element_ * bits_ == 8 && rise_ == 0 && width_ <= room) return tensor_;
    const std::int64_t rows = tensor_.size() / width_;
    Tensor bytes = zeros(DataType::uint8, {rows, room});
    const unsigned mask = (1U << bits_) - 1;
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::uint8_t* from = start_of(row);
      std::uint8_t* to = bytes.data<std::uint8_t>() + (row * room);
      if (per_element_ > 1) std::copy_n(from, room, to);
      for (std::int64_t column = 0; per_element_ == 1 && column < columns; ++column) {
        to[column * bits_ / 8] |= static_cast<std::uint8_t>(((from[column] + rise_) & mask) << (column * bits_ % 8));
      }
    }
    return bytes;
  }

 private:
  [[nodiscard]] const std::uint8_t* start_of(std::int64_t row) const {
    return tensor_.data<std::uint8_t>() + (row * width_);
  }

  Tensor tensor_;
  std::int64_t width_;
  std::int64_t bits_;
  std::int64_t per_element_;
  unsigned rise_;
  bool is_whole_;
};

bool has_known_types(const BlockedWeights& weights) {
  const DataType code = weights.codes.element();
  const DataType scale = weights.scales.element();
  const DataType zero = weights.zero_points ? weights.zero_points.element() : code;
  const bool has_codes =
      weights.is_packed ? code == DataType::uint8 : is_integer(code) && bit_width(code) == weights.bits;
  return has_codes && weights.bits <= 8 && (scale == DataType::float32 || is_half(scale)) &&
         (zero == code || (weights.is_packed && zero == scale));
}

/// In the type of the scales, or a null tensor if all are the middle code. Nothing if they do not fit.
std::optional<Tensor> read_zero_points(const BlockedWeights& weights, const Codes& codes, std::int64_t rows,
                                       std::int64_t blocks) {
  const auto middle = static_cast<float>(1 << (weights.bits - 1));
  if (!weights.zero_points && (weights.is_packed || codes.rise() != 0)) return Tensor();
  if (!weights.zero_points) return zeros(weights.scales.element(), {rows, blocks});
  std::optional<Tensor> given = eval::constant_value(weights.zero_points);
  if (!given || is_float(given->type())) return given && given->size() == rows * blocks ? given : std::nullopt;
  const Codes stated(*given, rows, weights);
  if (!stated.has_just(blocks)) return std::nullopt;
  const Tensor numbers(DataType::float32, {rows, blocks});
  auto* to = numbers.data<float>();
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t block = 0; block < blocks; ++block) *to++ = static_cast<float>(stated.at(row, block));
  }
  const bool are_middle = std::count(numbers.data<float>(), to, middle) == numbers.size();
  return are_middle ? Tensor() : numbers.converted(weights.scales.element());
}

}  // namespace

Expr PackedRows::dequantised(Expr rows, DataType type) const {
  return emit(rows.graph(), ir::Op::Dequantise, {rows}, ir::Attributes(attributes).set_type("type", type));
}

std::optional<PackedRows> pack_rows(const BlockedWeights& weights) {
  if (!has_known_types(weights) || !is_static(weights.rows) || weights.columns <= 0) return std::nullopt;
  ir::QuantisedRows layout{.columns = weights.columns,
                           .bits = weights.bits,
                           .block = std::min(weights.block, weights.columns),
                           .scale_type = weights.scales.element()};
  const std::int64_t rows = product(weights.rows).constant();
  const std::optional<Tensor> scales = rows > 0 ? eval::constant_value(weights.scales) : std::nullopt;
  if (!scales || scales->size() % rows != 0 || scales->size() / rows != layout.blocks()) return std::nullopt;
  const std::optional<Tensor> stored = eval::constant_value(weights.codes);
  if (!stored) return std::nullopt;
  const Codes codes(*stored, rows, weights);
  const std::optional<Tensor> zero_points = read_zero_points(weights, codes, rows, layout.blocks());
  if (!zero_points || !codes.has(layout.columns)) return std::nullopt;
  layout.has_zero_points = zero_points->size() > 0;

  Exprs parts;
  const auto add = [&](const Tensor& part, std::int64_t room) {
    const std::int64_t width = static_cast<std::int64_t>(part.bytes()) / rows;
    const auto shaped = [&](std::int64_t size) { return evaluate(joined(weights.rows, {size}), {}); };
    const std::shared_ptr<void> memory(std::make_shared<Tensor>(part), part.data());
    parts.push_back(constant(weights.codes.graph(), Tensor(DataType::uint8, shaped(width), memory)));
    if (width < room) parts.push_back(constant(weights.codes.graph(), zeros(DataType::uint8, shaped(room - width))));
  };
  const std::int64_t room = layout.zero_points_offset() - layout.scales_offset();
  add(codes.packed(layout.columns, layout.scales_offset()), layout.scales_offset());
  add(*scales, room);
  if (layout.has_zero_points) add(*zero_points, room);
  return PackedRows{.bytes = concat(parts, -1), .attributes = layout.written_to({})};
}

}  // namespace propfan::onnx
