// Checks before a write, and signals during one.
#include "cli/destination.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <set>

#include "cli/console.h"
#include "cli/sources.h"

namespace propfan::cli {
namespace {

[[noreturn]] void fail_to_write(const std::string& path, int reason) {
  throw Error(ErrorCode::io, fmt::format("cannot write '{}': {}", path, std::generic_category().message(reason)));
}

volatile std::sig_atomic_t held_signal = 0;

class HeldSignal {
 public:
  explicit HeldSignal(int number)
      : number_(number), previous_(std::signal(number, [](int sent) { held_signal = sent; })) {}
  HeldSignal(const HeldSignal&) = delete;
  HeldSignal& operator=(const HeldSignal&) = delete;
  ~HeldSignal() {
    static_cast<void>(std::signal(number_, previous_));
    if (held_signal == number_) static_cast<void>(std::raise(number_));
  }

 private:
  int number_;
  void (*previous_)(int);
};

}  // namespace

void check_destination(const std::string& path) {
  namespace fs = std::filesystem;
  protect_sources(path);
  std::error_code ignored;
  // Folders, devices and pipes are written in place; a file is replaced, which takes its folder.
  fs::path target = fs::absolute(path);
  if (!target.has_filename()) target = target.parent_path();
  if (!fs::exists(target, ignored) || fs::is_regular_file(target, ignored)) target = target.parent_path();
  if (::access(target.c_str(), W_OK) != 0) fail_to_write(path, errno);
}

void check_destinations(const std::vector<std::string>& paths) {
  std::set<std::filesystem::path> written;
  for (const std::string& path : paths) {
    if (path.empty()) continue;
    check_destination(path);
    if (std::filesystem::is_other(path)) continue;
    if (!written.insert(std::filesystem::weakly_canonical(std::filesystem::absolute(path))).second) {
      refuse("two flags would write '{}'; give each its own file", path);
    }
  }
}

void write_uninterrupted(const std::function<void()>& write) {
  const HeldSignal interrupt(SIGINT);
  const HeldSignal terminate(SIGTERM);
  write();
}

void write_whole(const std::string& path, std::string_view content) {
  protect_sources(path);
  write_uninterrupted([&] {
    std::error_code ignored;
    const bool in_place = std::filesystem::is_other(path, ignored);
    const std::string temporary = in_place ? path : fmt::format("{}.{}.tmp", path, ::getpid());
    std::FILE* file = std::fopen(temporary.c_str(), in_place ? "we" : "wxe");
    if (file == nullptr) fail_to_write(path, errno);
    const bool written = std::fwrite(content.data(), 1, content.size(), file) == content.size();
    if (std::fclose(file) == 0 && written && (in_place || std::rename(temporary.c_str(), path.c_str()) == 0)) return;
    const int reason = errno;
    if (!in_place) std::filesystem::remove(temporary, ignored);
    fail_to_write(path, reason);
  });
}

}  // namespace propfan::cli
