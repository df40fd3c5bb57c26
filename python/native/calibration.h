// What the binding of calibration shares with those of engines and contexts.
#pragma once

#include "bindings.h"

namespace propfan::python {

BuildOptions to_build_options(const nb::dict& given);
std::map<std::string, Value> to_values(const nb::dict& inputs);
Calibration to_calibration(nb::handle ranges);

void bind_calibration(nb::module_& module);

}  // namespace propfan::python
