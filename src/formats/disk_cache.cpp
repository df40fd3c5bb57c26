// The cache folder has one file for each entry, named by the digest of its key: a checksum and then the value,
// or an engine file.
#include "formats/disk_cache.h"
#include "core/guard.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "core/files.h"
#include "core/hash.h"
#include "core/log.h"
#include "propfan/cache.h"

namespace propfan {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view tuning_extension = ".entry";
constexpr std::string_view engine_extension = ".built";
constexpr std::size_t size_limit = std::size_t{4} << 30U;
/// Pruning lists the whole folder, so a process does it at its first write and then after this many bytes.
constexpr std::size_t prune_interval = size_limit / 16;

std::string default_folder() {
  if (const std::string folder = environment("XDG_CACHE_HOME"); !folder.empty()) return folder + "/propfan";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/propfan";
}

std::string resolve_folder(const std::string& given) {
  if (!given.empty()) return given;
  const std::string named = environment("PROPFAN_CACHE_DIR");
  return named.empty() ? default_folder() : named;
}

/// A folder that the caller named and that exists may have other uses, so it keeps its mode. A failure shows when the
/// entry is written.
void make_private_folder(const std::string& folder) {
  fs::path made;
  for (const fs::path& part : fs::path(folder)) ::mkdir((made /= part).c_str(), S_IRWXU);
  if (folder != default_folder()) return;
  std::error_code ignored;
  fs::permissions(folder, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove, ignored);
}

std::string path_of(const std::string& folder, const std::string& key, std::string_view extension) {
  return text("{}/{}{}", folder, digest(key), extension);
}

/// Fails harmlessly in a read-only folder.
void mark_as_used(const std::string& path) { ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0); }

struct Entry {
  fs::path path;
  fs::file_time_type used;
  std::size_t bytes = 0;
  bool is_tuning = false;  // which is small and slow to make again, so it goes last
};

std::vector<Entry> list_entries(const std::string& folder) {
  std::vector<Entry> entries;
  std::error_code problem;
  for (fs::directory_iterator file(folder, problem), end; !problem && file != end; file.increment(problem)) {
    const std::string stem = file->path().stem();
    const bool is_digest = stem.size() == 32 && stem.find_first_not_of("0123456789abcdef") == std::string::npos;
    const bool is_tuning = file->path().extension() == tuning_extension;
    if (!is_digest || (!is_tuning && file->path().extension() != engine_extension)) continue;
    std::error_code gone;
    Entry entry = {file->path(), file->last_write_time(gone), file->file_size(gone), is_tuning};
    if (!gone) entries.push_back(std::move(entry));
  }
  if (problem && problem != std::errc::no_such_file_or_directory) {
    fail(ErrorCode::io, "cannot read the cache folder '{}': {}", folder, problem.message());
  }
  return entries;
}

}  // namespace

CacheInfo cache_info(const std::string& folder) { return prune_cache(std::numeric_limits<std::size_t>::max(), folder); }

CacheInfo prune_cache(std::size_t bytes, const std::string& folder) {
  return api::guarded([&] {
    CacheInfo info = {resolve_folder(folder)};
    if (info.folder.empty()) return info;
    std::vector<Entry> entries = list_entries(info.folder);
    std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.is_tuning, entry.used); });
    info.entries = entries.size();
    for (const Entry& entry : entries) info.bytes += entry.bytes;
    for (const Entry& entry : entries) {
      if (info.bytes <= bytes && bytes != 0) break;
      std::error_code problem;
      fs::remove(entry.path, problem);
      if (problem) fail(ErrorCode::io, "cannot remove '{}': {}", entry.path.string(), problem.message());
      info.bytes -= entry.bytes;
      --info.entries;
    }
    return info;
  });
}

namespace formats {

std::uint64_t entry_checksum(const std::string& key, std::string_view value) {
  return hash_bytes(std::as_bytes(std::span(value)), hash_text(key));
}

DiskCache::DiskCache(const std::string& folder) : folder_(resolve_folder(folder)) {}

std::optional<std::string> DiskCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string path = path_of(folder_, key, tuning_extension);
  std::error_code problem;
  const std::size_t size = fs::file_size(path, problem);
  std::uint64_t checksum = 0;
  if (problem || size < sizeof checksum || size > size_limit) return std::nullopt;
  std::string value(size - sizeof checksum, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(reinterpret_cast<char*>(&checksum), sizeof checksum).read(value.data(), std::ssize(value));
  if (!file || checksum != entry_checksum(key, value)) return std::nullopt;
  mark_as_used(path);
  return value;
}

void DiskCache::put(const std::string& key, const std::string& value) {
  write_entry(path_of(folder_, key, tuning_extension), value.size(), [&](AtomicFile& file) {
    const std::uint64_t checksum = entry_checksum(key, value);
    file.write(std::as_bytes(std::span(&checksum, 1)));
    file.write(std::as_bytes(std::span(value)));
  });
}

std::optional<SharedBytes> DiskCache::find_engine(const std::string& key) const {
  const std::string path = path_of(folder_, key, engine_extension);
  std::error_code problem;
  if (folder_.empty() || !fs::is_regular_file(path, problem)) return std::nullopt;
  mark_as_used(path);
  return map_file(path, FileOwner::cache);
}

void DiskCache::put_engine(const std::string& key, std::size_t bytes, const std::function<void(AtomicFile&)>& write) {
  if (bytes <= size_limit / 2) write_entry(path_of(folder_, key, engine_extension), bytes, write);
}

void DiskCache::write_entry(const std::string& path, std::size_t bytes, const std::function<void(AtomicFile&)>& write) {
  if (folder_.empty() || !writable_) return;
  static std::atomic<std::size_t> written = prune_interval;
  try {
    make_private_folder(folder_);
    AtomicFile file(path, FileOwner::cache);
    write(file);
    file.commit(false);
    if (written.fetch_add(bytes) + bytes < prune_interval) return;
    written = 0;
    prune_cache(size_limit, folder_);
  } catch (const Error& error) {
    if (writable_.exchange(false)) log_at(Severity::info, "not writing to the cache: {}", error.what());
  }
}

}  // namespace formats
}  // namespace propfan
