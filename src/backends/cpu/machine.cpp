// Reads the processor's name, the affinity mask and the control groups.
#include "backends/cpu/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace propfan::cpu {
namespace {

using Mask = std::array<cpu_set_t, 8>;  // room for 8192 CPUs

/// The start of a file that the kernel makes up as it is read; empty if there is none.
std::string read_start(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return {};
  std::string content(4096, '\0');
  content.resize(std::fread(content.data(), 1, content.size(), file));
  std::fclose(file);
  return content;
}

/// Version 2 of control groups has both numbers in one file, and "max" for no limit; version 1 has two files, and -1.
int folder_quota(const std::string& folder) {
  std::string numbers = read_start(folder + "/cpu.max");
  if (numbers.empty()) numbers = read_start(folder + "/cpu.cfs_quota_us") + read_start(folder + "/cpu.cfs_period_us");
  char* rest = nullptr;
  const double quota = std::strtod(numbers.c_str(), &rest);
  const double period = std::strtod(rest, nullptr);
  // Rounded down: threads that exceed the quota are all stopped until the next period.
  return quota > 0 && period > 0 ? static_cast<int>(std::clamp(std::floor(quota / period), 1.0, 1e6)) : 0;
}

int affinity_count() {
  Mask mask{};
  if (sched_getaffinity(getpid(), sizeof(mask), mask.data()) == 0) return CPU_COUNT_S(sizeof(mask), mask.data());
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

}  // namespace

int cpu_quota(const std::string& root, const std::string& membership) {
  int least = 0;
  for (std::size_t start = 0, end = 0; start < membership.size(); start = end + 1) {
    end = std::min(membership.find('\n', start), membership.size());
    const std::string line = membership.substr(start, end - start);  // number:controllers:path
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = controllers.empty() ? root : root + "/cpu";
    // Every ancestor's limit applies, and inside a container only the top folder exists.
    for (std::string path = line.substr(second + 1);; path.resize(path.rfind('/'))) {
      const int quota = folder_quota(mount + path);
      if (quota > 0 && (least == 0 || quota < least)) least = quota;
      if (path.find('/') == std::string::npos) break;
    }
  }
  return least;
}

int usable_cpus() {
  const int quota = cpu_quota("/sys/fs/cgroup", read_start("/proc/self/cgroup"));
  const int allowed = std::max(affinity_count(), 1);
  return quota > 0 ? std::min(quota, allowed) : allowed;
}

void adopt_process_affinity() {
  Mask mask{};
  if (sched_getaffinity(getpid(), sizeof(mask), mask.data()) == 0) sched_setaffinity(0, sizeof(mask), mask.data());
}

std::string processor_name() {
  const std::string info = read_start("/proc/cpuinfo");
  const std::size_t colon = info.find(": ", info.find("model name"));
  return colon == std::string::npos ? "CPU" : info.substr(colon + 2, info.find('\n', colon) - colon - 2);
}

std::size_t memory_bytes() {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
}

}  // namespace propfan::cpu
