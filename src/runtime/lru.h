// A small table that forgets what was used longest ago.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace propfan::runtime {

/// Searched from the newest entry back, so repeating the last key costs one comparison. Finding allocates nothing.
template <class Key, class Item>
class Lru {
 public:
  /// Null if there is none. The pointer is valid until the next call.
  Item* find(const Key& key) {
    const auto found =
        std::find_if(entries_.rbegin(), entries_.rend(), [&](const auto& entry) { return entry.first == key; });
    if (found == entries_.rend()) return nullptr;
    std::rotate(found.base() - 1, found.base(), entries_.end());
    return &entries_.back().second;
  }

  Item& add(Key key, Item item) { return entries_.emplace_back(std::move(key), std::move(item)).second; }

  void keep_newest(std::size_t count) {
    if (entries_.size() > count) entries_.erase(entries_.begin(), entries_.end() - static_cast<std::ptrdiff_t>(count));
  }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }

 private:
  std::vector<std::pair<Key, Item>> entries_;
};

}  // namespace propfan::runtime
