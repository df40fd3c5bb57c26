// Reading files, and writing them so that a reader sees all of one or none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "propfan/file_observer.h"

namespace propfan {

/// Read-only bytes and whatever keeps them alive.
struct SharedBytes {
  std::shared_ptr<const void> owner;
  std::span<const std::byte> bytes;
};

/// Whose file it is. The file observer hears only of the caller's, and only this user may read the cache's.
enum class FileOwner : std::uint8_t { caller, cache };

/// Tells the file observer, for a file that is opened by other means than those here.
void report_file(FileUse use, const std::string& path);

/// Maps a regular file; reads a pipe to its end.
SharedBytes map_file(const std::string& path, FileOwner owner = FileOwner::caller);

/// False for a pipe, and for a file that has no name in any folder, such as one from memfd_create.
bool is_stored_file(const std::string& path);

/// Writes to a temporary file beside `path`, which `commit` renames. Without `commit`, nothing is left behind.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path, FileOwner owner = FileOwner::caller);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  /// Gives up the file handle before a `commit` that is not durable. If the process then dies, the temporary file is
  /// left behind.
  void close();
  /// A file that can be made again, such as a cache entry, need not be `durable` across a power cut.
  void commit(bool durable = true);

 private:
  std::string path_;
  std::string temporary_;  // empty when `path_` is a device or a pipe, which is written directly
  int descriptor_ = -1;
};

/// An AtomicFile in one call.
void write_file(const std::string& path, std::span<const std::byte> bytes, bool durable = false);
void make_folders(const std::string& path);

/// The value of an environment variable; empty if it is unset.
std::string environment(const char* name);

}  // namespace propfan
