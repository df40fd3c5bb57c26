// Warpgroup products name each accumulator as an operand, so their source is written for each width.
#include "backends/cuda/tactics/hopper.h"

namespace propfan::cuda {
namespace {

/// The instruction up to its accumulators, and their constraints.
std::pair<std::string, std::string> instruction(DataType type, std::int64_t columns) {
  std::vector<std::string> numbers;
  std::vector<std::string> operands;
  for (std::int64_t i = 0; i < columns / 2; ++i) {
    numbers.push_back(text("%{}", i));
    operands.push_back(text("\"+{}\"(sums[{}])", type == DataType::int8 ? 'r' : 'f', i));
  }
  const char* operand = type == DataType::float16    ? "f16"
                        : type == DataType::bfloat16 ? "bf16"
                        : type == DataType::float32  ? "tf32"
                        : type == DataType::int8     ? "s8"
                                                     : "e4m3";
  return {text("wgmma.mma_async.sync.aligned.m64n{0}k{1}.{2}.{3}.{3} {{{4}}}", columns, 32 / size_of(type),
               type == DataType::int8 ? "s32" : "f32", operand, join(numbers)),
          join(operands)};
}

}  // namespace

std::string multiply_source(DataType type, std::int64_t columns) {
  const auto [head, sums] = instruction(type, columns);
  const std::int64_t next = columns / 2;
  // Floats have signs to choose, and 16-bit ones also transposes.
  const char* options = type == DataType::int8 ? "" : size_of(type) == 2 ? ", 1, 1, 0, 0" : ", 1, 1";
  return text(R"(INLINE void multiply({5} (&sums)[{0}], uint64 a, uint64 b, int accumulate = 1) {{
  asm volatile("{{.reg .pred more; setp.ne.b32 more, %{2}, 0; {3}, %{0}, %{1}, more{6};}}"
               : {4} : "l"(a), "l"(b), "r"(accumulate));
}}
)",
              next, next + 1, next + 2, head, sums, type == DataType::int8 ? "int" : "float", options);
}

std::string multiply_held_source(DataType type, std::int64_t columns) {
  const auto [head, sums] = instruction(type, columns);
  const std::int64_t next = columns / 2;
  return text(R"(INLINE void multiply_held(float (&sums)[{0}], const unsigned (&a)[4], uint64 b) {{
  asm volatile("{5}, {{%{0}, %{1}, %{2}, %{3}}}, %{4}, 1, 1, 1, 1;"
               : {6} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
)",
              next, next + 1, next + 2, next + 3, next + 4, head, sums);
}

CUtensorMapDataType copied_type(DataType type) {
  if (type == DataType::float32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return size_of(type) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

std::int64_t box_row_bytes(std::int64_t bytes) { return bytes <= 32 ? 32 : bytes <= 64 ? 64 : 128; }

CUtensorMapSwizzle swizzle_of(std::int64_t row_bytes) {
  return row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
         : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                           : CU_TENSOR_MAP_SWIZZLE_128B;
}

MapEncoder tile_encoder(std::size_t input, DataType type, const Shape& sizes, const Shape& strides, std::int64_t rows,
                        std::int64_t row_bytes) {
  std::array<cuuint64_t, 5> extents{};
  std::array<cuuint64_t, 5> byte_strides{};
  for (std::size_t i = 0; i < sizes.size(); ++i) extents.at(i) = static_cast<cuuint64_t>(sizes[i]);
  for (std::size_t i = 0; i < strides.size(); ++i)
    byte_strides.at(i) = size_of(type) * static_cast<cuuint64_t>(strides[i]);
  const std::array<cuuint32_t, 5> box = {static_cast<cuuint32_t>(row_bytes / size_of(type)),
                                         static_cast<cuuint32_t>(rows), 1, 1, 1};
  const auto rank = static_cast<cuuint32_t>(sizes.size());
  return [=](CUtensorMap& map, const runtime::Arguments& arguments) {
    constexpr std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
    check(driver().cuTensorMapEncodeTiled(&map, copied_type(type), rank, arguments.inputs[input], extents.data(),
                                          byte_strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                          swizzle_of(row_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a tensor");
  };
}

}  // namespace propfan::cuda
