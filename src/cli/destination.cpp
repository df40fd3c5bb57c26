// Checks before a write, and signals during one.
#include "cli/destination.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "cli/console.h"

namespace propfan::cli {
namespace {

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
  if (::access(target.c_str(), W_OK) != 0) {
    throw Error(ErrorCode::io, fmt::format("cannot write '{}': {}", path, std::generic_category().message(errno)));
  }
}

void write_uninterrupted(const std::function<void()>& write) {
  const HeldSignal interrupt(SIGINT);
  const HeldSignal terminate(SIGTERM);
  write();
}

}  // namespace propfan::cli
