// The `propfan` command: turns every failure into one message and an exit status.
#include <csignal>
#include <cstdio>
#include <new>

#include "cli/arguments.h"
#include "cli/console.h"

namespace {

using propfan::cli::Exit;

Exit report(const char* message, Exit status = Exit::error) {
  static_cast<void>(std::fprintf(stderr, "propfan: error: %s\n", message));
  return status;
}

Exit run_guarded(int count, char** words) {
  try {
    const Exit status = propfan::cli::dispatch(count, words);
    return std::fflush(stdout) == 0 ? status : report("cannot write to standard output");
  } catch (const propfan::Error& error) {
    return report(error.what(), error.code() == propfan::ErrorCode::unsupported ? Exit::no : Exit::error);
  } catch (const std::bad_alloc&) {
    return report("out of memory");
  } catch (const std::exception& error) {
    return report(error.what());
  }
}

}  // namespace

int main(int count, char** words) {
  // A closed pipe and a limit on file sizes then show as failed writes.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  return static_cast<int>(run_guarded(count, words));
}
