// Tensors, views and values.
#include "propfan/tensor.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "core/guard.h"
#include "core/pages.h"
#include "core/types.h"
#include "propfan/value.h"

namespace propfan {
namespace {

std::atomic<TransferFunction> transfer_function = nullptr;

bool on_host(Device device) { return device.kind != Device::Kind::cuda; }

std::shared_ptr<void> allocate(DataType type, const Shape& shape, std::int64_t count) {
  constexpr std::size_t alignment = 64;
  if (size_of(type) == 0) fail(ErrorCode::invalid_argument, "a tensor needs a data type");
  std::size_t bytes = 0;
  void* data = nullptr;
  if (!__builtin_mul_overflow(static_cast<std::size_t>(count), size_of(type), &bytes) && bytes < (1ULL << 62U)) {
    data = allocate_aligned((bytes / alignment + 1) * alignment, alignment);
  }
  if (data == nullptr) fail(ErrorCode::out_of_memory, "no memory for a {} tensor of {}", type, to_string(shape));
  if (type != DataType::string) return {data, std::free};
  std::uninitialized_default_construct_n(static_cast<std::string*>(data), count);
  return {data, [count](void* strings) {
            std::destroy_n(static_cast<std::string*>(strings), count);
            std::free(strings);  // NOLINT(cppcoreguidelines-no-malloc): from allocate_aligned
          }};
}

void copy_elements(const char* from, char* to, DataType type, std::int64_t count) {
  if (type == DataType::string) {
    std::copy_n(reinterpret_cast<const std::string*>(from), count, reinterpret_cast<std::string*>(to));
  } else {
    std::memcpy(to, from, static_cast<std::size_t>(count) * size_of(type));
  }
}

/// Returns the end of what it wrote.
char* copy_strided(const TensorView& view, std::size_t axis, const char* from, char* to) {
  const auto size = static_cast<std::int64_t>(size_of(view.type));
  const bool is_run = axis + 1 == view.shape.size() && view.strides[axis] == 1;
  if (is_run || axis == view.shape.size()) {
    const std::int64_t count = is_run ? view.shape[axis] : 1;
    copy_elements(from, to, view.type, count);
    return to + (count * size);
  }
  for (std::int64_t i = 0; i < view.shape[axis]; ++i) {
    to = copy_strided(view, axis + 1, from + (i * view.strides[axis] * size), to);
  }
  return to;
}

}  // namespace

std::int64_t element_count(const Shape& shape) {
  std::int64_t count = 1;
  bool overflow = false;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) fail(ErrorCode::invalid_argument, "the shape {} has a negative size", to_string(shape));
    empty = empty || size == 0;
    overflow = __builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count) || overflow;
  }
  // Also if it is empty, since its strides would overflow.
  if (overflow) fail(ErrorCode::invalid_argument, "the shape {} has too many elements", to_string(shape));
  return empty ? 0 : count;
}

bool TensorView::is_contiguous() const {
  if (strides.empty()) return true;
  if (strides.size() != shape.size()) {
    fail(ErrorCode::invalid_input, "a view of shape {} has {} strides", to_string(shape), strides.size());
  }
  if (element_count(shape) == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

Tensor::Tensor(DataType type, Shape shape) try : shape_(std::move(shape)), size_(element_count(shape_)), type_(type) {
  data_ = allocate(type_, shape_, size_);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

Tensor::Tensor(DataType type, Shape shape, std::shared_ptr<void> data, Device device)
    : data_(std::move(data)), shape_(std::move(shape)), size_(element_count(shape_)), type_(type), device_(device) {}

Tensor Tensor::copy_of(const TensorView& view) try {
  if (!on_host(view.device)) {
    fail(ErrorCode::invalid_argument, "copy_of takes host memory, but the view is on {}", to_string(view.device));
  }
  Tensor result(view.type, view.shape);
  if (result.size() == 0) return result;
  if (view.is_contiguous()) {
    copy_elements(static_cast<const char*>(view.data), result.data<char>(), view.type, result.size());
  } else {
    copy_strided(view, 0, static_cast<const char*>(view.data), result.data<char>());
  }
  return result;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

Tensor Tensor::reshaped(Shape shape) const {
  if (element_count(shape) != size_) {
    fail(ErrorCode::invalid_argument, "cannot reshape {} to {}", to_string(shape_), to_string(shape));
  }
  return {type_, std::move(shape), data_, device_};
}

Tensor Tensor::converted(DataType type) const try {
  if (type == type_) return *this;
  if (!on_host(device_)) {
    fail(ErrorCode::invalid_argument, "only host tensors can be converted, but this is on {}", to_string(device_));
  }
  Tensor result(type, shape_);
  convert(data(), type_, result.data(), type, size_);
  return result;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

Tensor Tensor::to(Device device) const try {
  if (device == device_ || (on_host(device) && on_host(device_))) return *this;
  const TransferFunction transfer = transfer_function;
  PROPFAN_ASSERT(transfer != nullptr);
  return transfer(*this, device);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

void set_transfer_function(TransferFunction function) { transfer_function = function; }

const Tensor& Value::tensor() const {
  if (kind_ != Kind::tensor) {
    fail(ErrorCode::invalid_input, "expected a tensor, but got {}",
         kind_ == Kind::none ? "an empty optional" : "a sequence");
  }
  return tensor_;
}

const std::vector<Tensor>& Value::sequence() const {
  if (kind_ != Kind::sequence) {
    fail(ErrorCode::invalid_input, "expected a sequence, but got {}",
         kind_ == Kind::none ? "an empty optional" : "a tensor");
  }
  return sequence_;
}

}  // namespace propfan
