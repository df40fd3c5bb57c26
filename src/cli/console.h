// How the commands talk: errors, notices, progress, tables and the spelling of common things.
#pragma once

#include <fmt/format.h>
#include <propfan/propfan.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "cli/arguments.h"

namespace propfan::cli {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Error(ErrorCode::invalid_argument, fmt::format(pattern, std::forward<Args>(arguments)...));
}

/// Writes "propfan: `label`: `message`" to stderr.
void say(std::string_view label, std::string_view message);

template <class... Args>
void notice(fmt::format_string<Args...> pattern, Args&&... arguments) {
  say("notice", fmt::format(pattern, std::forward<Args>(arguments)...));
}

/// Turns every failure of `work` into one message and an exit status.
Exit reporting_errors(const std::function<Exit()>& work);

/// For LoadOptions::progress: silent on short work, then a line every few seconds.
decltype(LoadOptions::progress) progress_printer();

using Row = std::vector<std::string>;
using Table = std::vector<Row>;

/// With aligned columns and printable cells. A cell above `widest` moves only the rest of its own row.
std::string format_table(Table rows, std::string_view separator, std::size_t widest);
/// Prints that to stdout.
void print_table(const Table& rows);

/// `start`, then the columns that describe a layer.
Row layer_header(Row start);
Row layer_row(Row start, const Layer& layer);

/// "cuda:0 (NVIDIA H100)"
std::string describe(Device device);
/// "batch x 3 x 224 x 224", with "?" for a dynamic size that has no name.
std::string describe_shape(const Port& port);
/// "float32 1x1000", "a sequence of 2 tensors" or "nothing".
std::string describe(const Value& value);
/// "'a', 'b'"
std::string list_names(const std::vector<Port>& ports);
std::string describe_bytes(std::size_t bytes);

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace propfan::cli
