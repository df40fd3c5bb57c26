// The process-wide logger and the dump folder.
#include "core/log.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "core/files.h"
#include "core/guard.h"
#include "core/log_recorder.h"
#include "propfan/printable.h"

namespace propfan {
namespace {

constexpr std::array<std::string_view, 5> severity_names = {"debug", "info", "notice", "warning", "error"};

Severity default_severity() {
  const std::string name = environment("PROPFAN_LOG");
  for (std::size_t i = 0; i < severity_names.size(); ++i) {
    if (name == severity_names[i]) return static_cast<Severity>(i);
  }
  return Severity::notice;
}

struct LogState {
  std::recursive_mutex mutex;
  Logger logger;
  std::atomic<Severity> least = default_severity();
};

LogState& state() {
  // Never destroyed: engines in static storage may log while the process ends.
  static auto* const instance = new LogState;
  return *instance;
}

thread_local LogRecorder* recorder = nullptr;

bool is_recorded(Severity severity) { return severity >= Severity::notice && recorder != nullptr; }
bool is_wanted(Severity severity) { return severity >= state().least.load(std::memory_order_relaxed); }

}  // namespace

LogRecorder::LogRecorder() : outer_(std::exchange(recorder, this)) {}
LogRecorder::~LogRecorder() { recorder = outer_; }

void set_logger(Logger logger, Severity least) try {
  const std::scoped_lock lock(state().mutex);
  state().least = logger ? least : default_severity();
  state().logger = std::move(logger);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

bool log_enabled(Severity severity) { return is_wanted(severity) || is_recorded(severity); }

void log_message(Severity severity, std::string_view message) {
  if (is_recorded(severity)) recorder->messages.push_back({severity, std::string(message)});
  if (!is_wanted(severity)) return;
  const std::string shown = printable(message, true);
  const std::scoped_lock lock(state().mutex);
  if (state().logger) {
    state().logger(severity, shown);
    return;
  }
  const std::string line = text("propfan: {}: {}\n", severity_names.at(static_cast<std::size_t>(severity)), shown);
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

bool dump_enabled() { return !environment("PROPFAN_DUMP").empty(); }

void dump(std::string_view name, std::string_view content) {
  static std::atomic<int> count = 0;
  const std::string folder = environment("PROPFAN_DUMP");
  if (folder.empty()) return;
  make_folders(folder);
  write_file(text("{}/{:04}-{}", folder, count++, name), std::as_bytes(std::span(content)));
}

}  // namespace propfan
