// The syntax of ranges, sizes and types.
#include "cli/options.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "cli/console.h"

namespace propfan::cli {
namespace {

/// MIN:OPT:MAX, or one value for all three.
std::array<Shape, 3> parse_range(std::string_view range) {
  std::vector<Shape> shapes;
  for (std::size_t start = 0; start <= range.size();) {
    const std::size_t end = std::min(range.find(':', start), range.size());
    shapes.push_back(parse_shape(range.substr(start, end - start)));
    start = end + 1;
  }
  if (shapes.size() == 1) return {shapes[0], shapes[0], shapes[0]};
  if (shapes.size() != 3) refuse("expected MIN:OPT:MAX or one value, got {} values", shapes.size());
  return {shapes[0], shapes[1], shapes[2]};
}

ShapeRange parse_shape_range(std::string_view range) {
  const auto [min, opt, max] = parse_range(range);
  return {min, opt, max};
}

DimRange parse_dim_range(std::string_view range) {
  const auto [min, opt, max] = parse_range(range);
  if (min.size() != 1 || opt.size() != 1 || max.size() != 1) refuse("expected sizes such as 1:8:64, got shapes");
  return {min[0], opt[0], max[0]};
}

/// A range for each profile, between commas.
template <auto parse>
auto parse_list(std::string_view list) {
  std::vector<decltype(parse(list))> items;
  for (std::size_t start = 0; start <= list.size();) {
    const std::size_t end = std::min(list.find(',', start), list.size());
    items.push_back(parse(list.substr(start, end - start)));
    start = end + 1;
  }
  return items;
}

/// A lone range holds for every profile.
template <class T>
void distribute(const std::map<std::string, std::vector<T>>& lists, std::map<std::string, T>& for_all,
                std::map<std::string, T> Profile::* member, std::vector<Profile>& profiles) {
  for (const auto& [name, list] : lists) {
    if (list.size() == 1) {
      for_all[name] = list[0];
      continue;
    }
    if (!profiles.empty() && profiles.size() != list.size()) {
      refuse("'{}' has {} ranges, but another has {}; give one for each profile, or one for all", name, list.size(),
             profiles.size());
    }
    profiles.resize(list.size());
    for (std::size_t i = 0; i < list.size(); ++i) (profiles[i].*member)[name] = list[i];
  }
}

/// Parses each NAME=VALUE of a repeated flag.
template <class T>
std::map<std::string, T> parse_named(const std::vector<std::string>& assignments, std::string_view flag,
                                     std::string_view form, T (*parse)(std::string_view)) {
  std::map<std::string, T> parsed;
  for (const std::string& assignment : assignments) {
    const auto [name, value] = split_assignment(assignment, fmt::format("{} {}", flag, form));
    if (parsed.contains(name)) refuse("{} is given twice for '{}'", flag, name);
    try {
      parsed[name] = parse(value);
    } catch (const Error& error) {
      refuse("{} {}: {}", flag, assignment, error.what());
    }
  }
  return parsed;
}

}  // namespace

std::pair<std::string, std::string> split_assignment(const std::string& assignment, std::string_view form) {
  const std::size_t split = assignment.rfind('=');
  if (split == std::string::npos || split + 1 == assignment.size()) refuse("expected {}, got '{}'", form, assignment);
  return {assignment.substr(0, split), assignment.substr(split + 1)};
}

std::size_t parse_bytes(const std::string& size, std::string_view flag) {
  double number = -1;
  const char* end = size.data() + size.size();
  std::string unit;
  for (const char* rest = std::from_chars(size.data(), end, number).ptr; rest != end; ++rest) {
    if (*rest != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(*rest)));
  }
  if (number == 0 && unit.empty()) return 0;
  for (const std::string prefix : {"b", "k", "m", "g", "t"}) {
    const bool matches = unit == prefix || (prefix != "b" && (unit == prefix + "b" || unit == prefix + "ib"));
    if (matches && number >= 0 && number < std::ldexp(1.0, 63)) return static_cast<std::size_t>(number);
    number *= 1024;
  }
  refuse("{}: expected a size with a unit, such as 512M or 1GiB, got '{}'", flag, size);
}

BuildOptions parse_options(const ModelArguments& arguments) {
  BuildOptions options;
  if (!arguments.device.empty()) options.device = Device::parse(arguments.device);
  options.threads = arguments.threads;
  options.cache = !arguments.no_cache;
  options.stored_kernels = !arguments.no_stored_kernels;
  options.strict_shapes = arguments.strict_shapes;
  options.progress = progress_printer();
  if (!arguments.precision.empty()) options.precision = parse_precision(arguments.precision);
  options.node_precisions = parse_named(arguments.pins, "--pin", "PATTERN=PRECISION", parse_precision);
  distribute(parse_named(arguments.shapes, "--shape", "NAME=MIN:OPT:MAX or NAME=SHAPE", parse_list<parse_shape_range>),
             options.shapes, &Profile::shapes, options.profiles);
  distribute(parse_named(arguments.dims, "--dim", "NAME=MIN:OPT:MAX or NAME=SIZE", parse_list<parse_dim_range>),
             options.dims, &Profile::dims, options.profiles);
  options.values = parse_named(arguments.values, "--values", "NAME=MIN:OPT:MAX", parse_shape_range);
  options.max_batch_size = arguments.max_batch_size;
  options.io = parse_named(arguments.io, "--io", "NAME=FORMAT", IoFormat::parse);
  if (!arguments.workspace.empty()) options.workspace_bytes = parse_bytes(arguments.workspace, "--workspace");
  return options;
}

}  // namespace propfan::cli
