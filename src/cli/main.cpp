// The `propfan` command.
#include <csignal>

#include "cli/arguments.h"
#include "cli/console.h"
#include "cli/sources.h"

int main(int count, char** words) {
  // A closed pipe and a limit on file sizes then show as failed writes.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  propfan::cli::watch_sources();
  return static_cast<int>(propfan::cli::reporting_errors([&] { return propfan::cli::dispatch(count, words); }));
}
