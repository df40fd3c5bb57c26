// A value while a program runs, and how it is matched against the type that the graph states for it.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "propfan/value.h"
#include "runtime/sequence.h"

namespace propfan::runtime {

/// A tensor can be on the host, on the device or on both; an empty one may be on neither. Its content never changes.
/// Slots are assigned to rather than made anew, so that a run in steady state allocates nothing.
struct Slot {
  Value::Kind kind = Value::Kind::none;
  DataType type = DataType::undefined;
  Shape shape;
  std::shared_ptr<void> host;
  std::shared_ptr<void> device;
  Sequence sequence;
  bool fresh = false;  // `device` was allocated for a result, and its last holder may hand it to the caller

  /// Makes it a tensor with no memory yet.
  void reset(DataType new_type, const Shape& new_shape);
  void assign(const Value& value);
  /// Lets go of the memory, and keeps the description.
  void release();
  [[nodiscard]] std::size_t bytes() const { return byte_count(type, shape); }

  /// Throws if a size is negative or the result is beyond any memory.
  static std::size_t byte_count(DataType type, const Shape& shape);
};

/// A pointer that owns nothing.
inline std::shared_ptr<void> borrowed(void* data) { return {std::shared_ptr<void>(), data}; }
inline bool is_borrowed(const std::shared_ptr<void>& memory) { return memory && memory.use_count() == 0; }

/// `evaluate` into a vector whose capacity is kept.
void evaluate_into(Shape& shape, const Dims& dims, SymbolValues symbols);

/// Gives each symbol that stands alone in `type` its size in `shape`, if `wanted(symbol)`.
template <class Predicate>
void bind_symbols(const ir::Type& type, const Shape& shape, std::span<std::int64_t> symbols, Predicate wanted) {
  for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
    const Dim& dim = type.shape[axis];
    if (dim.is_constant() || !dim.is_symbol() || !wanted(dim.symbol_number())) continue;
    symbols[dim.symbol_number()] = axis < shape.size() ? shape[axis] : 0;
  }
}

/// Kernels trust the stated types, so every value that comes from outside a program is checked with this.
bool fits(const Slot& value, const ir::Type& type, SymbolValues symbols);

/// For a value that does not fit: "must be …, but it is …".
std::string explain_misfit(const Slot& value, const ir::Type& type, const std::vector<std::string>& dim_names = {});

}  // namespace propfan::runtime
