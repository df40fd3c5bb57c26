// Plain loops over the formulas of ir/scalar_math.h, for what has no vector code.
#include "backends/cpu/maps.h"

#include <cmath>
#include <type_traits>

#include "backends/cpu/codes.h"
#include "core/types.h"
#include "ir/build.h"

namespace propfan::cpu {
namespace {

using ir::Scalar;
using Boolean = std::uint8_t;

// Which working types each domain of PROPFAN_SCALAR_OPS has.
template <class T>
struct Domains {
  static constexpr bool floats = std::is_same_v<T, float>;
  static constexpr bool integers = std::is_same_v<T, std::int64_t>;
  static constexpr bool booleans = std::is_same_v<T, Boolean>;
  static constexpr bool numbers = floats || integers;
  static constexpr bool bits = integers || booleans;
  static constexpr bool ordered = true;
  static constexpr bool anything = true;
};

template <class T, class Result, int Operands, class Formula>
void loop(const void* const* operands, void* result, Index count) {
  const auto* a = static_cast<const T*>(operands[0]);
  const auto* b = static_cast<const T*>(operands[Operands - 1]);
  auto* y = static_cast<Result*>(result);
  for (Index i = 0; i < count; ++i) {
    if constexpr (Operands == 1) {
      y[i] = static_cast<Result>(Formula{}(a[i]));
    } else {
      y[i] = static_cast<Result>(Formula{}(a[i], b[i]));
    }
  }
}

template <class T>
void select_loop(const void* const* operands, void* result, Index count) {
  const auto* conditions = static_cast<const Boolean*>(operands[0]);
  const auto* a = static_cast<const T*>(operands[1]);
  const auto* b = static_cast<const T*>(operands[2]);
  for (Index i = 0; i < count; ++i) static_cast<T*>(result)[i] = conditions[i] != 0 ? a[i] : b[i];
}

template <class T>
MapFunction find_loop(Scalar op) {
#define PROPFAN_OFFER_LOOP(name, operands, domain, boolean)                                    \
  if constexpr (Domains<T>::domain) {                                                          \
    const auto formula = [](auto... x) { return scalar::name(x...); };                         \
    using Result = std::conditional_t<boolean, Boolean, T>;                                    \
    if (op == Scalar::name) return loop<T, Result, operands, std::decay_t<decltype(formula)>>; \
  }
  PROPFAN_SCALAR_OPS(PROPFAN_OFFER_LOOP)
#undef PROPFAN_OFFER_LOOP
  return op == Scalar::select ? select_loop<T> : nullptr;
}

/// If `x` is `op` of a float32 and a uniform number, stores the number and moves on to the other operand.
bool take(ir::Expr& x, Scalar op, float& number) {
  const std::optional<double> value = x.is(op) ? ir::uniform_value(x->input(1)) : std::nullopt;
  if (!value || x.element() != DataType::float32) return false;
  number = static_cast<float>(*value);
  x = x->input(0);
  return true;
}

std::optional<Chain> find_decoding(const Routines& simd, ir::Expr x) {
  std::array<float, 8> numbers = {0, 1};
  const bool is_scaled = take(x, Scalar::mul, numbers[1]);
  const bool is_shifted = take(x, Scalar::add, numbers[0]);
  if ((!is_scaled && !is_shifted) || !x.is(Scalar::cast) || !is_byte(x->input(0).element())) return std::nullopt;
  return Chain{x->input(0), x->input(0).element() == DataType::int8 ? simd.decode_int8 : simd.decode_uint8, numbers};
}

/// `x` is what is clamped to the whole range of `type`.
std::optional<Chain> find_encoding_by_operands(const Routines& simd, ir::Expr x, DataType type) {
  if (!x.is(Scalar::add) || !x->input(0).is(Scalar::round) || !x->input(0)->input(0).is(Scalar::div)) {
    return std::nullopt;
  }
  const ir::Expr steps = x->input(0)->input(0);
  if (ir::uniform_value(steps->input(1)) && ir::uniform_value(x->input(1))) return std::nullopt;
  const MapFunction function = type == DataType::int8 ? simd.encode_int8 : simd.encode_uint8;
  return Chain{steps->input(0), function, {}, {steps->input(1), x->input(1)}};
}

std::optional<Chain> find_encoding(const Routines& simd, ir::Expr x, DataType type) {
  std::array<float, 8> numbers = {1, 0, 0, 0};
  if (!take(x, Scalar::min, numbers[3])) return std::nullopt;
  if (x.is(Scalar::relu)) {
    x = x->input(0);
  } else if (!take(x, Scalar::max, numbers[2])) {
    return std::nullopt;
  }
  if (const float lowest = type == DataType::int8 ? -128 : 0; numbers[2] == lowest && numbers[3] == lowest + 255) {
    if (std::optional<Chain> chain = find_encoding_by_operands(simd, x, type)) return chain;
  }
  take(x, Scalar::add, numbers[1]);
  if (!x.is(Scalar::round) || !(std::abs(numbers[2]) <= 256 && std::abs(numbers[3]) <= 256)) return std::nullopt;
  x = x->input(0);
  take(x, Scalar::div, numbers[0]);
  if (x.is(Scalar::add)) {
    const std::optional<Chain> a = find_decoding(simd, x->input(0));
    const std::optional<Chain> b = find_decoding(simd, x->input(1));
    if (a && b && a->function == simd.decode_int8 && b->function == simd.decode_int8) {
      std::copy_n(a->numbers.begin(), 2, &numbers[4]);
      std::copy_n(b->numbers.begin(), 2, &numbers[6]);
      return Chain{.source = a->source, .function = simd.add_codes, .numbers = numbers, .operands = {b->source}};
    }
  }
  return Chain{x, simd.encode_byte, numbers};
}

}  // namespace

std::optional<Chain> find_chain(const Routines& simd, ir::Expr x) {
  return x.is(Scalar::cast) && is_byte(x.element()) ? find_encoding(simd, x->input(0), x.element())
                                                    : find_decoding(simd, x);
}

DataType working_type(DataType type) {
  if (type == DataType::float32 || type == DataType::boolean) return type;
  if (is_half(type)) return DataType::float32;
  return is_integer(type) && type != DataType::uint64 ? DataType::int64 : DataType::undefined;
}

MapFunction find_map(const Routines& simd, Scalar op, DataType type) {
  if (type == DataType::int64 || type == DataType::boolean) {
    if (const MapFunction vectorised = simd.find_integer_map(op, type)) return vectorised;
    return type == DataType::int64 ? find_loop<std::int64_t>(op) : find_loop<Boolean>(op);
  }
  if (type != DataType::float32) return nullptr;
  if (const MapFunction vectorised = simd.find_function(op)) return vectorised;
  const MapFunction vectorised = simd.find_map(op);
  return vectorised != nullptr ? vectorised : find_loop<float>(op);
}

MapFunction find_cast(const Routines& simd, DataType from, DataType to) {
  if (const MapFunction function = simd.find_integer_cast(from, to)) return function;
  if (to == DataType::float32) return simd.find_widening(from);
  return from == DataType::float32 ? simd.find_narrowing(to) : nullptr;
}

bool can_map(const Routines& simd, const ir::Node& node) {
  if (node.scalar == Scalar::cast || node.scalar == Scalar::check_index) return true;
  return find_map(simd, node.scalar, working_type(node.inputs.back().element())) != nullptr;
}

}  // namespace propfan::cpu
