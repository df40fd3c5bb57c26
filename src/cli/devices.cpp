// `propfan devices`
#include "cli/arguments.h"
#include "cli/console.h"

namespace propfan::cli {

Exit list_devices(const Arguments& /*arguments*/) {
  Table table;
  for (const DeviceInfo& info : devices()) {
    table.push_back({to_string(info.device), info.name, info.memory_bytes > 0 ? describe_bytes(info.memory_bytes) : "",
                     info.problem.empty() ? info.details : "cannot be used: " + info.problem});
  }
  print_table(table);
  return Exit::success;
}

}  // namespace propfan::cli
