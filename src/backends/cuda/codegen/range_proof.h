// Follows each index computation of a kernel with intervals, to show at given sizes that 32 bits hold every value.
#pragma once

#include <optional>
#include <vector>

#include "core/dim.h"

namespace propfan::cuda {

class RangeProof {
 public:
  /// An intermediate value of the kernel.
  using Value = std::size_t;

  enum class Step : std::uint8_t {
    below,  // anything from 0 up to `a`, without it; 0 if that is 0
    sum,
    difference,
    product,
    quotient,  // rounded down, by a positive number
  };

  /// One that is the same in all threads.
  Value add(const Dim& size);
  Value add(Step step, Value a, Value b = 0);

  [[nodiscard]] bool fits_32_bits(SymbolValues symbols) const;

 private:
  struct Entry {
    std::optional<Dim> size;
    Step step = Step::below;
    Value a = 0;
    Value b = 0;
  };

  std::vector<Entry> entries_;
};

}  // namespace propfan::cuda
