// The flags of TensorRT's trtexec, read but not yet applied to a model.
#pragma once

#include <propfan/options.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace propfan::cli::trtexec {

/// By input name, which may hold a `*`.
using Shapes = std::map<std::string, Shape>;

struct ProfileFlags {
  Shapes min;
  Shapes opt;
  Shapes max;
};

/// How to time. The defaults are trtexec's.
struct Pace {
  double warm_up_ms = 200;
  double seconds = 3;   // negative for no end
  int iterations = 10;  // the least, on each stream
  int streams = 1;
  bool transfers = false;
};

/// A string is empty when its flag was not given.
struct Flags {
  std::string onnx;
  std::string load_engine;
  std::string save_engine;
  std::vector<std::string> plugins;
  std::optional<Device> device;
  bool no_cache = false;

  std::map<int, ProfileFlags> profiles;
  std::int64_t max_batch = 0;  // 0 if not given
  bool fp16 = false;
  bool bf16 = false;
  bool int8 = false;
  bool fp8 = false;
  bool no_tf32 = false;
  bool strongly_typed = false;
  std::string calibration;
  std::map<std::string, Precision> layer_precisions;
  std::vector<IoFormat> input_formats;
  std::vector<IoFormat> output_formats;
  std::optional<std::size_t> workspace_bytes;

  bool skip_inference = false;
  int use_profile = 0;
  Shapes shapes;
  std::int64_t batch = 0;  // likewise
  std::map<std::string, std::string> input_files;
  Pace pace;

  std::vector<double> percentiles = {90, 95, 99};
  bool verbose = false;
  bool detailed_layers = false;
  bool dump_output = false;
  bool dump_bindings = false;
  bool dump_profile = false;
  bool dump_layers = false;
  std::string export_times;
  std::string export_output;
  std::string export_profile;
  std::string export_layers;
};

/// Gives a notice for each flag that has no meaning here, and throws for an unknown one.
Flags parse_flags(const std::vector<std::string>& words);

std::string usage();

}  // namespace propfan::cli::trtexec
