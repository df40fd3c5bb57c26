// The extension module's entry point, the translation of errors, and the logger.
#include "callback.h"

namespace propfan::python {
namespace {

void translate(const std::exception_ptr& pointer, void* /*payload*/) {
  try {
    std::rethrow_exception(pointer);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("propfan._error").attr("Error");
    const std::string_view text = error.what();
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
    PyErr_SetObject(type.ptr(), type(to_string(error.code()), message).ptr());
  }
}

void use_logger(nb::handle function, int least) {
  Logger logger;
  if (!function.is_none()) {
    logger = [callback = Callback(function)](Severity severity, std::string_view message) {
      callback.with([&](nb::handle target) {
        try {
          target(static_cast<int>(severity), to_python(message));
        } catch (nb::python_error& error) {
          error.discard_as_unraisable(target);
        }
      });
    };
  }
  // Another thread can be inside the old logger, waiting for the GIL.
  const WithoutGil released;
  set_logger(std::move(logger), static_cast<Severity>(least));
}

}  // namespace
}  // namespace propfan::python

NB_MODULE(_native, module) {
  // Engines that a program still holds when it exits are no leak worth a message.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(propfan::python::translate);
  propfan::python::register_fork_and_exit_hooks();
  module.def("version", [] { return propfan::version(); });
  module.def("set_logger", propfan::python::use_logger, nanobind::arg().none(), nanobind::arg());
  propfan::python::bind_tensors(module);
  propfan::python::bind_checksums(module);
  propfan::python::bind_context(module);
  propfan::python::bind_engine(module);
  propfan::python::bind_operators(module);
}
