// Exchanges tensors with other libraries through DLPack, with no copy.
#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <type_traits>

#include "bindings.h"

namespace propfan::python {
namespace {

struct TypeCode {
  DataType type;
  std::uint8_t code;
  std::uint8_t bits;
};

// DLPack packs the types that are narrower than a byte and Propfan does not, so they are missing here.
constexpr auto type_codes = std::to_array<TypeCode>({
    {DataType::float32, kDLFloat, 32},
    {DataType::float16, kDLFloat, 16},
    {DataType::float64, kDLFloat, 64},
    {DataType::bfloat16, kDLBfloat, 16},
    {DataType::int8, kDLInt, 8},
    {DataType::int16, kDLInt, 16},
    {DataType::int32, kDLInt, 32},
    {DataType::int64, kDLInt, 64},
    {DataType::uint8, kDLUInt, 8},
    {DataType::uint16, kDLUInt, 16},
    {DataType::uint32, kDLUInt, 32},
    {DataType::uint64, kDLUInt, 64},
    {DataType::boolean, kDLBool, 8},
    {DataType::float8e4m3fn, kDLFloat8_e4m3fn, 8},
    {DataType::float8e4m3fnuz, kDLFloat8_e4m3fnuz, 8},
    {DataType::float8e5m2, kDLFloat8_e5m2, 8},
    {DataType::float8e5m2fnuz, kDLFloat8_e5m2fnuz, 8},
    {DataType::float8e8m0, kDLFloat8_e8m0fnu, 8},
});

constexpr const char* versioned_name = "dltensor_versioned";
constexpr const char* legacy_name = "dltensor";

// CUDA calls the legacy default stream both 0 and 1; DLPack allows only 1.
std::uintptr_t stream_number(std::uintptr_t stream) { return stream == 0 ? 1 : stream; }

bool on_gpu(int device_type) { return device_type == kDLCUDA || device_type == kDLCUDAManaged; }

DataType type_of(DLDataType type) {
  for (const TypeCode& entry : type_codes) {
    if (entry.code == type.code && entry.bits == type.bits && type.lanes == 1) return entry.type;
  }
  throw Error(ErrorCode::invalid_input,
              "expected booleans, integers or real numbers of at least 8 bits, got DLPack type " +
                  std::to_string(type.code) + " with " + std::to_string(type.bits) + " bits");
}

Device device_of(DLDevice device) {
  if (on_gpu(device.device_type)) return Device::cuda(device.device_id);
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  throw Error(ErrorCode::invalid_input, "expected host or CUDA memory, got DLPack device type " +
                                            std::to_string(device.device_type) + "; copy the tensor to the host");
}

TensorView view_of(const DLTensor& tensor) {
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset, type_of(tensor.dtype),
          Shape(tensor.shape, tensor.shape + tensor.ndim),
          tensor.strides == nullptr ? Shape() : Shape(tensor.strides, tensor.strides + tensor.ndim),
          device_of(tensor.device)};
}

// Reads a tensor through its class's table of C functions, which costs far less than calling `__dlpack__`. The table
// orders no work, so it serves only if the producer is already working on `stream`.
bool read_directly(nb::handle object, std::uintptr_t stream, DLTensor& tensor) {
  const nb::object table = nb::getattr(object.type(), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api") == 0) return false;
  const auto* api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
  if (api->header.version.major != DLPACK_MAJOR_VERSION || api->dltensor_from_py_object_no_sync == nullptr)
    return false;
  if (api->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) throw nb::python_error();
  if (!on_gpu(tensor.device.device_type)) return true;
  void* current = nullptr;
  if (api->current_work_stream(tensor.device.device_type, tensor.device.device_id, &current) != 0)
    throw nb::python_error();
  return stream_number(reinterpret_cast<std::uintptr_t>(current)) == stream_number(stream);
}

nb::object request_capsule(nb::handle object, std::uintptr_t stream) {
  const bool gpu = on_gpu(nb::cast<int>(object.attr("__dlpack_device__")()[0]));
  const nb::object number = gpu ? nb::cast(stream_number(stream)) : nb::none();
  try {
    return object.attr("__dlpack__")(nb::arg("stream") = number, nb::arg("max_version") = nb::make_tuple(
                                                                     DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;  // which is how a producer from before DLPack 1 refuses `max_version`
  }
  return object.attr("__dlpack__")(nb::arg("stream") = number);
}

template <class Managed>
nb::object make_capsule(const Tensor& tensor, DLDataType type) {
  constexpr bool versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* name = versioned ? versioned_name : legacy_name;
  struct Exported {
    Tensor tensor;
    Shape shape;
    Shape strides;
    Managed managed{};
  };
  auto exported = std::make_unique<Exported>(tensor, tensor.shape(), Shape(tensor.shape().size(), 1));
  for (std::size_t axis = exported->shape.size(); axis > 1; --axis) {
    exported->strides[axis - 2] = exported->strides[axis - 1] * std::max<std::int64_t>(exported->shape[axis - 1], 1);
  }
  Managed& managed = exported->managed;
  if constexpr (versioned) managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed.manager_ctx = exported.get();
  managed.deleter = [](Managed* self) { delete static_cast<Exported*>(self->manager_ctx); };
  managed.dl_tensor = {
      .data = tensor.data(),
      .device = {tensor.device().kind == Device::Kind::cuda ? kDLCUDA : kDLCPU, tensor.device().index},
      .ndim = static_cast<std::int32_t>(exported->shape.size()),
      .dtype = type,
      .shape = exported->shape.data(),
      .strides = exported->strides.data(),
  };
  // A consumer renames the capsule when it takes over the duty to call the deleter.
  PyObject* capsule = PyCapsule_New(&managed, name, [](PyObject* self) {
    if (PyCapsule_IsValid(self, name) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, name));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = exported.release();
  return nb::steal(capsule);
}

}  // namespace

Borrowed borrow_dlpack(nb::handle object, std::uintptr_t stream) {
  if (DLTensor tensor{}; read_directly(object, stream, tensor)) return {view_of(tensor), nb::borrow(object)};

  // The capsule keeps its name, so its own destructor releases the tensor.
  const nb::object capsule = request_capsule(object, stream);
  if (PyCapsule_IsValid(capsule.ptr(), versioned_name) != 0) {
    const auto* managed = static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), versioned_name));
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      throw Error(ErrorCode::invalid_input, "expected DLPack 1, got version " + std::to_string(managed->version.major));
    }
    const auto unwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    return {view_of(managed->dl_tensor), capsule, (managed->flags & unwritable) != 0};
  }
  const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), legacy_name));
  if (managed == nullptr) throw nb::python_error();
  return {view_of(managed->dl_tensor), capsule};
}

nb::object to_dlpack(const Tensor& tensor, bool versioned) {
  const auto* entry = std::ranges::find(type_codes, tensor.type(), &TypeCode::type);
  if (entry == type_codes.end()) throw nb::buffer_error("DLPack cannot describe this tensor's type; use numpy()");
  const DLDataType type{entry->code, entry->bits, 1};
  return versioned ? make_capsule<DLManagedTensorVersioned>(tensor, type) : make_capsule<DLManagedTensor>(tensor, type);
}

}  // namespace propfan::python
