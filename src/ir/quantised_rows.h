// Weights that are quantised by blocks, as a Dequantise reads them. Engine files store this layout.
#pragma once

#include "ir/attributes.h"

namespace propfan::ir {

/// Each row is whole in itself, so gathering, joining or reordering rows of bytes does the same to the weights:
///
///     | codes, low bits first | a scale for each block | a zero point for each block, if any |
///
/// Each part is padded to a multiple of 16 bytes. A weight is (code - zero point) * scale. Codes are unsigned, and the
/// zero point is 2^(bits - 1) unless it is given. The last block may be short.
struct QuantisedRows {
  std::int64_t columns = 0;
  std::int64_t bits = 4;                    // 2, 4 or 8
  std::int64_t block = 32;                  // columns that share a scale
  DataType scale_type = DataType::float32;  // of the zero points too
  bool has_zero_points = false;

  /// Throws ErrorCode::invalid_model if they describe no such layout.
  static QuantisedRows read(const Attributes& attributes);
  [[nodiscard]] Attributes written_to(Attributes attributes) const;

  [[nodiscard]] std::int64_t blocks() const;
  // In bytes, from the start of a row.
  [[nodiscard]] std::int64_t scales_offset() const;
  [[nodiscard]] std::int64_t zero_points_offset() const;
  [[nodiscard]] std::int64_t row_bytes() const;

  friend bool operator==(const QuantisedRows&, const QuantisedRows&) = default;
};

/// Whether these are the attributes of a Dequantise, or of a MatMul whose second operand is rows of bytes.
inline bool has_quantised_rows(const Attributes& attributes) { return attributes.has("bits"); }

}  // namespace propfan::ir
