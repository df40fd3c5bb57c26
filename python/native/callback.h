// A Python object that the library may use, and let go of, on any thread.
#pragma once

#include <memory>
#include <stdexcept>

#include "gil.h"

namespace propfan::python {

class Callback {
 public:
  explicit Callback(nb::handle function)
      : function_(function.inc_ref().ptr(), [](PyObject* object) {
          if (!nb::is_alive()) return;
          const WithGil held;
          Py_DECREF(object);
        }) {}

  // `use` gets the function, with the interpreter's lock held.
  template <class Use>
  auto with(Use use) const {
    const WithGil held;
    try {
      return use(nb::handle(function_.get()));
    } catch (const nb::python_error& error) {
      throw std::runtime_error(error.what());
    }
  }

 private:
  std::shared_ptr<PyObject> function_;
};

// `function(size, device)` gives a Borrowed. Null for None.
std::shared_ptr<Allocator> to_allocator(nb::handle function);

}  // namespace propfan::python
