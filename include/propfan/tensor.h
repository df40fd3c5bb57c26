// Tensors that own their memory, and views of memory that someone else owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "propfan/data_type.h"
#include "propfan/device.h"

namespace propfan {

using Shape = std::vector<std::int64_t>;

/// The product of the sizes. Throws if one is negative or the product overflows.
std::int64_t element_count(const Shape& shape);
/// Writes "8x3x224x224", and "scalar" for rank 0.
std::string to_string(const Shape& shape);
Shape parse_shape(std::string_view text);

struct TensorView {
  void* data = nullptr;  // never written through when the view is an input
  DataType type = DataType::undefined;
  Shape shape;
  Shape strides = {};  // in elements; empty means dense and row-major
  Device device = Device::cpu();

  [[nodiscard]] bool is_contiguous() const;
};

/// Dense and row-major. Copies of a Tensor share its memory.
class Tensor {
 public:
  Tensor() = default;
  /// Allocates host memory, aligned to 64 bytes. Numbers are not initialised; strings are empty.
  Tensor(DataType type, Shape shape);
  /// Adopts memory, which `data` keeps alive and frees.
  Tensor(DataType type, Shape shape, std::shared_ptr<void> data, Device device = Device::cpu());

  /// A dense copy of a view of host memory.
  static Tensor copy_of(const TensorView& view);

  [[nodiscard]] DataType type() const { return type_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(size_) * size_of(type_); }

  template <class T = void>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_.get());
  }

  /// The same memory under another shape with as many elements.
  [[nodiscard]] Tensor reshaped(Shape shape) const;
  /// A host tensor converted to another type, as ONNX's Cast does. Shares memory if the type is the same.
  [[nodiscard]] Tensor converted(DataType type) const;
  /// This tensor if it is on `device`, else a finished copy there.
  [[nodiscard]] Tensor to(Device device) const;

  /// For a result of `run` on a GPU that may be dropped while work on `stream` still uses it. Without this, the next
  /// run may write to its memory, after the work on the legacy default stream and on blocking streams.
  void record_stream(Stream stream) const;

  [[nodiscard]] TensorView view() const { return {data_.get(), type_, shape_, {}, device_}; }
  operator TensorView() const { return view(); }  // NOLINT(google-explicit-constructor): tensors are passed as views

 private:
  std::shared_ptr<void> data_;
  Shape shape_;
  std::int64_t size_ = 0;
  DataType type_ = DataType::undefined;
  Device device_;
};

}  // namespace propfan
