// `propfan calibrate` and `propfan export`
#include <propfan/export.h>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/extras.h"
#include "cli/model.h"

namespace propfan::cli {

Exit calibrate(const Arguments& arguments) {
  Model model(arguments.model);
  model.need_onnx("calibrate");
  if (arguments.model.samples.empty() && arguments.model.calibration_cache.empty()) {
    refuse("calibrate needs --samples, or a --calibration-cache to convert");
  }
  check_destination(arguments.destination);
  const Calibration& ranges = model.calibration();
  write_uninterrupted([&] { write_calibration(arguments.destination, ranges); });
  fmt::print("Wrote the ranges of {} tensors to {}\n", ranges.size(), arguments.destination);
  return Exit::success;
}

Exit export_onnx(const Arguments& arguments) {
  Model model(arguments.model);
  model.need_onnx("export");
  check_destination(arguments.destination);
  if (arguments.tensorrt_plan) {
    write_tensorrt_plan(model, !arguments.model.workspace.empty(), arguments.destination);
  } else {
    export_model(model.path(), arguments.destination, model.options());
  }
  fmt::print("Wrote {}\n", arguments.destination);
  return Exit::success;
}

}  // namespace propfan::cli
