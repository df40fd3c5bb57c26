// What can be chosen when an engine is built or loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "propfan/allocator.h"
#include "propfan/device.h"
#include "propfan/tensor.h"

namespace propfan {

enum class Precision : std::uint8_t {
  model,  // the types in the file
  fp32,   // 16-bit floats are widened
  tf32,   // as fp32, but a GPU's matrix products may round their operands to TF32
  fp16,   // matrix operands and stored activations in half; sums and the inside of fused kernels in FP32
  bf16,   // the same with bfloat16
};

const char* to_string(Precision precision);
Precision parse_precision(std::string_view name);

/// Sizes to tune for. They are not limits: any valid shape runs.
struct DimRange {
  std::int64_t min = 1;
  std::int64_t opt = 1;
  std::int64_t max = 1;
};

struct ShapeRange {
  Shape min;
  Shape opt;
  Shape max;
};

/// What to do when an engine holds no tuning for the device.
enum class Tuning : std::uint8_t { if_needed, never, fail };

struct LoadOptions {
  std::optional<Device> device;  // $PROPFAN_DEVICE, else automatic
  int threads = 0;               // on the CPU; 0 is as many as the process may use
  bool cache = true;             // read and write the cache of tactics and kernels
  std::string cache_dir;         // $PROPFAN_CACHE_DIR, else $XDG_CACHE_HOME/propfan
  bool strict_shapes = false;    // refuse shapes outside the ranges
  Tuning tuning = Tuning::if_needed;
  std::shared_ptr<Allocator> allocator;
  /// Called during long work, one call at a time; `total` is 0 when it is not known.
  std::function<void(std::string_view stage, std::size_t done, std::size_t total)> progress;
};

struct BuildOptions : LoadOptions {
  Precision precision = Precision::model;
  /// By input name. Beats `dims`, which beats `max_batch_size`.
  std::map<std::string, ShapeRange> shapes;
  /// By the name of a dynamic dimension.
  std::map<std::string, DimRange> dims;
  /// Tunes every dynamic first axis for this size, with a range from 1; 0 is unset.
  std::int64_t max_batch_size = 0;
  /// Floating-point inputs and outputs that the engine takes or gives in another floating-point type than the model.
  std::map<std::string, DataType> io_types;
  /// The most temporary memory that one tactic may use.
  std::size_t workspace_bytes = std::size_t{256} << 20;
  /// Where a model given as bytes has its external data.
  std::string external_data_dir;
};

}  // namespace propfan
