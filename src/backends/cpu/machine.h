// What the operating system says about the processor and the memory.
#pragma once

#include <cstddef>
#include <string>

namespace propfan::cpu {

/// How many threads can run at once, given the process's affinity and its container's quota.
int usable_cpus();
/// Lets the calling thread run wherever the main thread may, even if a pinned thread started it.
void adopt_process_affinity();
/// The whole CPUs that the control groups in `membership` (as /proc/self/cgroup) grant, or 0 if they set no limit.
/// `root` is where their file system is mounted.
int cpu_quota(const std::string& root, const std::string& membership);

std::string processor_name();
std::size_t memory_bytes();

}  // namespace propfan::cpu
