// The cache of tactics and compiled kernels on disk.
#pragma once

#include <cstddef>
#include <string>

namespace propfan {

struct CacheInfo {
  std::string folder;  // empty if there is no home folder and none is named
  std::size_t entries = 0;
  std::size_t bytes = 0;
};

/// An empty `folder` stands for $PROPFAN_CACHE_DIR, else $XDG_CACHE_HOME/propfan.
CacheInfo cache_info(const std::string& folder = {});

/// Removes the entries that were used longest ago until at most `bytes` are left, and returns what is left. It is safe
/// while other processes use the cache, and touches no file that is not an entry.
CacheInfo prune_cache(std::size_t bytes, const std::string& folder = {});

}  // namespace propfan
