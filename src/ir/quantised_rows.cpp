// Where the parts of a quantised row lie.
#include "ir/quantised_rows.h"

#include "core/error.h"
#include "core/limits.h"
#include "core/types.h"

namespace propfan::ir {
namespace {

std::int64_t padded(std::int64_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace

QuantisedRows QuantisedRows::read(const Attributes& attributes) {
  const QuantisedRows rows{.columns = attributes.integer("columns"),
                           .bits = attributes.integer("bits"),
                           .block = attributes.integer("block"),
                           .scale_type = attributes.type("scale_type"),
                           .has_zero_points = attributes.flag("zero_points")};
  const auto is_size = [](std::int64_t size) { return size > 0 && size <= limits::axis_size; };
  const bool has_float_scales = rows.scale_type == DataType::float32 || rows.scale_type == DataType::float16 ||
                                rows.scale_type == DataType::bfloat16;
  if (!is_size(rows.columns) || !is_size(rows.block) || !has_float_scales ||
      (rows.bits != 2 && rows.bits != 4 && rows.bits != 8)) {
    fail(ErrorCode::invalid_model, "cannot dequantise {} columns of {} bits in blocks of {} with scales of {}",
         rows.columns, rows.bits, rows.block, rows.scale_type);
  }
  return rows;
}

Attributes QuantisedRows::written_to(Attributes attributes) const {
  attributes.set_int("columns", columns).set_int("bits", bits).set_int("block", block);
  attributes.set_type("scale_type", scale_type).set_int("zero_points", has_zero_points ? 1 : 0);
  return attributes;
}

std::int64_t QuantisedRows::blocks() const { return (columns + block - 1) / block; }

std::int64_t QuantisedRows::scales_offset() const { return padded(((columns * bits) + 7) / 8); }

std::int64_t QuantisedRows::zero_points_offset() const {
  return scales_offset() + padded(blocks() * static_cast<std::int64_t>(size_of(scale_type)));
}

std::int64_t QuantisedRows::row_bytes() const {
  return has_zero_points ? (2 * zero_points_offset()) - scales_offset() : zero_points_offset();
}

}  // namespace propfan::ir
