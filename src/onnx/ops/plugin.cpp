// The fields of plugins.
#include "onnx/ops/plugin.h"

#include "onnx/model.h"

namespace propfan::onnx {
namespace {

template <class T>
bool holds(Call& call, std::string_view name) {
  const AttributeDef* attribute = call.attribute(name);
  return attribute != nullptr && std::holds_alternative<T>(attribute->value);
}

template <class T>
T only(const std::vector<T>& list, std::string_view name) {
  if (list.size() != 1) {
    reject(ErrorCode::invalid_model, "attribute '{}' must be one number, but has {}", name, list.size());
  }
  return list[0];
}

}  // namespace

Plugin::Plugin(Call& call) : call_(call) {
  call.ignore("plugin_version");
  call.ignore("plugin_namespace");
}

std::int64_t Plugin::integer(std::string_view name, std::optional<std::int64_t> fallback) {
  return holds<Ints>(call_, name) ? only(call_.ints(name), name) : call_.integer(name, fallback);
}

std::int64_t Plugin::count(std::string_view name, std::optional<std::int64_t> fallback) {
  const std::int64_t number = integer(name, fallback);
  if (number < 1) invalid("{} is {}; expected at least 1", name, number);
  return number;
}

bool Plugin::flag(std::string_view name, bool fallback) { return integer(name, fallback ? 1 : 0) != 0; }

double Plugin::real(std::string_view name) {
  return holds<std::vector<double>>(call_, name) ? only(call_.reals(name), name) : call_.real(name);
}

Ints Plugin::pair(std::string_view name, std::int64_t fallback) {
  const bool is_pair = holds<Ints>(call_, name) && call_.ints(name).size() == 2;
  return is_pair ? call_.ints(name) : Ints(2, integer(name, fallback));
}

}  // namespace propfan::onnx
