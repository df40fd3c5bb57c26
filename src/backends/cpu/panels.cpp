// Packs and unpacks panels. The float32 export of a model that was trained in 16 bits loses
// nothing in those, and a product of a few rows takes as long as its weights take to read.
#include "backends/cpu/panels.h"

#include <atomic>
#include <cstring>

#include "core/types.h"

namespace propfan::cpu {
namespace {

/// Fewer weights stay in the cache, where widening them would only cost time.
constexpr Index least_narrow_count = (32 << 10) + 1;
/// Numbers are converted so many at a time. A line of a panel has no more.
constexpr Index stretch = 256;

void convert(MapFunction function, const void* from, void* to, Index count) { function(&from, to, count); }

/// Moves numbers of 2 or 4 bytes unchanged. The strides count numbers.
void copy_numbers(const std::byte* from, Index from_stride, std::byte* to, Index to_stride, Index count, Index bytes) {
  if (from_stride == 1 && to_stride == 1) return static_cast<void>(std::memcpy(to, from, count * bytes));
  for (; count > 0; --count, from += from_stride * bytes, to += to_stride * bytes) {
    bytes == 2 ? std::memcpy(to, from, 2) : std::memcpy(to, from, 4);
  }
}

bool holds_exactly(const Resources& resources, DataType type, std::span<const float> numbers) {
  const MapFunction narrow = resources.simd.find_narrowing(type);
  const MapFunction widen = resources.simd.find_widening(type);
  std::atomic<bool> is_exact = true;
  Split(resources, std::ssize(numbers), 0.5).run([&](Index begin, Index end, int /*slot*/) {
    std::array<std::uint16_t, stretch> halves;
    std::array<std::uint32_t, stretch> restored;
    for (; begin < end && is_exact.load(std::memory_order_relaxed); begin += stretch) {
      const Index count = std::min(stretch, end - begin);
      convert(narrow, &numbers[begin], halves.data(), count);
      convert(widen, halves.data(), restored.data(), count);
      if (std::memcmp(&numbers[begin], restored.data(), count * float_bytes) != 0) is_exact = false;
    }
  });
  return is_exact;
}

DataType find_narrowest(const Resources& resources, const Tensor& weights) {
  if (weights.type() != DataType::float32) return weights.type();
  const std::span numbers(weights.data<const float>(), weights.bytes() / sizeof(float));
  for (const DataType type : {DataType::bfloat16, DataType::float16}) {
    if (suits_narrow_panels(resources.simd, type, std::ssize(numbers)) && holds_exactly(resources, type, numbers))
      return type;
  }
  return DataType::float32;
}

/// Where each panel lies in the constant and in its packed copy, and the way from one to the other.
class PanelLayout {
 public:
  PanelLayout(const Routines& simd, RightOperand right, DataType plain_type)
      : simd_(simd),
        right_(std::move(right)),
        plain_type_(plain_type),
        plain_bytes_(static_cast<Index>(size_of(plain_type))),
        across_(divide_up(right_.columns.size, simd.panel_width)),
        batch_count_(right_.depth.size * round_up(right_.columns.size, simd.lanes)) {}

  [[nodiscard]] Panels pack(const Resources& resources, const std::byte* plain, DataType type) const {
    const auto bytes = static_cast<Index>(size_of(type));
    const std::shared_ptr<float> memory =
        resources.weights.allocate(divide_up(count_of(right_.batch) * batch_count_ * bytes, float_bytes));
    const Split split(resources, panel_count(), static_cast<double>(right_.depth.size * simd_.panel_width));
    split.run([&](Index begin, Index end, int /*slot*/) {
      for (Index item = begin; item < end; ++item) {
        const Place place = locate(item);
        const std::byte* from = plain + (place.plain * plain_bytes_);
        if (type != DataType::float32) {
          pack_narrow(from, place.columns, type, reinterpret_cast<std::byte*>(memory.get()) + (place.packed * bytes));
        } else {
          simd_.pack_panel(reinterpret_cast<const float*>(from), right_.depth.stride, right_.columns.stride,
                           right_.depth.size, place.columns, memory.get() + place.packed);
        }
      }
    });
    return {.memory = memory, .type = type};
  }

