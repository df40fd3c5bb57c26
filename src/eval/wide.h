// Arithmetic on tensors that have been widened to double, int64 or uint64, so that each loop is compiled three times.
#pragma once

#include <limits>

#include "eval/call.h"
#include "ir/scalar_ops.h"

namespace propfan::eval {

template <class T>
constexpr DataType type_of = std::is_same_v<T, float>          ? DataType::float32
                             : std::is_same_v<T, double>       ? DataType::float64
                             : std::is_same_v<T, std::int64_t> ? DataType::int64
                                                               : DataType::uint64;

/// Calls `function` with a zero of the wide type that holds every value of `type`.
template <class Function>
void with_wide_type(DataType type, const Function& function) {
  if (is_float(type)) return function(double{});
  if (type == DataType::uint64) return function(std::uint64_t{});
  function(std::int64_t{});
}

template <class T>
std::vector<T> load(const void* data, DataType type, std::int64_t count) {
  std::vector<T> values(count);
  if (count > 0) convert(data, type, values.data(), type_of<T>, count);
  return values;
}

/// Empty for an input that is not there.
template <class T>
std::vector<T> load(const Call& call, std::size_t input) {
  if (!call.node.input(input)) return {};
  return load<T>(call.inputs[input], call.input_type(input), element_count(call.input_shape(input)));
}

template <class T>
void store(const Call& call, const std::vector<T>& values) {
  convert(values.data(), type_of<T>, call.outputs[0], call.output_type(), std::ssize(values), false);
}

/// The operation that a node's attribute "op" names; "mean" adds.
template <class T>
struct Combiner {
  T (*combine)(T, T) = scalar::add<T>;
  T identity = 0;
  bool is_mean = false;

  explicit Combiner(const Call& call) {
    const std::string& op = call.attributes().text("op");
    const DataType type = call.input_type(0);
    is_mean = op == "mean";
    if (op == "mul") {
      combine = scalar::mul<T>;
      identity = 1;
    } else if (op == "min") {
      combine = scalar::min<T>;
      identity = highest(type);
    } else if (op == "max") {
      combine = scalar::max<T>;
      identity = is_float(type) ? -highest(type) : is_signed_integer(type) ? -highest(type) - 1 : 0;
    }
  }

  [[nodiscard]] T finish(T total, std::int64_t count) const {
    return is_mean ? scalar::div(total, static_cast<T>(count)) : total;
  }

 private:
  static T highest(DataType type) {
    if (is_float(type)) return std::numeric_limits<T>::infinity();
    return static_cast<T>(~std::uint64_t{0} >> (64 - bit_width(type) + (is_signed_integer(type) ? 1 : 0)));
  }
};

/// Applies an operation of scalar_math.h to `count` elements. `b` is unused if it has one operand, and `result` may
/// be `a`. Booleans come out as 0 and 1.
template <class T>
void apply(ir::Scalar op, const T* a, const T* b, T* result, std::int64_t count);

/// A block of a row-major matrix.
template <class T>
struct Rows {
  T* data;
  std::int64_t stride;

  T* operator[](std::int64_t row) const { return data + row * stride; }
};

/// c [m, n] += a [m, k] * b [k, n]
template <class T>
void add_product(Rows<const T> a, Rows<const T> b, Rows<T> c, std::int64_t m, std::int64_t n, std::int64_t k);

/// Replaces scores by their softmax, or its logarithm.
void softmax_row(std::span<double> row, bool log);

}  // namespace propfan::eval
