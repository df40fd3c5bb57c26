// From a tile of int32 sums to the results of a product of bytes.
// Highway includes this file once for each instruction set.
#if defined(PROPFAN_CPU_BYTE_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PROPFAN_CPU_BYTE_EPILOGUE_INL_H
#undef PROPFAN_CPU_BYTE_EPILOGUE_INL_H
#else
#define PROPFAN_CPU_BYTE_EPILOGUE_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/simd/math-inl.h"

#if HWY_TARGET == HWY_AVX3_DL || HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {

constexpr hn::RebindToSigned<Floats> words;
using Words = hn::Vec<decltype(words)>;

constexpr Index tile_vectors = HWY_TARGET == HWY_AVX3_DL ? 4 : 2;
constexpr Index panel_width = tile_vectors * lanes;
/// The most rows that are finished at once. A single tile would not pay for setting that up.
constexpr Index finish_rows = 8 * tile_rows;

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_some(Tag tag, const void* from, Index at, Index count) {
  const auto* first = static_cast<const hn::TFromD<Tag>*>(from) + at;
  return count == lanes ? hn::LoadU(tag, first) : hn::LoadN(tag, first, count);
}

template <DataType Type>
HWY_INLINE Vector load_residual(const void* residual, Index at, Index count) {
  if constexpr (Type == DataType::float32) {
    return load_some(floats, residual, at, count);
  } else if constexpr (Type == DataType::float16) {
    return hn::PromoteTo(floats, load_some(hn::Rebind<hwy::float16_t, Floats>(), residual, at, count));
  } else {
    return hn::ConvertTo(floats,
                         hn::PromoteTo(words, load_some(hn::Rebind<std::int8_t, Floats>(), residual, at, count)));
  }
}

/// Clamps results and stores them as floats.
class FloatWriter {
 public:
  HWY_INLINE FloatWriter(Activation::Clamp clamp, float* to, Index stride) : limits_(clamp), to_(to), stride_(stride) {}

  HWY_INLINE void write(Vector x, Index row, Index at, Index count) const {
    store(limits_.clamp(x), to_ + row * stride_ + at, count);
  }

 private:
  Limits limits_;
  float* to_;
  Index stride_;
};

/// Stores results as codes. Adding `rounder` rounds, and leaves the integer in the low bits. Rounding keeps the order
/// of numbers, so a clamp only narrows the range at which they saturate.
class CodeWriter {
 public:
  HWY_INLINE CodeWriter(const ByteEpilogue& epilogue, std::uint8_t* to)
      : factor_(epilogue.result_factor),
        zero_(epilogue.result_zero),
        low_(rounder - (epilogue.result_type == DataType::int8 ? 128.0F : 0.0F)),
        high_(low_ + 255),
        to_(to),
        stride_(epilogue.stride) {
    const Activation::Clamp clamp = epilogue.activation.clamp;
    if (clamp != Activation::Clamp::none) low_ = rounder + zero_;
    if (clamp == Activation::Clamp::relu6) high_ = std::min(high_, std::fma(6.0F, factor_, rounder) + zero_);
  }

  HWY_INLINE void write(Vector x, Index row, Index at, Index count) const {
    const Vector rounded = hn::Add(hn::MulAdd(x, splat(factor_), splat(rounder)), splat(zero_));
    store_low_bytes(hn::BitCast(words, at_most(at_least(rounded, low_), high_)), to_ + (row * stride_) + at, count);
  }

 private:
  float factor_;
  float zero_;
  float low_;
  float high_;
  std::uint8_t* to_;
  Index stride_;
};

/// What each sum of these columns lacks.
HWY_INLINE Words column_offsets(const BytePanelProduct& product, Index at, Index count) {
  const Words given = product.offsets != nullptr ? load_some(words, product.offsets, at, count) : hn::Zero(words);
  return hn::NegMulAdd(hn::Set(words, product.left_zero), load_some(words, product.panel, at, lanes), given);
}