  void unpack(const Panels& panels, std::byte* plain) const {
    const MapFunction widen = panels.type != plain_type_ ? simd_.find_widening(panels.type) : nullptr;
    std::array<std::byte, stretch * float_bytes> line;
    for (Index item = 0; item < panel_count(); ++item) {
      const Place place = locate(item);
      for (Index k = 0; k < right_.depth.size; ++k) {
        const std::byte* from = panels.at(place.packed + (k * round_up(place.columns, simd_.lanes)));
        if (widen != nullptr) convert(widen, std::exchange(from, line.data()), line.data(), place.columns);
        copy_numbers(from, 1, plain + ((place.plain + (k * right_.depth.stride)) * plain_bytes_), right_.columns.stride,
                     place.columns, plain_bytes_);
      }
    }
  }

 private:
  struct Place {
    Index plain;
    Index packed;
    Index columns;
  };

  [[nodiscard]] Index panel_count() const { return count_of(right_.batch) * across_; }

  [[nodiscard]] Place locate(Index item) const {
    const Index batch = item / across_;
    const Index column = item % across_ * simd_.panel_width;
    return {.plain = offset_of(right_.batch, batch) + (column * right_.columns.stride),
            .packed = (batch * batch_count_) + (column * right_.depth.size),
            .columns = std::min(simd_.panel_width, right_.columns.size - column)};
  }

  void pack_narrow(const std::byte* from, Index columns, DataType type, std::byte* to) const {
    const MapFunction narrow = type != plain_type_ ? simd_.find_narrowing(type) : nullptr;
    const Index width = round_up(columns, simd_.lanes);
    std::array<std::byte, stretch * float_bytes> line = {};
    for (Index k = 0; k < right_.depth.size; ++k, from += right_.depth.stride * plain_bytes_, to += 2 * width) {
      copy_numbers(from, right_.columns.stride, line.data(), 1, columns, plain_bytes_);
      narrow != nullptr ? convert(narrow, line.data(), to, width) : copy_numbers(line.data(), 1, to, 1, width, 2);
    }
  }

  const Routines& simd_;
  RightOperand right_;
  DataType plain_type_;
  Index plain_bytes_;
  Index across_;       // the panels of one matrix
  Index batch_count_;  // its packed numbers
};

Panels pack(const Resources& resources, ir::Expr constant, const RightOperand& right, bool may_narrow) {
  const Tensor& weights = ir::peek_value(constant->attributes);
  const PanelLayout layout(resources.simd, right, weights.type());
  const std::string form = text("panels {} {} {} {} {} {} {}", weights.type(), may_narrow, count_of(right.batch),
                                right.depth.size, right.depth.stride, right.columns.size, right.columns.stride);
  const auto make = [&] {
    const DataType type = may_narrow ? find_narrowest(resources, weights) : DataType::float32;
    return std::make_shared<Panels>(layout.pack(resources, weights.data<const std::byte>(), type));
  };
  const auto unpack = [layout](const void* packed, void* plain) {
    layout.unpack(*static_cast<const Panels*>(packed), static_cast<std::byte*>(plain));
  };
  const auto shared =
      std::static_pointer_cast<const Panels>(resources.weights.store().get(weights, form, make, unpack));
  return {.memory = {shared, shared->memory.get()}, .type = shared->type};
}

}  // namespace

bool suits_narrow_panels(const Routines& simd, DataType type, Index count) {
  return is_half(type) && count >= least_narrow_count && simd.find_widening(type) != nullptr;
}

Packed pack_right(const Resources& resources, ir::Expr constant, const RightOperand& right) {
  return pack(resources, constant, right, false).memory;
}

Panels pack_narrowest(const Resources& resources, ir::Expr constant, const RightOperand& right) {
  return pack(resources, constant, right, true);
}

void read_column(const Routines& simd, const Panels& panels, const RightOperand& right, Index column, DataType type,
                 std::byte* to) {
  const Index depth = right.depth.size;
  const Index first = column / simd.panel_width * simd.panel_width;
  const Index stride = round_up(std::min(simd.panel_width, right.columns.size - first), simd.lanes);
  const Index start = (first * depth) + (column - first);
  if (type == panels.type) return copy_numbers(panels.at(start), stride, to, 1, depth, Index(size_of(type)));
  std::array<std::byte, stretch * 2> halves;
  for (Index k = 0; k < depth; k += stretch) {
    const Index count = std::min(stretch, depth - k);
    copy_numbers(panels.at(start + (k * stride)), stride, halves.data(), 1, count, 2);
    convert(simd.find_widening(panels.type), halves.data(), to + (k * float_bytes), count);
  }
}

}  // namespace propfan::cpu
