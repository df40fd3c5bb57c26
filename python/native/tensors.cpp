// Moves tensors, shapes and text between Python and C++.
#include "gil.h"

namespace propfan::python {
namespace {

// Exposes a host tensor's bytes, from which NumPy makes an array with no copy.
int get_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  const Tensor& tensor = *nb::inst_ptr<Tensor>(self);
  if (tensor.device().kind == Device::Kind::cuda || tensor.type() == DataType::string) {
    PyErr_SetString(PyExc_BufferError, "only numbers in host memory have a buffer");
    return -1;
  }
  return PyBuffer_FillInfo(buffer, self, tensor.data(), static_cast<Py_ssize_t>(tensor.bytes()), 0, flags);
}

// `array` is a dense NumPy array. Asking for no format lets through the types that the protocol has no letter for.
Borrowed borrow_array(nb::handle array, int type) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_ND) != 0) throw nb::python_error();
  Borrowed result{{buffer.buf, static_cast<DataType>(type), Shape(buffer.shape, buffer.shape + buffer.ndim)},
                  nb::borrow(array),
                  buffer.readonly != 0};
  PyBuffer_Release(&buffer);
  return result;
}

Borrowed borrow_tensor(const Tensor& tensor) { return {tensor.view(), nb::cast(tensor)}; }

Borrowed borrow_strings(const nb::list& strings, nb::handle shape) {
  const Tensor tensor = Tensor(DataType::string, {static_cast<std::int64_t>(strings.size())}).reshaped(to_shape(shape));
  auto* element = tensor.data<std::string>();
  for (const nb::handle text : strings) *element++ = to_text(text);
  return borrow_tensor(tensor);
}

nb::list strings_of(const Tensor& tensor) {
  if (tensor.type() != DataType::string) throw nb::type_error("not a tensor of strings");
  nb::list strings;
  for (std::int64_t i = 0; i < tensor.size(); ++i) strings.append(to_python(tensor.data<std::string>()[i]));
  return strings;
}

}  // namespace

nb::str to_python(std::string_view text) {
  PyObject* result = PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape");
  if (result == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(result);
}

nb::tuple to_python(const Shape& shape) {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  return nb::tuple(sizes);
}

std::string to_text(nb::handle str_or_bytes) {
  PyObject* object = str_or_bytes.ptr();
  const nb::object bytes = PyBytes_Check(object)
                               ? nb::borrow(object)
                               : nb::steal(PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape"));
  if (!bytes.is_valid()) throw nb::python_error();
  return {PyBytes_AsString(bytes.ptr()), static_cast<std::size_t>(PyBytes_Size(bytes.ptr()))};
}

Shape to_shape(nb::handle sizes) {
  Shape shape;
  for (const nb::handle size : sizes) shape.push_back(nb::cast<std::int64_t>(size));
  return shape;
}

void bind_tensors(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}};
  nb::class_<Tensor>(module, "Tensor", nb::type_slots(slots))
      .def_prop_ro("type", [](const Tensor& self) { return static_cast<int>(self.type()); })
      .def_prop_ro("shape", [](const Tensor& self) { return to_python(self.shape()); })
      .def_prop_ro(
          "gpu", [](const Tensor& self) { return self.device().kind == Device::Kind::cuda ? self.device().index : -1; })
      .def(
          "to_host", [](const Tensor& self) { return self.to(Device::cpu()); }, nb::call_guard<WithoutGil>())
      .def("record_stream",
           [](const Tensor& self, std::uintptr_t stream) {
             // NOLINTNEXTLINE(performance-no-int-to-ptr): Python passes handles as integers
             self.record_stream({reinterpret_cast<void*>(stream)});
           })
      .def("strings", strings_of)
      .def("to_dlpack", to_dlpack);

  nb::class_<Borrowed>(module, "Borrowed").def_ro("read_only", &Borrowed::read_only);
  module.def("borrow_array", borrow_array);
  module.def("borrow_dlpack", borrow_dlpack);
  module.def("borrow_strings", borrow_strings);
  module.def("borrow_tensor", borrow_tensor);
}

}  // namespace propfan::python
