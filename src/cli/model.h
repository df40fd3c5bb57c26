// The MODEL of a command: an ONNX file that is built on demand, or an engine file.
#pragma once

#include <propfan/calibration.h>
#include <propfan/propfan.h>

#include <optional>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "cli/inputs.h"

namespace propfan::cli {

/// Makes a port of the model what it will be in the engine. The build refuses a format that does not fit.
void apply_format(const IoFormat& format, Port& port);

class Model {
 public:
  explicit Model(const ModelArguments& arguments);

  [[nodiscard]] bool is_onnx() const { return onnx_; }

  /// The file to read: for a Paddle model, its conversion to ONNX.
  [[nodiscard]] const std::string& path() const { return arguments_.path; }

  /// Throws for an engine file. `action` is a command or a flag.
  void need_onnx(std::string_view action) const;

  /// Known without a build, so that bad data is refused at once and good data says what to tune for.
  const Signature& signature();

  /// From the calibration cache, else measured on the samples.
  const Calibration& calibration();

  /// All that a build needs. The first call reads the samples, calibrates and meets --max-error, as far as asked for.
  const BuildOptions& options();

  /// Builds or loads on the first call and prints the device. A build is tuned for the shapes of `given`, where no
  /// option says otherwise.
  const Engine& engine(const std::vector<Inputs>& given = {});

  /// What to compare `engine()` with when no outputs are stored.
  Engine oracle();

 private:
  void meet_max_error();

  ModelArguments arguments_;
  BuildOptions options_;
  bool onnx_;
  bool is_prepared_ = false;
  CalibrationMethod method_ = CalibrationMethod::min_max;
  double max_error_ = 0;  // 0 for none
  std::optional<Signature> signature_;
  std::optional<Engine> engine_;
};

}  // namespace propfan::cli
