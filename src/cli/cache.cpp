// `propfan cache`
#include "cli/arguments.h"
#include "cli/console.h"
#include "cli/options.h"

namespace propfan::cli {

Exit manage_cache(const Arguments& arguments) {
  const std::string& action = arguments.cache_action;
  const bool prune = action == "prune";
  if ((action != "list" && action != "clear" && !prune) || prune == arguments.cache_size.empty()) {
    refuse("expected `propfan cache list`, `propfan cache clear` or `propfan cache prune SIZE`");
  }
  const CacheInfo info =
      action == "list" ? cache_info() : prune_cache(prune ? parse_bytes(arguments.cache_size, "prune") : 0);
  if (info.folder.empty()) refuse("there is no cache folder; name one in $PROPFAN_CACHE_DIR");
  fmt::print("{}: {} entries, {}\n", info.folder, info.entries, describe_bytes(info.bytes));
  return Exit::success;
}

}  // namespace propfan::cli
