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
#include <vector>

#include "propfan/allocator.h"
#include "propfan/device.h"
#include "propfan/tensor.h"

namespace propfan {

class Cache;

enum class Precision : std::uint8_t {
  model,  // the types in the file
  fp32,   // 16-bit floats are widened
  tf32,   // as fp32, but a GPU's matrix products may round their operands to TF32
  fp16,   // matrix operands and stored activations in half; sums and the inside of fused kernels in FP32
  bf16,   // the same with bfloat16
  int8,   // as fp16, but matrix products and convolutions work on 8-bit integers
  fp8,    // the same with float8e4m3fn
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

/// One set of sizes to tune for.
struct Profile {
  std::map<std::string, ShapeRange> shapes = {};  // by input name, in the model's axis order; beats `dims`
  std::map<std::string, DimRange> dims = {};      // by the name of a dynamic dimension
};

/// How an engine takes an input or gives an output, where that differs from the model. The model's input is
/// `(x * scale - mean) / deviation`, and an output is converted by the inverse.
struct IoFormat {
  DataType type = DataType::undefined;  // undefined keeps the model's
  bool channels_last = false;           // the model's axis 1 comes last, as in NHWC for NCHW
  bool bgr = false;                     // the channels are in reverse order
  double scale = 1;
  std::vector<double> mean = {};       // none, one, or one for each channel in the model's order
  std::vector<double> deviation = {};  // likewise
  /// Of an input: the bytes from one row of a frame to the next, or 0. A row is then one axis of that many bytes.
  std::int64_t row_pitch = 0;
  /// If not 0, the channels come in blocks of this many, as in NCHW4: [N, C / 4 rounded up, H, W, 4]. With
  /// `channels_last`, they are padded to a multiple of it instead.
  std::int64_t channel_block = 0;

  /// Reads such as "uint8,layout:nhwc,order:bgr,scale:1/255,mean:0.5,std:0.2:0.3:0.2,pitch:768".
  static IoFormat parse(std::string_view text);
};

/// Writes what `IoFormat::parse` reads.
std::string to_string(const IoFormat& format);

/// The values that a tensor takes on typical data.
struct TensorRange {
  float low = 0;
  float high = 0;
  std::vector<float> channels = {};  // if known: the greatest magnitude at each index of the last axis
};

/// By the name of an ONNX tensor. See propfan/calibration.h.
using Calibration = std::map<std::string, TensorRange>;

/// What to do when an engine holds no tuning for the device.
enum class Tuning : std::uint8_t { if_needed, never, fail };

struct LoadOptions {
  std::optional<Device> device;  // $PROPFAN_DEVICE, else automatic
  int threads = 0;               // on the CPU; 0 is as many as the process may use
  bool cache = true;             // read and write the cache of engines, tactics and kernels
  std::string cache_dir;         // $PROPFAN_CACHE_DIR, else $XDG_CACHE_HOME/propfan
  bool strict_shapes = false;    // refuse shapes outside the ranges
  Tuning tuning = Tuning::if_needed;
  /// False leaves an engine file's tactics and compiled GPU code unread, and makes them again.
  bool stored_kernels = true;
  std::shared_ptr<Allocator> allocator;
  std::shared_ptr<Cache> custom_cache;  // used instead of the folder
  /// Called during long work, one call at a time; `total` is 0 when it is not known.
  std::function<void(std::string_view stage, std::size_t done, std::size_t total)> progress;
};

struct BuildOptions : LoadOptions {
  Precision precision = Precision::model;
  /// By the names of ONNX nodes, where `*` is any text: fp32, fp16 or the engine's own. The longest pattern wins.
  std::map<std::string, Precision> node_precisions;
  /// Gives int8 and fp8 their scales, and tells fp16 which tensors would overflow.
  Calibration calibration;
  /// By input name, in the model's axis order. Beats `dims`, which beats `max_batch_size`, which beats `samples`.
  std::map<std::string, ShapeRange> shapes;
  /// By the name of a dynamic dimension.
  std::map<std::string, DimRange> dims;
  /// Tunes every dynamic first axis for this size, with a range from 1; 0 is unset.
  std::int64_t max_batch_size = 0;
  /// The shapes of the inputs of typical runs: their extremes are the range, and the most frequent is tuned for.
  std::vector<std::map<std::string, Shape>> samples;
  /// Each is tuned for on its own, and a run uses the nearest. What one leaves open comes from the options above.
  std::vector<Profile> profiles;
  /// For integer inputs whose values are sizes, as Reshape's second is: the least, usual and greatest elements.
  std::map<std::string, ShapeRange> values;
  /// By the name of an input or output.
  std::map<std::string, IoFormat> io;
  /// The most temporary memory that one tactic may use.
  std::size_t workspace_bytes = std::size_t{256} << 20;
  /// Where a model given as bytes has its external data.
  std::string external_data_dir;
};

}  // namespace propfan
