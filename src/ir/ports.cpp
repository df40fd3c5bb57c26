// Looks up a port, or says which there are.
#include "ir/ports.h"

namespace propfan::ir {

std::string quote_all(std::span<const std::string_view> names) {
  std::vector<std::string> quoted;
  quoted.reserve(names.size());
  for (const std::string_view name : names) quoted.push_back(text("'{}'", name));
  return quoted.empty() ? "none" : join(quoted);
}

std::size_t find_port(const std::vector<Port>& ports, std::string_view name, const char* what, ErrorCode code) {
  std::vector<std::string_view> names;
  for (const Port& port : ports) {
    if (port.name == name) return names.size();
    names.emplace_back(port.name);
  }
  fail(code, "the model has no {} named '{}'; its {}s are: {}", what, name, what, quote_all(names));
}

}  // namespace propfan::ir
