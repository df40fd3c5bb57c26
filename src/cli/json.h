// JSON on stdout.
#pragma once

#include <fmt/base.h>

#include <nlohmann/json.hpp>

namespace propfan::cli {

using Json = nlohmann::ordered_json;

/// Names from a model need not be valid UTF-8; bad bytes are replaced.
inline void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace propfan::cli
