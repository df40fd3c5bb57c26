// Dequantise, and the MatMul that reads its operand.
#include "eval/dequantise.h"

#include <algorithm>
#include <numeric>

#include "eval/wide.h"

namespace propfan::eval {
namespace {

template <std::int64_t Bits>
void unpack(const std::byte* from, std::span<float> to) {
  constexpr std::size_t per_byte = 8 / Bits;
  for (std::size_t i = 0; i < to.size(); ++i) {
    const unsigned shifted = std::to_integer<unsigned>(from[i / per_byte]) >> (i % per_byte * Bits);
    to[i] = static_cast<float>(shifted % (1U << Bits));
  }
}

}  // namespace

RowDecoder::RowDecoder(const ir::QuantisedRows& layout)
    : layout_(layout),
      scales_(layout.blocks()),
      zero_points_(layout.blocks(), static_cast<float>(1 << (layout.bits - 1))),
      weights_(layout.columns) {}

void RowDecoder::open(const std::byte* row) {
  row_ = row;
  convert(row + layout_.scales_offset(), layout_.scale_type, scales_.data(), DataType::float32, std::ssize(scales_));
  if (!layout_.has_zero_points) return;
  convert(row + layout_.zero_points_offset(), layout_.scale_type, zero_points_.data(), DataType::float32,
          std::ssize(zero_points_));
}

const std::vector<float>& RowDecoder::weights() {
  if (layout_.bits == 2) unpack<2>(row_, weights_);
  if (layout_.bits == 4) unpack<4>(row_, weights_);
  if (layout_.bits == 8) unpack<8>(row_, weights_);
  for (std::int64_t block = 0; block < std::ssize(scales_); ++block) {
    const std::int64_t first = block * layout_.block;
    const float zero = zero_points_[block];
    const float scale = scales_[block];
    for (float& weight : std::span(weights_).subspan(first, std::min(layout_.block, layout_.columns - first))) {
      weight = (weight - zero) * scale;
    }
  }
  return weights_;
}

void dequantise_rows(const ir::QuantisedRows& layout, const void* from, void* to, DataType type, std::int64_t count) {
  RowDecoder decoder(layout);
  for (std::int64_t row = 0; row < count; ++row) {
    decoder.open(static_cast<const std::byte*>(from) + (row * layout.row_bytes()));
    convert(decoder.weights().data(), DataType::float32, element_at(to, type, row * layout.columns), type,
            layout.columns);
  }
}

void dequantise(const Call& call) {
  const auto layout = ir::QuantisedRows::read(call.attributes());
  dequantise_rows(layout, call.inputs[0], call.outputs[0], call.output_type(),
                  element_count(call.output_shape()) / layout.columns);
}

void matmul_quantised(const Call& call) {
  const auto layout = ir::QuantisedRows::read(call.attributes());
  const std::int64_t n = call.output_shape().back();
  const std::vector<double> a = load<double>(call, 0);
  std::vector<double> sums(element_count(call.output_shape()));
  RowDecoder decoder(layout);
  for (std::int64_t column = 0; column < n; ++column) {
    decoder.open(static_cast<const std::byte*>(call.inputs[1]) + (column * layout.row_bytes()));
    const std::vector<float>& weights = decoder.weights();
    for (std::int64_t row = 0; row * n < std::ssize(sums); ++row) {
      sums[(row * n) + column] = std::inner_product(weights.begin(), weights.end(), &a[row * layout.columns], 0.0);
    }
  }
  store(call, sums);
}

}  // namespace propfan::eval
