// JSON on stdout.
#pragma once

#include <fmt/base.h>
#include <propfan/layer.h>

#include <nlohmann/json.hpp>

namespace propfan::cli {

using Json = nlohmann::ordered_json;

/// Names from a model need not be valid UTF-8; bad bytes are replaced. In ASCII, none can steer a terminal.
inline std::string json_text(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

inline void print_json(const Json& json) { fmt::print("{}", json_text(json)); }

inline Json layer_json(const Layer& layer) {
  return {{"kind", layer.kind},     {"detail", layer.detail},   {"type", to_string(layer.type)},
          {"tactic", layer.tactic}, {"sources", layer.sources}, {"on_host", layer.on_host}};
}

}  // namespace propfan::cli
