// Finds quantised weights in a graph, and reads their sizes off the scales.
#include "passes/quantise/quantised_weights.h"

#include <algorithm>
#include <cmath>

#include "eval/dequantise.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

Expr before_casts(Expr x) {
  while (is_float_cast(x)) x = x->input(0);
  return x;
}

std::span<const std::byte> table_of(const Node& dequantise) {
  Expr rows = dequantise.input(0);
  const Dim width = rows.dim(-1);
  while (rows.is(Op::Gather) || rows.is(Op::Slice) || rows.is(Op::Reshape)) rows = rows->input(0);
  const Tensor* table = tensor_of(rows);
  if (table == nullptr || rows.rank() == 0 || rows.dim(-1) != width) return {};
  return {table->data<const std::byte>(), table->bytes()};
}

}  // namespace

Expr match_quantised_weights(Expr weights) {
  if (!weights || weights.rank() != 2 || size_of(weights.element()) > 4) return {};
  const Expr moved = before_casts(weights);
  // The transpose of a single row is a Reshape.
  if (!moved.is(Op::Transpose) && (!moved.is(Op::Reshape) || weights.dim(1) != 1)) return {};
  const Expr rows = before_casts(moved->input(0));
  const bool fits = rows.is(Op::Dequantise) && rows.shape() == Dims{weights.dim(1), weights.dim(0)};
  return fits && rows->input(0).is(Op::Constant) && rows.dim(0) != 0 ? rows : Expr{};
}

Attributes product_attributes(const Node& dequantise) {
  Attributes attributes;
  for (const auto& [name, value] : dequantise.attributes.items()) {
    if (name != "type") attributes.set(name, value);
  }
  return attributes;
}

double bound_of_weights(const Node& dequantise) {
  const auto layout = QuantisedRows::read(dequantise.attributes);
  const std::span<const std::byte> table = table_of(dequantise);
  if (table.empty()) return HUGE_VAL;
  const auto middle = static_cast<float>((1 << layout.bits) - 1) / 2;
  eval::RowDecoder decoder(layout);
  float bound = 0;
  for (std::size_t start = 0; start < table.size(); start += layout.row_bytes()) {
    decoder.open(&table[start]);
    for (std::size_t block = 0; block < decoder.scales().size(); ++block) {
      const float reach =
          std::abs(decoder.scales()[block]) * (middle + std::abs(decoder.zero_points()[block] - middle));
      if (std::isfinite(reach)) bound = std::max(bound, reach);
    }
  }
  return bound;
}

Tensor sample_of_weights(const Node& dequantise) {
  constexpr std::int64_t most_rows = 16;
  const auto layout = QuantisedRows::read(dequantise.attributes);
  const std::span<const std::byte> table = table_of(dequantise);
  if (table.empty()) return {};
  const std::int64_t rows = std::ssize(table) / layout.row_bytes();
  const std::int64_t count = std::min(rows, most_rows);
  Tensor sample(DataType::float32, {count, layout.columns});
  for (std::int64_t i = 0; i < count; ++i) {
    eval::dequantise_rows(layout, &table[i * rows / count * layout.row_bytes()],
                          sample.data<float>() + (i * layout.columns), DataType::float32, 1);
  }
  return sample;
}

}  // namespace propfan::passes