template <DataType Residual, class Writer>
HWY_INLINE void write_tile(const BytePanelProduct& product, const std::int32_t* sums, Index first, Index rows,
                           const Writer writer) {
  const Index stride = product.epilogue.stride;
  const Vector residual_scale = splat(product.epilogue.residual_scale);
  const float code_scale = product.epilogue.code_scale;
  const Vector code_shift = splat(product.epilogue.code_shift);
  const void* residual = product.residual;
  for_each_vector(product.columns, [&](Index at, Index count) PROPFAN_INLINED {
    const Words offset = column_offsets(product, at, count);
    const Vector scale = load(product.scales + at, count);
    const Vector bias = load(product.biases + at, count);
    for (Index row = 0; row < rows; ++row) {
      const Words sum = hn::Add(hn::Load(words, sums + row * panel_width + at), offset);
      Vector x = hn::MulAdd(hn::ConvertTo(floats, sum), scale, bias);
      if (code_scale != 0) x = hn::MulAdd(hn::Round(at_most(at_least(x, -128), 127)), splat(code_scale), code_shift);
      if constexpr (Residual != DataType::undefined) {
        x = hn::MulAdd(load_residual<Residual>(residual, first + row * stride + at, count), residual_scale, x);
      }
      writer.write(x, row, at, count);
    }
  });
}

template <DataType Residual>
void finish_floats(const BytePanelProduct& product, const std::int32_t* sums, Index first_row, Index rows) {
  const ByteEpilogue& epilogue = product.epilogue;
  const Index first = product.first + first_row * epilogue.stride;
  float* to = static_cast<float*>(product.result) + first;
  write_tile<Residual>(product, sums, first, rows, FloatWriter(epilogue.activation.clamp, to, epilogue.stride));
  if (epilogue.activation.function != nullptr) epilogue.activation.function(to, rows, product.columns, epilogue.stride);
  for (Index row = 0; epilogue.result_factor != 1 && row < rows; ++row, to += epilogue.stride) {
    for (Index at = 0; at < product.columns; ++at) to[at] *= epilogue.result_factor;
  }
}

template <DataType Residual>
void finish_codes(const BytePanelProduct& product, const std::int32_t* sums, Index first_row, Index rows) {
  const ByteEpilogue& epilogue = product.epilogue;
  const Index first = product.first + first_row * epilogue.stride;
  const CodeWriter writer(epilogue, static_cast<std::uint8_t*>(product.result) + first);
  if (epilogue.activation.function == nullptr) return write_tile<Residual>(product, sums, first, rows, writer);
  HWY_ALIGN float reals[finish_rows * panel_width];
  write_tile<Residual>(product, sums, first, rows, FloatWriter(Activation::Clamp::none, reals, panel_width));
  epilogue.activation.function(reals, rows, product.columns, panel_width);
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(product.columns, [&](Index at, Index count) PROPFAN_INLINED {
      writer.write(load(reals + row * panel_width + at, count), row, at, count);
    });
  }
}

inline void finish_sums(const BytePanelProduct& product, const std::int32_t* sums, Index first_row, Index rows) {
  const Index stride = product.epilogue.stride;
  std::int32_t* to = static_cast<std::int32_t*>(product.result) + product.first + first_row * stride;
  for_each_vector(product.columns, [&](Index at, Index count) PROPFAN_INLINED {
    const Words offset = column_offsets(product, at, count);
    for (Index row = 0; row < rows; ++row) {
      hn::StoreN(hn::Add(hn::Load(words, sums + row * panel_width + at), offset), words, to + row * stride + at, count);
    }
  });
}

/// `sums` has `rows` rows, a whole panel's width apart.
using Finish = void (*)(const BytePanelProduct& product, const std::int32_t* sums, Index first_row, Index rows);

template <DataType Residual>
Finish finish_with(DataType result) {
  return result == DataType::float32 ? finish_floats<Residual> : finish_codes<Residual>;
}

inline Finish choose_finish(const ByteEpilogue& epilogue) {
  const DataType result = epilogue.result_type;
  if (result == DataType::int32) return finish_sums;
  if (epilogue.residual_type == DataType::int8) return finish_with<DataType::int8>(result);
  if (epilogue.residual_type == DataType::float16) return finish_with<DataType::float16>(result);
  if (epilogue.residual_type == DataType::float32) return finish_with<DataType::float32>(result);
  return finish_with<DataType::undefined>(result);
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
