// What the parts of the extension module share. The module is private: python/propfan wraps it and checks arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <propfan/propfan.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace propfan::python {

namespace nb = nanobind;

// A view of a Python object's memory, with the reference that keeps it valid.
struct Borrowed {
  TensorView view;
  nb::object owner;
  bool read_only = false;
};

// Borrows a DLPack tensor, after ordering the work that writes it before the CUDA stream `stream`.
Borrowed borrow_dlpack(nb::handle object, std::uintptr_t stream);
nb::object to_dlpack(const Tensor& tensor, bool versioned);

// Bytes that are not UTF-8 come out as lone surrogates, as in os.fsdecode.
nb::str to_python(std::string_view text);
nb::tuple to_python(const Shape& shape);
std::string to_text(nb::handle str_or_bytes);
Shape to_shape(nb::handle sizes);
nb::tuple describe(const Layer& layer);

void bind_tensors(nb::module_& module);
void bind_checksums(nb::module_& module);
void bind_context(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_operators(nb::module_& module);

}  // namespace propfan::python
