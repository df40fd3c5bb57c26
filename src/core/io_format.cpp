// IoFormat as text.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/guard.h"
#include "propfan/options.h"

namespace propfan {
namespace {

constexpr ErrorCode code = ErrorCode::invalid_argument;

/// Also takes the names that precisions have.
DataType parse_type(std::string_view name) {
  if (name == "fp32") return DataType::float32;
  if (name == "fp16") return DataType::float16;
  if (name == "bf16") return DataType::bfloat16;
  return parse_data_type(name);
}

std::vector<std::string_view> split(std::string_view whole, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= whole.size();) {
    const std::size_t end = std::min(whole.find(separator, start), whole.size());
    parts.push_back(whole.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

template <class T>
T parse_plain(std::string_view digits) {
  T number = 0;
  const auto [end, problem] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (problem != std::errc() || end != digits.data() + digits.size()) fail(code, "expected a number, got '{}'", digits);
  return number;
}

/// A decimal number, or a quotient of two.
double parse_number(std::string_view number) {
  const std::size_t slash = number.find('/');
  if (slash == std::string_view::npos) return parse_plain<double>(number);
  return parse_plain<double>(number.substr(0, slash)) / parse_plain<double>(number.substr(slash + 1));
}

std::vector<double> parse_numbers(std::string_view list) {
  std::vector<double> numbers;
  for (const std::string_view part : split(list, ':')) numbers.push_back(parse_number(part));
  return numbers;
}

bool parse_choice(std::string_view key, std::string_view value, std::string_view no, std::string_view yes) {
  if (value != no && value != yes) fail(code, "expected {0}:{1} or {0}:{2}, got {0}:{3}", key, no, yes, value);
  return value == yes;
}

void parse_layout(std::string_view layout, IoFormat& format) {
  format.channels_last = layout.starts_with("nhwc");
  if (layout == "nhwc" || layout == "nchw") return;
  const std::string_view block = format.channels_last || layout.starts_with("nchw") ? layout.substr(4) : "";
  if (block.find_first_of("123456789") != 0) {
    fail(code, "expected layout:nchw or layout:nhwc, or blocks of channels as in layout:nchw4, got layout:{}", layout);
  }
  format.channel_block = parse_plain<std::int64_t>(block);
}

}  // namespace

IoFormat IoFormat::parse(std::string_view text) try {
  IoFormat format;
  std::set<std::string_view> seen;
  for (const std::string_view item : split(text, ',')) {
    const std::size_t colon = item.find(':');
    const std::string_view key = colon == std::string_view::npos ? "type" : item.substr(0, colon);
    const std::string_view value = colon == std::string_view::npos ? item : item.substr(colon + 1);
    if (key == "type") {
      format.type = parse_type(value);
    } else if (key == "layout") {
      parse_layout(value, format);
    } else if (key == "order") {
      format.bgr = parse_choice(key, value, "rgb", "bgr");
    } else if (key == "scale") {
      format.scale = parse_number(value);
    } else if (key == "mean") {
      format.mean = parse_numbers(value);
    } else if (key == "std") {
      format.deviation = parse_numbers(value);
    } else if (key == "pitch") {
      format.row_pitch = parse_plain<std::int64_t>(value);
    } else {
      fail(code, "expected a type, or one of layout:, order:, scale:, mean:, std: and pitch:, got '{}'", item);
    }
    if (!seen.insert(key).second) fail(code, "the {} is given twice", key);
  }
  return format;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

std::string to_string(const IoFormat& format) try {
  std::string items;
  const auto add_numbers = [&](const char* key, const std::vector<double>& numbers) {
    if (!numbers.empty()) items += text(",{}", key);
    for (const double number : numbers) items += text(":{}", number);
  };
  if (format.type != DataType::undefined) items += text(",{}", format.type);
  if (format.channels_last || format.channel_block != 0)
    items += format.channels_last ? ",layout:nhwc" : ",layout:nchw";
  if (format.channel_block != 0) items += text("{}", format.channel_block);
  if (format.bgr) items += ",order:bgr";
  if (format.scale != 1) add_numbers("scale", {format.scale});
  add_numbers("mean", format.mean);
  add_numbers("std", format.deviation);
  if (format.row_pitch != 0) items += text(",pitch:{}", format.row_pitch);
  return items.empty() ? "layout:nchw" : items.substr(1);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

}  // namespace propfan
