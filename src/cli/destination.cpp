// Checks before a write, and signals during one.
#include "cli/destination.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>

#include "cli/console.h"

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

void check_destination(const std::string& path, const std::vector<std::string>& sources) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  for (const std::string& source : sources) {
    if (fs::is_regular_file(source, ignored) && fs::equivalent(path, source, ignored)) {
      refuse("writing '{}' would replace a file that this command reads; choose another name", path);
    }
  }
  // Folders, devices and pipes are written in place; a file is replaced, which takes its folder.
  fs::path target = fs::absolute(path);
  if (!target.has_filename()) target = target.parent_path();
  if (!fs::exists(target, ignored) || fs::is_regular_file(target, ignored)) target = target.parent_path();
  if (::access(target.c_str(), W_OK) != 0) fail_to_write(path, errno);
}

void write_uninterrupted(const std::function<void()>& write) {
  const HeldSignal interrupt(SIGINT);
  const HeldSignal terminate(SIGTERM);
  write();
}

void write_whole(const std::string& path, std::string_view content) {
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
