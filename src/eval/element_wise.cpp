// Map, Iota and Random, a block at a time in the compute type.
#include <algorithm>
#include <array>
#include <string>

#include "eval/copy.h"
#include "eval/text_numbers.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

constexpr std::int64_t block_size = 1024;

/// Which of the domains in PROPFAN_SCALAR_OPS can be computed in T.
template <class T>
struct Holds {
  static constexpr bool floats = scalar::is_real<T>;
  static constexpr bool integers = !floats, bits = !floats, booleans = !floats;
  static constexpr bool numbers = true, ordered = true, anything = true;
};

template <class T>
void map_numbers(const Call& call, std::int64_t count) {
  const DataType from = call.input_type(0);
  const DataType to = call.output_type();
  std::array<std::array<T, block_size>, 3> blocks;
  for (std::int64_t start = 0; start < count; start += block_size) {
    const std::int64_t size = std::min(block_size, count - start);
    std::array<const T*, 2> operands{};
    for (std::size_t index = 0; index < call.node.inputs.size(); ++index) {
      const void* source = element_at(call.inputs[index], from, start);
      if (from != type_of<T>) convert(source, from, blocks[index].data(), type_of<T>, size);
      operands[index] = from == type_of<T> ? static_cast<const T*>(source) : blocks[index].data();
    }
    void* target = element_at(call.outputs[0], to, start);
    T* result = to == type_of<T> ? static_cast<T*>(target) : blocks[2].data();
    apply(call.node.scalar, operands[0], operands[1], result, size);
    if (to != type_of<T>) convert(result, type_of<T>, target, to, size, false);
  }
}

void select(const Call& call, std::int64_t count) {
  const DataType type = call.output_type();
  const auto* conditions = static_cast<const std::uint8_t*>(call.inputs[0]);
  for (std::int64_t start = 0, end = 0; start < count; start = end) {
    while (end < count && conditions[end] == conditions[start]) ++end;
    const void* chosen = call.inputs[conditions[start] != 0 ? 1 : 2];
    copy_elements(type, element_at(chosen, type, start), element_at(call.outputs[0], type, start), end - start);
  }
}

void cast(const Call& call, std::int64_t count) {
  const DataType from = call.input_type(0);
  const DataType to = call.output_type();
  if (from == to) return copy_elements(to, call.inputs[0], call.outputs[0], count);
  if (to == DataType::string) {
    return print_numbers(call.inputs[0], from, {static_cast<std::string*>(call.outputs[0]), std::size_t(count)});
  }
  const bool saturate = call.attributes().flag("saturate");
  if (from != DataType::string) return convert(call.inputs[0], from, call.outputs[0], to, count, saturate);
  try {
    parse_numbers({static_cast<const std::string*>(call.inputs[0]), std::size_t(count)}, call.outputs[0], to, saturate);
  } catch (const Error& error) {
    rethrow_within(error, describe(call.node));
  }
}

void bitcast(const Call& call, std::int64_t count) {
  const DataType type = call.output_type();
  const int bits = bit_width(type);
  if (bits >= 8) return copy_elements(type, call.inputs[0], call.outputs[0], count);
  // Narrow integers are stored by value, so the unused bits of the byte depend on the type.
  const DataType stored = is_integer(type) ? type : DataType::uint4;
  convert(call.inputs[0], DataType::uint8, call.outputs[0], stored, count);
}

template <class From, class To, class Function>
void map_pairs(const Call& call, std::int64_t count, const Function& function) {
  const auto* a = static_cast<const From*>(call.inputs[0]);
  std::transform(a, a + count, static_cast<const From*>(call.inputs[1]), static_cast<To*>(call.outputs[0]), function);
}

}  // namespace

template <class T>
void apply(ir::Scalar op, const T* a, const T* b, T* result, std::int64_t count) {
#define PROPFAN_OPERANDS_1 a[index]
#define PROPFAN_OPERANDS_2 a[index], b[index]
#define PROPFAN_CASE(name, operands, domain, boolean)                              \
  case ir::Scalar::name:                                                           \
    if constexpr (Holds<T>::domain) {                                              \
      for (std::int64_t index = 0; index < count; ++index) {                       \
        result[index] = static_cast<T>(scalar::name(PROPFAN_OPERANDS_##operands)); \
      }                                                                            \
      return;                                                                      \
    }                                                                              \
    break;
  switch (op) {
    PROPFAN_SCALAR_OPS(PROPFAN_CASE)
    default:
      break;
  }
#undef PROPFAN_CASE
#undef PROPFAN_OPERANDS_1
#undef PROPFAN_OPERANDS_2
  fail(ErrorCode::internal, "cannot compute {} in {}", to_string(op), type_of<T>);
}

template void apply(ir::Scalar, const double*, const double*, double*, std::int64_t);
template void apply(ir::Scalar, const std::int64_t*, const std::int64_t*, std::int64_t*, std::int64_t);
template void apply(ir::Scalar, const std::uint64_t*, const std::uint64_t*, std::uint64_t*, std::int64_t);

void map(const Call& call) {
  const std::int64_t count = element_count(call.output_shape());
  switch (call.node.scalar) {
    case ir::Scalar::select:
      return select(call, count);
    case ir::Scalar::cast:
      return cast(call, count);
    case ir::Scalar::bitcast:
      return bitcast(call, count);
    case ir::Scalar::check_index:
      return map_pairs<std::int64_t, std::int64_t>(
          call, count, [&](std::int64_t index, std::int64_t size) { return checked_index(call.node, index, size); });
    default:
      break;
  }
  const DataType type = call.input_type(0);
  if (type == DataType::string) {
    PROPFAN_ASSERT(call.node.scalar == ir::Scalar::equal);
    return map_pairs<std::string, std::uint8_t>(call, count, std::equal_to<>());
  }
  if (compute_type(type) == DataType::float32) return map_numbers<float>(call, count);
  with_wide_type(type, [&]<class T>(T) { map_numbers<T>(call, count); });
}

void iota(const Call& call) {
  std::vector<std::int64_t> values(call.output_shape()[0]);
  for (std::int64_t index = 0; index < std::ssize(values); ++index) values[index] = index;
  store(call, values);
}

void random(const Call& call, ir::RandomKeys keys) {
  const bool normal = call.attributes().flag("normal");
  const std::int64_t count = element_count(call.output_shape());
  const std::int64_t stream = call.attributes().integer("stream");
  const std::uint64_t key = (stream < 0 ? keys.seeded : keys.unseeded) + static_cast<std::uint64_t>(stream);
  auto* result = static_cast<float*>(call.outputs[0]);
  for (std::int64_t index = 0; index < count; ++index) result[index] = scalar::random(key, index, normal);
}

}  // namespace propfan::eval
