// Reads the provider's own options, and those of TensorRT's provider.
#include "provider/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <charconv>
#include <filesystem>
#include <ranges>

#include "propfan/calibration.h"
#include "propfan/error.h"

namespace propfan::provider {
namespace {

[[noreturn]] void refuse(const std::string& message) { throw Error(ErrorCode::invalid_argument, message); }

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (const auto part : std::views::split(text, separator)) parts.emplace_back(part.begin(), part.end());
  return parts;
}

template <class T>
T to_count(const std::string& text) {
  T value = 0;
  const char* const last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  if (error != std::errc() || end != last || text.starts_with('-')) {
    refuse(fmt::format("expected a whole number from 0, but got '{}'", text));
  }
  return value;
}

bool to_flag(const std::string& text) {
  if (text == "1" || text == "true" || text == "True") return true;
  if (text == "0" || text == "false" || text == "False") return false;
  refuse(fmt::format("expected true or false, but got '{}'", text));
}

/// Names can hold the separator, so the last one counts.
std::pair<std::string, std::string> name_and_value(const std::string& item, char separator, const char* example) {
  const std::size_t place = item.rfind(separator);
  if (place == std::string::npos) refuse(fmt::format("expected such as '{}', but got '{}'", example, item));
  return {item.substr(0, place), item.substr(place + 1)};
}

std::map<std::string, DimRange> to_dims(const std::string& text) {
  std::map<std::string, DimRange> dims;
  for (const std::string& item : split(text, ',')) {
    const auto [name, range] = name_and_value(item, '=', "batch=1:8:64");
    std::vector<std::string> sizes = split(range, ':');
    if (sizes.size() == 1) sizes.resize(3, range);
    if (sizes.size() != 3) refuse(fmt::format("expected a size or min:opt:max, but got '{}'", range));
    dims[name] = {to_count<std::int64_t>(sizes[0]), to_count<std::int64_t>(sizes[1]), to_count<std::int64_t>(sizes[2])};
    if (dims[name].min > dims[name].opt || dims[name].opt > dims[name].max) {
      refuse(fmt::format("expected min <= opt <= max, but got '{}'", range));
    }
  }
  return dims;
}

/// The second shape for an input belongs to the second profile, and so on.
void add_shapes(const std::string& text, Shape ShapeRange::* which, std::vector<Profile>& profiles) {
  std::map<std::string, std::size_t> counts;
  for (const std::string& item : split(text, ',')) {
    const auto [name, shape] = name_and_value(item, ':', "image:1x3x224x224");
    const std::size_t profile = counts[name]++;
    if (profile == profiles.size()) profiles.emplace_back();
    profiles[profile].shapes[name].*which = parse_shape(shape);
  }
}

/// Hands out each option once, so that those that are left are the unknown ones.
class Reader {
 public:
  explicit Reader(std::map<std::string, std::string> options) : options_(std::move(options)) {}

  template <class Use>
  void read(const std::string& name, const Use& use) {
    if (!name.starts_with("trt_")) known_.push_back(name);
    const auto option = options_.extract(name);
    try {
      if (option) use(option.mapped());
    } catch (const Error& error) {
      refuse(fmt::format("option '{}': {}", name, error.what()));
    }
  }

  bool flag(const std::string& name) {
    bool value = false;
    read(name, [&](const std::string& text) { value = to_flag(text); });
    return value;
  }

  [[nodiscard]] std::vector<std::string> finish() const {
    std::vector<std::string> ignored;
    for (const auto& [name, value] : options_) {
      if (!name.starts_with("trt_") && name != "has_user_compute_stream") {
        refuse(fmt::format("there is no option '{}'; there are {}", name, fmt::join(known_, ", ")));
      }
      ignored.push_back(name);
    }
    return ignored;
  }

 private:
  std::map<std::string, std::string> options_;
  std::vector<std::string> known_;
};

using Text = const std::string&;

void read_tensorrts_own(Reader& reader, BuildOptions& build) {
  if (reader.flag("trt_bf16_enable")) build.precision = Precision::bf16;
  if (reader.flag("trt_fp16_enable")) build.precision = Precision::fp16;
  std::filesystem::path folder = ".";
  reader.read("trt_engine_cache_path", [&](Text text) { folder = text; });
  if (reader.flag("trt_engine_cache_enable")) build.cache_dir = std::filesystem::absolute(folder);
  // Without a table, the flag only lets TensorRT follow a model's Q/DQ nodes, which Propfan always does.
  if (!reader.flag("trt_int8_enable")) return;
  reader.read("trt_int8_calibration_table_name", [&](Text text) {
    build.precision = Precision::int8;
    build.calibration = read_calibration(folder / text);
  });
}

}  // namespace

Settings read_settings(const std::map<std::string, std::string>& options, Device device) {
  Settings settings;
  BuildOptions& build = settings.build;
  build.device = device;
  Reader reader(options);
  read_tensorrts_own(reader, build);
  const auto read_either = [&](const char* own, const char* tensorrts, const auto& use) {
    reader.read(tensorrts, use);
    reader.read(own, use);
  };
  reader.read("precision", [&](Text text) { build.precision = parse_precision(text); });
  reader.read("calibration", [&](Text text) { build.calibration = read_calibration(text); });
  reader.read("dims", [&](Text text) { build.dims = to_dims(text); });
  const auto shapes = [&](Shape ShapeRange::* which) {
    return [&build, which](Text text) { add_shapes(text, which, build.profiles); };
  };
  read_either("min_shapes", "trt_profile_min_shapes", shapes(&ShapeRange::min));
  read_either("opt_shapes", "trt_profile_opt_shapes", shapes(&ShapeRange::opt));
  read_either("max_shapes", "trt_profile_max_shapes", shapes(&ShapeRange::max));
  for (const Profile& profile : build.profiles) {
    for (const auto& [name, range] : profile.shapes) {
      if (range.opt.size() >= std::max(range.min.size(), range.max.size())) continue;
      refuse(fmt::format("option 'opt_shapes' needs a shape for '{}', of the rank of its least and greatest", name));
    }
  }
  reader.read("cache", [&](Text text) { build.cache = to_flag(text); });
  // An engine may be built after the working folder has changed.
  reader.read("cache_dir", [&](Text text) { build.cache_dir = text.empty() ? "" : std::filesystem::absolute(text); });
  reader.read("threads", [&](Text text) { build.threads = to_count<int>(text); });
  read_either("workspace_bytes", "trt_max_workspace_size",
              [&](Text text) { build.workspace_bytes = to_count<std::size_t>(text); });
  read_either("exclude", "trt_op_types_to_exclude", [&](Text text) {
    for (const std::string& name : split(text, ',')) settings.excluded_operators.insert(name);
  });
  reader.read("user_compute_stream",
              [&](Text text) { settings.stream.handle = reinterpret_cast<void*>(to_count<std::uintptr_t>(text)); });
  reader.read("device_id", [&](Text text) {
    if (to_count<int>(text) != device.index) refuse(fmt::format("the session was given {}", to_string(device)));
  });
  settings.ignored = reader.finish();
  return settings;
}

}  // namespace propfan::provider
