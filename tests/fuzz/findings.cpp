// libFuzzer's own limits are on the wall clock, and it stops at the first finding.
#include "findings.h"

#include <sys/time.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"

namespace propfan::fuzz {
namespace {

std::span<const std::byte> current;
thread_local bool testing = false;

void save(const std::string& finding) {
  std::fprintf(stderr, "finding: %s\n", finding.c_str());
  write_file(text("{}{:016x}", environment("PROPFAN_FINDINGS"), hash_bytes(current)), current);
}

}  // namespace

void watch(std::span<const std::byte> input, const std::function<void()>& test) {
  current = input;
  std::signal(SIGVTALRM, [](int) { std::abort(); });
  std::signal(SIGXCPU, [](int) { std::raise(SIGUSR1); });  // libFuzzer's request to finish
  const itimerval limit = {.it_value = {.tv_sec = 30}};
  ::setitimer(ITIMER_VIRTUAL, &limit, nullptr);
  testing = true;
  test();
  testing = false;
}

bool is_testing() { return testing; }

void report(const std::string& finding) {
  // The start of a message names the node, and its end the fault.
  constexpr std::size_t telling = 60;
  static std::set<std::string> kinds;
  std::string kind = finding;
  std::erase_if(kind, [](char c) { return c >= '0' && c <= '9'; });
  if (kinds.insert(kind.substr(kind.size() - std::min(kind.size(), telling))).second) save(finding);
}

/// UBSan calls this once for each place in the source.
extern "C" void __ubsan_on_report() { save("undefined behaviour"); }  // NOLINT(bugprone-reserved-identifier)

}  // namespace propfan::fuzz
