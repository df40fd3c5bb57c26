// Starting the program, and the form of its answer: the four fields of each GPU, each ended by a NUL, and then a
// newline.
#include "engine/gpu_listing.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <sstream>

namespace propfan::engine {
namespace {

/// With posix_spawn, which runs no fork handler and copies no page table.
std::string output_of(std::string program) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return "";
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  const std::array<char*, 2> arguments = {program.data(), nullptr};
  pid_t child = 0;
  const bool started = ::posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ) == 0;
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  std::string output;
  std::array<char, 4096> buffer{};
  // Not to the end of the pipe, which a child that another thread forks just now would hold open.
  while (started && output != "\n" && !output.ends_with(std::string_view("\0\n", 2))) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(ends[0], buffer.data(), buffer.size()));
    if (count <= 0) break;
    output.append(buffer.data(), static_cast<std::size_t>(count));
  }
  ::close(ends[0]);
  if (started) TEMP_FAILURE_RETRY(::waitpid(child, nullptr, 0));
  return output;
}

}  // namespace

std::string write_listing(const std::vector<DeviceInfo>& gpus) {
  std::string listing;
  for (const DeviceInfo& gpu : gpus) {
    for (const std::string& field : {gpu.name, gpu.details, std::to_string(gpu.memory_bytes), gpu.problem}) {
      listing += field + '\0';
    }
  }
  return listing + '\n';
}

std::optional<std::vector<DeviceInfo>> list_gpus_with(const std::filesystem::path& program) {
  std::istringstream listing(output_of(program));
  std::vector<std::string> fields;
  for (std::string field; std::getline(listing, field, '\0');) fields.push_back(field);
  if (fields.size() % 4 != 1 || fields.back() != "\n") return std::nullopt;
  std::vector<DeviceInfo> gpus;
  for (std::size_t i = 0; i + 1 < fields.size(); i += 4) {
    gpus.push_back(
        {Device::cuda(static_cast<int>(i / 4)), fields[i], fields[i + 1], std::stoull(fields[i + 2]), fields[i + 3]});
  }
  return gpus;
}

}  // namespace propfan::engine
