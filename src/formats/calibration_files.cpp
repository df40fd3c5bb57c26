// Calibration tables: TensorRT's cache, and ONNX Runtime's text and JSON forms.
#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "core/guard.h"
#include "onnx/identify.h"
#include "propfan/calibration.h"

namespace propfan {
namespace {

using Json = nlohmann::json;

/// TensorRT's range is this many times its scale.
constexpr float steps = 127;
constexpr std::string_view blanks = " \t\r\n";

std::string_view trimmed(std::string_view line) {
  const std::size_t first = line.find_first_not_of(blanks);
  return first == std::string_view::npos ? "" : line.substr(first, line.find_last_not_of(blanks) - first + 1);
}

template <class Number, class... Base>
bool parse_whole(std::string_view digits, Number& number, Base... base) {
  const char* end = std::to_address(digits.end());
  const auto [stop, problem] = std::from_chars(std::to_address(digits.begin()), end, number, base...);
  return problem == std::errc{} && stop == end;
}

/// A range that gives the same scale when it is written again, where there is one. TensorRT's scales all have one.
float range_for(float scale) {
  const float range = scale * steps;
  for (const float near : {range, std::nextafter(range, 0.0F), std::nextafter(range, HUGE_VALF)}) {
    if (near / steps == scale) return near;
  }
  return range;
}

/// "name: 3c010a14" in a TensorRT cache, else "name 0.5". Names may hold the separator.
bool read_line(std::string_view line, bool is_tensorrt, Calibration& table) {
  const std::size_t split = line.find_last_of(is_tensorrt ? ":" : " \t");
  if (split == std::string_view::npos || split == 0) return false;
  const std::string_view digits = trimmed(line.substr(split + 1));
  std::uint32_t bits = 0;
  double number = 0;
  if (is_tensorrt ? !parse_whole(digits, bits, 16) : !parse_whole(digits, number)) return false;
  // ONNX Runtime writes the highest value, which is negative for a tensor that always is.
  const float range = is_tensorrt ? range_for(std::bit_cast<float>(bits)) : static_cast<float>(std::abs(number));
  if (!(range >= 0)) return false;
  // A mask of minus infinity has no scale.
  if (std::isfinite(range)) table[std::string(line.substr(0, split))] = {-range, range};
  return true;
}

Calibration read_lines(std::string_view content, const std::string& label) {
  Calibration table;
  const bool is_tensorrt = trimmed(content).starts_with("TRT-");
  bool header_is_next = is_tensorrt;
  for (std::size_t number = 1; !content.empty(); ++number) {
    const std::size_t end = std::min(content.find_first_of("\r\n"), content.size());
    const std::string_view line = trimmed(content.substr(0, end));
    content.remove_prefix(std::min(end + (content.substr(end).starts_with("\r\n") ? 2 : 1), content.size()));
    if (line.empty() || std::exchange(header_is_next, false) || read_line(line, is_tensorrt, table)) continue;
    fail(ErrorCode::invalid_argument, "line {} of {} is not a calibration entry; expected {}", number, label,
         is_tensorrt ? "'name: 3c010a14', with the bits of a scale that is not negative"
                     : "a header such as TRT-8600-EntropyCalibration2, or 'name range'");
  }
  return table;
}

/// A number, perhaps in a list or in the object that stands for a NumPy array.
float read_number(const Json& json) {
  const Json& plain = json.is_object() ? json.at("data") : json;
  return (plain.is_array() ? plain.at(0) : plain).get<float>();
}

Calibration read_json(std::string_view content, const std::string& label) {
  Calibration table;
  try {
    const Json json = Json::parse(content);
    for (const auto& [name, item] :
         (json.contains("CLS") && json.at("CLS").is_string() ? json.at("data") : json).items()) {
      table[name] = item.is_array() ? TensorRange{read_number(item.at(0)), read_number(item.at(1))}
                                    : TensorRange{read_number(item.at("lowest")), read_number(item.at("highest")),
                                                  item.value("channels", std::vector<float>{})};
    }
  } catch (const Json::exception& error) {
    fail(ErrorCode::invalid_argument,
         "{} is not a calibration table; expected each tensor's \"lowest\" and \"highest\" value, but: {}", label,
         error.what());
  }
  return table;
}

std::string as_json(const Calibration& calibration) {
  std::string content = "{";
  for (const auto& [name, range] : calibration) {
    std::string quoted;
    try {
      quoted = Json(name).dump();
    } catch (const Json::exception&) {
      fail(ErrorCode::invalid_argument, "JSON cannot hold the name '{}', which is not UTF-8", name);
    }
    content += text("{}\n {}: {{\"lowest\": {}, \"highest\": {}", content.size() > 1 ? "," : "", quoted, range.low,
                    range.high);
    std::vector<std::string> channels;
    for (const float channel : range.channels) channels.push_back(text("{}", channel));
    content += channels.empty() ? "}" : text(", \"channels\": [{}]}}", join(channels));
  }
  return content + "\n}\n";
}

std::string as_tensorrt_cache(const Calibration& calibration) {
  std::string content = "TRT-8600-EntropyCalibration2\n";
  for (const auto& [name, range] : calibration) {
    if (name.empty() || name != trimmed(name) || name.find_first_of("\r\n") != std::string::npos) {
      fail(ErrorCode::invalid_argument, "a TensorRT cache cannot hold the name '{}'; write a .json file instead", name);
    }
    const float largest = std::max(std::abs(range.low), std::abs(range.high));
    content += text("{}: {:08x}\n", name, std::bit_cast<std::uint32_t>(largest / steps));
  }
  return content;
}

Calibration read_table(std::span<const std::byte> bytes, const std::string& label) {
  if (const auto failure = onnx::explain_failed_download(bytes)) {
    fail(ErrorCode::invalid_argument, "{} {}", label, *failure);
  }
  std::string_view content(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff")) {
    fail(ErrorCode::invalid_argument, "{} is in UTF-16; save it as UTF-8", label);
  }
  if (constexpr std::string_view mark = "\xef\xbb\xbf"; content.starts_with(mark)) content.remove_prefix(mark.size());
  Calibration table = trimmed(content).starts_with('{') ? read_json(content, label) : read_lines(content, label);
  if (table.empty()) fail(ErrorCode::invalid_argument, "{} holds no tensor's range; calibrate again", label);
  return table;
}

}  // namespace

Calibration read_calibration(const std::string& path) {
  return api::guarded([&] { return read_table(map_file(path).bytes, text("'{}'", path)); });
}

Calibration read_calibration(std::span<const std::byte> bytes) {
  return api::guarded([&] { return read_table(bytes, "the given table"); });
}

std::vector<std::byte> calibration_to_bytes(const Calibration& calibration, CalibrationFormat format) {
  return api::guarded([&]() -> std::vector<std::byte> {
    for (const auto& [name, range] : calibration) {
      const auto is_finite = [](float number) { return std::isfinite(number); };
      if (!is_finite(range.low) || !is_finite(range.high) || !std::ranges::all_of(range.channels, is_finite)) {
        fail(ErrorCode::invalid_argument, "the range of '{}' is not finite", name);
      }
    }
    const std::string content =
        format == CalibrationFormat::json ? as_json(calibration) : as_tensorrt_cache(calibration);
    const auto bytes = std::as_bytes(std::span(content));
    return {bytes.begin(), bytes.end()};
  });
}

void write_calibration(const std::string& path, const Calibration& calibration) {
  api::guarded([&] {
    const CalibrationFormat format = path.ends_with(".json") ? CalibrationFormat::json : CalibrationFormat::tensorrt;
    write_file(path, calibration_to_bytes(calibration, format), true);
  });
}

}  // namespace propfan
