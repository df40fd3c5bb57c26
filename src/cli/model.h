// The MODEL of a command: an ONNX file that is built on demand, or an engine file.
#pragma once

#include <propfan/propfan.h>

#include <optional>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "cli/inputs.h"

namespace propfan::cli {

class Model {
 public:
  explicit Model(const ModelArguments& arguments);

  [[nodiscard]] bool is_onnx() const { return onnx_; }

  /// Known without a build, so that bad data is refused at once and good data says what to tune for.
  const Signature& signature();

  /// Builds or loads on the first call and prints the device. A build is tuned for the shapes of `given`, where no
  /// option says otherwise.
  const Engine& engine(const std::vector<Inputs>& given = {});

  /// What to compare `engine()` with when no outputs are stored.
  Engine oracle();

 private:
  ModelArguments arguments_;
  BuildOptions options_;
  bool onnx_;
  std::optional<Signature> signature_;
  std::optional<Engine> engine_;
};

}  // namespace propfan::cli
