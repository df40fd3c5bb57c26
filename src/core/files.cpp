// File access through POSIX calls.
#include "core/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <system_error>
#include <vector>

#include "core/error.h"
#include "core/guard.h"

namespace propfan {
namespace {

[[noreturn]] void fail_io(const char* action, const std::string& path, int number = errno) {
  fail(ErrorCode::io, "cannot {} '{}': {}", action, path, std::generic_category().message(number));
}

SharedBytes read_to_end(int descriptor, const std::string& path) {
  auto content = std::make_shared<std::vector<std::byte>>();
  std::array<std::byte, 65536> block{};
  while (true) {
    const ssize_t count = ::read(descriptor, block.data(), block.size());
    if (count == 0) return {content, *content};
    if (count < 0 && errno != EINTR) fail_io("read", path);
    if (count > 0) content->insert(content->end(), block.begin(), block.begin() + count);
  }
}

/// The name through which a file that has none can be given one.
std::string link_to(int descriptor) { return text("/proc/self/fd/{}", descriptor); }

/// A file without a name, which vanishes if the process dies; -1 where the system has no such thing.
int open_unnamed(const std::filesystem::path& folder, mode_t mode) {
  if (::access("/proc/self/fd", X_OK) != 0) return -1;
  return ::open(folder.empty() ? "." : folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
}

/// These stand for an open file, which may be a regular one.
bool names_a_descriptor(std::string_view path) {
  return path == "/dev/stdout" || path == "/dev/stderr" || path.starts_with("/dev/fd/");
}

struct Observation {
  std::recursive_mutex mutex;
  FileObserver observer;
};

Observation& observation() {
  // Never destroyed: an engine in static storage may be saved while the process ends.
  static auto* const instance = new Observation;
  return *instance;
}

}  // namespace

void set_file_observer(FileObserver observer) try {
  const std::scoped_lock lock(observation().mutex);
  observation().observer = std::move(observer);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

void report_file(FileUse use, const std::string& path) {
  const std::scoped_lock lock(observation().mutex);
  if (observation().observer) observation().observer(use, path);
}

SharedBytes map_file(const std::string& path, FileOwner owner) {
  if (owner == FileOwner::caller) report_file(FileUse::read, path);
  int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_io("read", path);
  const std::unique_ptr<int, void (*)(const int*)> closer(&descriptor, [](const int* open) { ::close(*open); });
  struct stat status = {};
  if (::fstat(descriptor, &status) != 0) fail_io("read", path);
  if (S_ISDIR(status.st_mode)) fail_io("read", path, EISDIR);
  if (!S_ISREG(status.st_mode) || status.st_size == 0) return read_to_end(descriptor, path);
  const auto size = static_cast<std::size_t>(status.st_size);
  void* data = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return read_to_end(descriptor, path);
  return {std::shared_ptr<void>(data, [size](void* mapped) { ::munmap(mapped, size); }),
          {static_cast<const std::byte*>(data), size}};
}

bool is_stored_file(const std::string& path) {
  struct stat status = {};
  return ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink > 0;
}

AtomicFile::AtomicFile(std::string path, FileOwner owner) : path_(std::move(path)) {
  if (owner == FileOwner::caller) report_file(FileUse::write, path_);
  struct stat status = {};
  const bool exists = ::stat(path_.c_str(), &status) == 0;
  if (exists && S_ISDIR(status.st_mode)) fail_io("write", path_, EISDIR);
  if (exists && (!S_ISREG(status.st_mode) || names_a_descriptor(path_))) {
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (descriptor_ < 0) fail_io("write", path_);
    return;
  }
  static std::atomic<unsigned> count = 0;
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  const std::filesystem::path folder = std::filesystem::path(path_).parent_path();
  temporary_ = folder / text(".propfan-{}-{:x}-{}.tmp", ::getpid(), now, count++);
  const mode_t mode = owner == FileOwner::cache ? 0600 : 0666;
  descriptor_ = open_unnamed(folder, mode);
  if (descriptor_ < 0) descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor_ < 0) fail_io("write", path_);
  if (exists && owner == FileOwner::caller) ::fchmod(descriptor_, status.st_mode & 0777U);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_io("write", path_);
    if (count > 0) bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void AtomicFile::close() {
  // A link cannot replace a file, so an unnamed one gets the temporary name first.
  if (!temporary_.empty() && ::access(temporary_.c_str(), F_OK) != 0 &&
      ::linkat(AT_FDCWD, link_to(descriptor_).c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    fail_io("write", path_);
  }
  const int descriptor = descriptor_;
  descriptor_ = -1;
  if (::close(descriptor) != 0) fail_io("write", path_);
}

void AtomicFile::commit(bool durable) {
  if (durable && !temporary_.empty() && ::fsync(descriptor_) != 0) fail_io("write", path_);
  if (descriptor_ >= 0) close();
  if (!temporary_.empty() && ::rename(temporary_.c_str(), path_.c_str()) != 0) fail_io("write", path_);
  temporary_.clear();
}

void write_file(const std::string& path, std::span<const std::byte> bytes, bool durable) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit(durable);
}

void make_folders(const std::string& path) {
  std::error_code problem;
  std::filesystem::create_directories(path, problem);
  if (problem) fail_io("create the folder", path, problem.value());
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Propfan never sets variables
  return value != nullptr ? value : "";
}

}  // namespace propfan
