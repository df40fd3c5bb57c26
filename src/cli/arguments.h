// What the command line says, as typed, and the commands that act on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace propfan::cli {

enum class Exit : std::uint8_t {
  success = 0,
  no = 1,  // a mismatch or an unsupported model
  error = 2,
};

/// How to get an engine. A string is empty when its option was not given.
struct ModelArguments {
  std::string path;
  std::string device;
  int threads = 0;
  bool no_cache = false;
  bool no_stored_kernels = false;
  bool strict_shapes = false;

  std::string precision;
  std::vector<std::string> pins;
  std::string calibration_cache;
  std::string calibration_method;
  std::string max_error;
  std::vector<std::string> shapes;
  std::vector<std::string> dims;
  std::int64_t max_batch_size = 0;
  std::string samples;
  std::vector<std::string> values;
  std::vector<std::string> io;
  std::string workspace;
  /// The flags given from this second group, which an engine file cannot honour.
  std::vector<std::string> build_flags;
};

struct Arguments {
  ModelArguments model;
  std::string inputs;
  std::vector<std::string> named_inputs;
  std::string outputs;
  std::string destination;
  std::string html;
  std::string name;
  std::vector<std::string> data;
  std::optional<double> relative_tolerance;
  std::optional<double> absolute_tolerance;
  std::optional<double> max_l2;
  std::optional<double> min_cosine;
  std::string reference;
  std::optional<double> timeout;
  std::optional<std::uint64_t> seed;
  std::vector<std::string> plugins;
  std::string cache_action;
  std::string cache_size;
  int runs = 0;
  int top = 0;
  int instances = 1;
  bool json = false;
  bool layers = false;
  bool triton = false;
  bool partition = false;
  bool tensorrt_plan = false;
};

Exit build(const Arguments& arguments);
Exit run(const Arguments& arguments);
Exit verify(const Arguments& arguments);
Exit bench(const Arguments& arguments);
Exit profile(const Arguments& arguments);
Exit inspect(const Arguments& arguments);
Exit calibrate(const Arguments& arguments);
Exit export_onnx(const Arguments& arguments);
Exit deploy_triton(const Arguments& arguments);
Exit report_capability(const Arguments& arguments);
Exit manage_cache(const Arguments& arguments);
Exit list_devices(const Arguments& arguments);
/// It has a grammar of its own.
Exit run_trtexec(const std::vector<std::string>& words);

/// Parses the command line and runs the command that it names.
Exit dispatch(int count, char** words);

}  // namespace propfan::cli
