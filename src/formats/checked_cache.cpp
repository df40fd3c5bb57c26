// Keeps a caller's cache from doing harm, and stores whole engines.
#include "formats/checked_cache.h"

#include <cstring>

#include "core/hash.h"
#include "core/log.h"

namespace propfan::formats {
namespace {

using Bytes = std::span<const std::byte>;

void put_checked(Cache& cache, const std::string& key, std::string value) {
  const std::uint64_t checksum = entry_checksum(key, value);
  value.append(reinterpret_cast<const char*>(&checksum), sizeof checksum);
  try {
    cache.put(digest(key), std::move(value));
  } catch (const std::exception& error) {
    log_at(Severity::warning, "cannot write to the cache: {}", error.what());
  }
}

}  // namespace

std::optional<std::string> CheckedCache::find(const std::string& key) const {
  if (!custom_) return disk_.find(key);
  std::optional<std::string> value;
  try {
    value = custom_->find(digest(key));
  } catch (const std::exception& error) {
    log_at(Severity::warning, "cannot read the cache: {}", error.what());
  }
  std::uint64_t checksum = 0;
  if (!value || value->size() < sizeof checksum) return std::nullopt;
  std::memcpy(&checksum, value->data() + value->size() - sizeof checksum, sizeof checksum);
  value->resize(value->size() - sizeof checksum);
  if (checksum != entry_checksum(key, *value)) value.reset();
  return value;
}

void CheckedCache::put(const std::string& key, const std::string& value) {
  if (custom_) return put_checked(*custom_, key, value);
  disk_.put(key, value);
}

std::optional<Durable> CheckedCache::find_engine(const std::string& key) const {
  try {
    const std::string label = "an entry of the cache";
    if (custom_) {
      const std::optional<std::string> value = find(key);
      if (value) return read_engine_file(std::as_bytes(std::span(*value)), label).durable;
    } else if (const std::optional<SharedBytes> file = disk_.find_engine(key)) {
      return read_engine_file(file->bytes, label).durable;
    }
  } catch (const Error& error) {
    log_at(Severity::info, "{}", error.what());
  }
  return std::nullopt;
}

void CheckedCache::put_engine(const std::string& key, const Durable& durable) {
  const std::size_t bytes = weight_bytes(*durable.graph);
  if (!custom_) {
    return disk_.put_engine(
        key, bytes, [&](AtomicFile& file) { write_engine_file({durable, {}}, [&](Bytes part) { file.write(part); }); });
  }
  std::string value;
  value.reserve(bytes + (bytes / 64));
  write_engine_file({durable, {}},
                    [&](Bytes part) { value.append(reinterpret_cast<const char*>(part.data()), part.size()); });
  put_checked(*custom_, key, std::move(value));
}

}  // namespace propfan::formats
