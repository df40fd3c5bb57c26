// The Store of one engine: its file's disposable part, with the cache behind it.
#pragma once

#include <mutex>

#include "formats/checked_cache.h"
#include "runtime/backend.h"

namespace propfan::formats {

class TuningStore final : public runtime::Store {
 public:
  TuningStore(Disposable loaded, const LoadOptions& options);

  std::optional<std::string> find(const std::string& key) override;
  void put(const std::string& key, std::string value) override;
  /// The engine file's own entry if it has one, else `value`. It is saved, but never cached.
  std::string keep(const std::string& key, std::string value);

  /// What a saved engine holds: the entries that this one has used, under the name of its device, and those that it
  /// was loaded with for other devices. Entries that an upgrade has made stale go that way.
  [[nodiscard]] Disposable to_save(const std::string& device_name) const;
  /// The names under which `to_save` has entries.
  [[nodiscard]] std::vector<std::string> devices(const std::string& device_name) const;

 private:
  const Disposable loaded_;
  std::optional<CheckedCache> cache_;
  mutable std::mutex mutex_;
  std::map<std::string, std::string> used_;
};

}  // namespace propfan::formats
