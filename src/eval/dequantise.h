// What rows of quantised weights stand for.
#pragma once

#include <cstddef>

#include "ir/quantised_rows.h"

namespace propfan::eval {

/// Reads rows of one layout. It has scratch memory, so each thread needs its own.
class RowDecoder {
 public:
  explicit RowDecoder(const ir::QuantisedRows& layout);

  /// Reads the scales and zero points of a row, which must outlive the calls below.
  void open(const std::byte* row);
  [[nodiscard]] const std::vector<float>& scales() const { return scales_; }
  [[nodiscard]] const std::vector<float>& zero_points() const { return zero_points_; }
  /// Valid until the next call.
  const std::vector<float>& weights();

 private:
  ir::QuantisedRows layout_;
  const std::byte* row_ = nullptr;
  std::vector<float> scales_;
  std::vector<float> zero_points_;
  std::vector<float> weights_;
};

/// Some rows of a Dequantise.
void dequantise_rows(const ir::QuantisedRows& layout, const void* from, void* to, DataType type, std::int64_t count);

}  // namespace propfan::eval
