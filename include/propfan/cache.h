// The cache of engines, tactics and compiled kernels.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

namespace propfan {

/// Takes the place of the cache folder. It may forget any entry, and is called from any thread that uses an engine.
class Cache {
 public:
  virtual ~Cache() = default;

  /// A key is 32 hexadecimal digits, and a value any bytes. A damaged value counts as none.
  virtual std::optional<std::string> find(const std::string& key) = 0;
  virtual void put(const std::string& key, std::string value) = 0;
};

/// A cache in this process's memory, which drops the entries used longest ago beyond `bytes`.
std::shared_ptr<Cache> make_memory_cache(std::size_t bytes);

struct CacheInfo {
  std::string folder;  // empty if there is no home folder and none is named
  std::size_t entries = 0;
  std::size_t bytes = 0;
};

/// An empty `folder` stands for $PROPFAN_CACHE_DIR, else $XDG_CACHE_HOME/propfan.
CacheInfo cache_info(const std::string& folder = {});

/// Removes entries until at most `bytes` are left, and returns what is left: engines before tuning, and those used
/// longest ago first. It is safe while other processes use the cache, and touches no file that is not an entry.
CacheInfo prune_cache(std::size_t bytes, const std::string& folder = {});

}  // namespace propfan
