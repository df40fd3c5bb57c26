// Measuring the ranges that reduced precision needs, and keeping them in files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "propfan/options.h"
#include "propfan/value.h"

namespace propfan {

enum class CalibrationMethod : std::uint8_t {
  min_max,     // the extremes; the only one that suits fp16 and fp8
  percentile,  // the magnitude that 99.99% of the values other than 0 stay below
  entropy,     // the limit at which int8 loses the least information
};

/// Reads "minmax", "percentile" or "entropy".
CalibrationMethod parse_calibration_method(std::string_view name);

/// Runs a model in FP32 and gathers statistics of its tensors. Its memory does not grow with the number of samples.
class Calibrator {
 public:
  /// `options` give the device, the input formats and the shapes. What they say about precision is not used.
  explicit Calibrator(const std::string& onnx_path, const BuildOptions& options = {});
  explicit Calibrator(std::span<const std::byte> onnx_bytes, const BuildOptions& options = {});
  Calibrator(Calibrator&&) noexcept;
  Calibrator& operator=(Calibrator&&) noexcept;
  ~Calibrator();

  /// The inputs of one run.
  void add(const std::map<std::string, Value>& inputs);
  /// Of the finite values so far. Throws if there was no sample.
  [[nodiscard]] Calibration ranges(CalibrationMethod method = CalibrationMethod::min_max) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Reads a TensorRT calibration cache, or ONNX Runtime's calibration.cache or calibration.json, told apart by content.
Calibration read_calibration(const std::string& path);
Calibration read_calibration(std::span<const std::byte> bytes);

/// Writes JSON, which keeps all of a `TensorRange`, if `path` ends in ".json"; else a TensorRT calibration cache, which
/// keeps the largest magnitude alone. Replaces `path` whole or not at all.
void write_calibration(const std::string& path, const Calibration& calibration);

enum class CalibrationFormat : std::uint8_t { json, tensorrt };

/// What `write_calibration` would write.
std::vector<std::byte> calibration_to_bytes(const Calibration& calibration,
                                            CalibrationFormat format = CalibrationFormat::json);

}  // namespace propfan
