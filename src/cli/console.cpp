// Text for stdout and stderr.
#include "cli/console.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <new>

namespace propfan::cli {
namespace {

/// The first and the last; --json lists them all.
std::string abridged(const std::vector<std::string>& names) {
  if (names.size() <= 1) return names.empty() ? "" : names.front();
  if (names.size() == 2) return names.front() + ", " + names.back();
  return fmt::format("{}, {} more, {}", names.front(), names.size() - 2, names.back());
}

Exit report(const char* message, Exit status = Exit::error) {
  say("error", message);
  return status;
}

}  // namespace

Exit reporting_errors(const std::function<Exit()>& work) {
  try {
    const Exit status = work();
    return std::fflush(stdout) == 0 ? status : report("cannot write to standard output");
  } catch (const Error& error) {
    return report(error.what(), error.code() == ErrorCode::unsupported ? Exit::no : Exit::error);
  } catch (const std::bad_alloc&) {
    static_cast<void>(std::fputs("propfan: error: out of memory\n", stderr));  // `say` would need some
    return Exit::error;
  } catch (const std::exception& error) {
    return report(error.what());
  }
}

void say(std::string_view label, std::string_view message) {
  static_cast<void>(std::fputs(fmt::format("propfan: {}: {}\n", label, printable(message, true)).c_str(), stderr));
}

decltype(LoadOptions::progress) progress_printer() {
  return [since = Stopwatch()](std::string_view stage, std::size_t done, std::size_t total) mutable {
    constexpr double seconds_between_lines = 2;
    if (since.seconds() < seconds_between_lines) return;
    since = {};
    say("progress", total == 0 ? std::string(stage) : fmt::format("{} {}/{}", stage, done, total));
  };
}

std::string format_table(Table rows, std::string_view separator, std::size_t widest) {
  std::vector<std::size_t> widths;
  for (Row& row : rows) {
    for (std::string& cell : row) cell = printable(cell);
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], std::min(row[i].size(), widest));
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i)
      line += fmt::format("{}{:{}}", i == 0 ? "" : separator, row[i], widths[i]);
    line.erase(line.find_last_not_of(' ') + 1);
    text += line + '\n';
  }
  return text;
}

void print_table(const Table& rows) { fmt::print("{}", format_table(rows, "  ", 60)); }

Row layer_header(Row start) {
  start.insert(start.end(), {"kind", "computes", "tactic", "ONNX nodes"});
  return start;
}

Row layer_row(Row start, const Layer& layer) {
  start.insert(start.end(),
               {layer.kind + (layer.on_host ? " (host)" : ""), layer.detail, layer.tactic, abridged(layer.sources)});
  return start;
}

std::string describe(Device device) {
  // Listing the devices starts the GPU's driver, which a run on the CPU should not pay for.
  if (device.kind == Device::Kind::cuda) {
    for (const DeviceInfo& info : devices()) {
      if (info.device == device) return fmt::format("{} ({})", to_string(device), info.name);
    }
  }
  return to_string(device);
}

std::string describe_shape(const Port& port) {
  if (!port.shape) return "any rank";
  if (std::ranges::all_of(*port.shape, [](std::int64_t size) { return size >= 0; })) return to_string(*port.shape);
  std::vector<std::string> sizes;
  for (const std::int64_t size : *port.shape) {
    const bool named = sizes.size() < port.dim_names.size() && !port.dim_names[sizes.size()].empty();
    sizes.push_back(size >= 0 ? std::to_string(size) : named ? port.dim_names[sizes.size()] : "?");
  }
  return fmt::format("{}", fmt::join(sizes, " x "));
}

std::string describe(const Value& value) {
  if (value.kind() == Value::Kind::none) return "nothing";
  if (value.kind() == Value::Kind::sequence) return fmt::format("a sequence of {} tensors", value.sequence().size());
  return fmt::format("{} {}", to_string(value.tensor().type()), to_string(value.tensor().shape()));
}

std::string list_names(const std::vector<Port>& ports) {
  std::string names;
  for (const Port& port : ports) names += fmt::format("{}'{}'", names.empty() ? "" : ", ", port.name);
  return names.empty() ? "none" : names;
}

std::string describe_bytes(std::size_t bytes) {
  auto size = static_cast<double>(bytes);
  if (size < 1024) return fmt::format("{} bytes", bytes);
  for (const char* unit : {"KiB", "MiB"}) {
    size /= 1024;
    if (size < 1024) return fmt::format("{:.1f} {}", size, unit);
  }
  return fmt::format("{:.1f} GiB", size / 1024);
}

}  // namespace propfan::cli
