// Binds Calibrator and the calibration files. A range is a tuple (low, high, channels).
#include "calibration.h"

#include <propfan/calibration.h>

#include "gil.h"

namespace propfan::python {
namespace {

nb::dict to_dict(const Calibration& calibration) {
  nb::dict result;
  for (const auto& [name, range] : calibration) {
    nb::list channels;
    for (const float channel : range.channels) channels.append(channel);
    result[to_python(name)] = nb::make_tuple(range.low, range.high, nb::tuple(channels));
  }
  return result;
}

Calibrator make_calibrator(nb::handle source, const nb::dict& given) {
  const BuildOptions options = to_build_options(given);
  const bool is_path = nb::isinstance<nb::str>(source);
  const std::string content = to_text(source);
  const WithoutGil released;
  return is_path ? Calibrator(content, options) : Calibrator(std::as_bytes(std::span(content)), options);
}

void add(Calibrator& calibrator, const nb::dict& inputs) {
  const std::map<std::string, Value> values = to_values(inputs);
  const WithoutGil released;
  calibrator.add(values);
}

nb::dict read_table(nb::handle source) {
  const std::string content = to_text(source);
  return to_dict(nb::isinstance<nb::str>(source) ? read_calibration(content)
                                                 : read_calibration(std::as_bytes(std::span(content))));
}

nb::bytes to_bytes(const nb::dict& ranges, int format) {
  const auto bytes = calibration_to_bytes(to_calibration(ranges), static_cast<CalibrationFormat>(format));
  return nb::bytes(bytes.data(), bytes.size());
}

}  // namespace

Calibration to_calibration(nb::handle ranges) {
  Calibration calibration;
  for (const auto [name, given] : nb::cast<nb::dict>(ranges)) {
    TensorRange& range = calibration[to_text(name)];
    range.low = static_cast<float>(nb::cast<double>(given[0]));
    range.high = static_cast<float>(nb::cast<double>(given[1]));
    for (const nb::handle channel : given[2]) range.channels.push_back(static_cast<float>(nb::cast<double>(channel)));
  }
  return calibration;
}

void bind_calibration(nb::module_& module) {
  nb::class_<Calibrator>(module, "Calibrator").def("add", add).def("ranges", [](const Calibrator& self, int method) {
    return to_dict(self.ranges(static_cast<CalibrationMethod>(method)));
  });
  module.def("calibrator", make_calibrator);
  module.def("calibration_method",
             [](nb::handle name) { return static_cast<int>(parse_calibration_method(to_text(name))); });
  module.def("read_calibration", read_table);
  module.def("calibration_to_bytes", to_bytes);
  module.def("write_calibration",
             [](nb::handle path, const nb::dict& ranges) { write_calibration(to_text(path), to_calibration(ranges)); });
}

}  // namespace propfan::python
