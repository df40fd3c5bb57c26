// The caller's tensors.
#include "engine/buffers.h"

#include <algorithm>

#include "core/types.h"

namespace propfan::engine {
namespace {

using runtime::Executor;
using runtime::is_borrowed;
using runtime::Slot;

bool has_plain_booleans(const void* data, std::size_t size) {
  constexpr std::size_t lot = 256;  // a constant, so that the compiler takes vectors
  std::span bytes(static_cast<const std::uint8_t*>(data), size);
  std::uint8_t bits = 0;
  for (; bytes.size() >= lot; bytes = bytes.subspan(lot)) {
    for (const std::uint8_t byte : bytes.first<lot>()) bits |= byte;
  }
  for (const std::uint8_t byte : bytes) bits |= byte;
  return bits <= 1;
}

Tensor plain_booleans(const void* data, const Shape& shape) {
  Tensor plain(DataType::boolean, shape);
  convert(data, DataType::uint8, plain.data(), DataType::boolean, plain.size());
  return plain;
}

Tensor hand_over_tensor(Slot& slot, Executor& executor, bool to_host, std::vector<Tensor>& keep) {
  if (slot.fresh && slot.device.use_count() == (slot.host == slot.device ? 2 : 1)) {
    return {slot.type, slot.shape, slot.device, executor.memory_device()};
  }
  const bool on_host = to_host || slot.type == DataType::string || executor.shares_host_memory();
  Tensor& result = keep.emplace_back(
      on_host ? Tensor(slot.type, slot.shape)
              : Tensor(slot.type, slot.shape, executor.allocate_result(slot.bytes()), executor.memory_device()));
  if (on_host && slot.device && slot.bytes() != 0 && !executor.shares_host_memory()) {
    executor.work().fetch(result, slot.device.get());
  } else {
    executor.copy_out(slot, result.data(), on_host);
  }
  return result;
}

}  // namespace

Extent::Extent(const TensorView& view) : on_gpu(is_on_gpu(view)) {
  const std::int64_t count = element_count(view.shape);
  if (count == 0) return;
  std::int64_t lowest = 0;
  std::int64_t highest = view.strides.empty() ? count - 1 : 0;
  for (std::size_t axis = 0; axis < view.strides.size(); ++axis) {
    (view.strides[axis] < 0 ? lowest : highest) += (view.shape[axis] - 1) * view.strides[axis];
  }
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  begin = address + static_cast<std::uintptr_t>(lowest) * size_of(view.type);
  end = address + static_cast<std::uintptr_t>(highest + 1) * size_of(view.type);
}

void check_view(const TensorView& view, const Executor& executor, const char* what, const std::string& name) {
  constexpr ErrorCode code = ErrorCode::invalid_input;
  if (!is_data_type(static_cast<std::int64_t>(view.type))) fail(code, "{} '{}' has no element type", what, name);
  std::int64_t count = 1;
  for (const std::int64_t size : view.shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count)) {
      fail(code, "{} '{}' has the impossible shape {}", what, name, to_string(view.shape));
    }
  }
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    fail(code, "{} '{}' has the shape {} but {} strides", what, name, to_string(view.shape), view.strides.size());
  }
  if (view.data == nullptr && count != 0) {
    fail(code, "{} '{}' has the shape {} but a null address", what, name, to_string(view.shape));
  }
  const bool on_host = view.device.kind == Device::Kind::cpu || view.device.kind == Device::Kind::reference;
  if (on_host) return;
  if (view.device != executor.memory_device()) {
    fail(code, "{} '{}' is on {}, but the engine runs on {}; move it there or to the host", what, name,
         to_string(view.device), to_string(executor.backend().device()));
  }
  if (view.type == DataType::string) fail(code, "{} '{}' holds strings, which must be on the host", what, name);
}

void attach(const TensorView& view, Slot& slot, StridedCopier& strided) {
  if (slot.bytes() == 0) return;
  if (is_on_gpu(view)) {
    slot.device = view.is_contiguous() ? runtime::borrowed(view.data) : strided.copy(view);
  } else if (view.is_contiguous()) {
    slot.host = runtime::borrowed(view.data);
  } else {
    slot.assign(Tensor::copy_of(view));
  }
  make_plain_booleans(slot);
}

void make_plain_booleans(Slot& slot) {
  if (slot.type == DataType::boolean && slot.host && !has_plain_booleans(slot.host.get(), slot.bytes())) {
    slot.assign(plain_booleans(slot.host.get(), slot.shape));
  }
  const auto is_plain = [](const Tensor& item) {
    return item.type() != DataType::boolean || is_on_gpu(item) || has_plain_booleans(item.data(), item.bytes());
  };
  if (std::ranges::all_of(slot.sequence, is_plain)) return;
  for (const Tensor& item : std::exchange(slot.sequence, {})) {
    slot.sequence.push_back(is_plain(item) ? item : plain_booleans(item.data(), item.shape()));
  }
}

void detach(Slot& slot, Executor& executor) {
  if (slot.type == DataType::string) {
    if (is_borrowed(slot.host)) slot.assign(Tensor::copy_of({slot.host.get(), slot.type, slot.shape}));
    return;
  }
  if (is_borrowed(slot.device) || (!slot.device && slot.host)) executor.stage(slot);
  if (is_borrowed(slot.host)) slot.host.reset();
}

Value hand_over(Slot& slot, Executor& executor, bool to_host) {
  std::vector<Tensor> results;
  try {
    if (slot.kind == Value::Kind::none) return {};
    if (slot.kind == Value::Kind::tensor) return hand_over_tensor(slot, executor, to_host, results);
    Slot item;
    for (const Tensor& tensor : slot.sequence) {
      item.assign(tensor);
      hand_over_tensor(item, executor, to_host, results);
    }
    return results;
  } catch (...) {
    executor.abandon();  // copies into `results` may be pending
    throw;
  }
}

}  // namespace propfan::engine

void propfan::Tensor::record_stream(Stream stream) const {
  // CUDA calls the legacy default stream both 0 and 1.
  if (reinterpret_cast<std::uintptr_t>(stream.handle) > 1) runtime::ResultPool::forbid_reuse(data_);
}
