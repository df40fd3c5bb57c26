// A node that stands for one of TensorRT's plugins, as exporters write it.
#pragma once

#include "onnx/ops/operands.h"

namespace propfan::onnx {

/// Reads a plugin's fields. Each is an array to TensorRT, so a number may also be written as a list of one.
class Plugin {
 public:
  explicit Plugin(Call& call);

  std::int64_t integer(std::string_view name, std::optional<std::int64_t> fallback = std::nullopt);
  /// At least 1.
  std::int64_t count(std::string_view name, std::optional<std::int64_t> fallback = std::nullopt);
  bool flag(std::string_view name, bool fallback = false);
  double real(std::string_view name);
  /// A height and a width, or one number for both.
  Ints pair(std::string_view name, std::int64_t fallback);

 private:
  Call& call_;
};

}  // namespace propfan::onnx
