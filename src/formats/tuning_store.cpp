// Looks for tuning in the engine, then in the cache.
#include "formats/tuning_store.h"

namespace propfan::formats {

TuningStore::TuningStore(Disposable loaded, const LoadOptions& options) : loaded_(std::move(loaded)) {
  if (options.cache) cache_.emplace(options);
}

std::optional<std::string> TuningStore::find(const std::string& key) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = used_.find(key); found != used_.end()) return found->second;
    // Under any device's name: the key says whether an entry applies.
    for (const auto& [device, entries] : loaded_) {
      if (const auto found = entries.find(key); found != entries.end()) return used_.insert(*found).first->second;
    }
  }
  std::optional<std::string> value = cache_ ? cache_->find(key) : std::nullopt;
  if (!value) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  return used_.try_emplace(key, std::move(*value)).first->second;
}

void TuningStore::put(const std::string& key, std::string value) {
  if (cache_) cache_->put(key, value);
  const std::scoped_lock lock(mutex_);
  used_.insert_or_assign(key, std::move(value));
}

std::string TuningStore::keep(const std::string& key, std::string value) {
  for (const auto& [device, entries] : loaded_) {
    if (const auto found = entries.find(key); found != entries.end()) value = found->second;
  }
  const std::scoped_lock lock(mutex_);
  return used_[key] = std::move(value);
}

Disposable TuningStore::to_save(const std::string& device_name) const {
  Disposable result = loaded_;
  const std::scoped_lock lock(mutex_);
  if (!used_.empty()) result[device_name] = used_;
  return result;
}

std::vector<std::string> TuningStore::devices(const std::string& device_name) const {
  std::vector<std::string> names;
  for (const auto& item : loaded_) names.push_back(item.first);
  const std::scoped_lock lock(mutex_);
  if (!used_.empty() && !loaded_.contains(device_name)) names.push_back(device_name);
  return names;
}

}  // namespace propfan::formats
