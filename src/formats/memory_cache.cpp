// A cache that lasts as long as the process.
#include <list>
#include <mutex>
#include <unordered_map>

#include "core/guard.h"
#include "propfan/cache.h"

namespace propfan {
namespace {

class MemoryCache final : public Cache {
 public:
  explicit MemoryCache(std::size_t limit) : limit_(limit) {}

  std::optional<std::string> find(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return std::nullopt;
    entries_.splice(entries_.end(), entries_, found->second);
    return found->second->second;
  }

  void put(const std::string& key, std::string value) override {
    const std::scoped_lock lock(mutex_);
    if (const auto found = places_.find(key); found != places_.end()) remove(found->second);
    if (value.size() > limit_) return;
    while (value.size() > limit_ - bytes_) remove(entries_.begin());
    bytes_ += value.size();
    places_[key] = entries_.emplace(entries_.end(), key, std::move(value));
  }

 private:
  using Entries = std::list<std::pair<std::string, std::string>>;

  void remove(Entries::iterator entry) {
    bytes_ -= entry->second.size();
    places_.erase(entry->first);
    entries_.erase(entry);
  }

  std::size_t limit_;
  std::mutex mutex_;
  Entries entries_;  // the one used longest ago first
  std::unordered_map<std::string, Entries::iterator> places_;
  std::size_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<Cache> make_memory_cache(std::size_t bytes) try {
  return std::make_shared<MemoryCache>(bytes);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

}  // namespace propfan
