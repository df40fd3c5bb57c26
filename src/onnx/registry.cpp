// The table of lowerings, filled from each Family on first use.
#include <algorithm>
#include <tuple>

#include "onnx/lowering.h"

namespace propfan::onnx {
namespace {

constinit const Family* last_family = nullptr;

using Key = std::tuple<std::string_view, std::string_view, int>;
Key key_of(const Operator& entry) { return {entry.domain, entry.name, entry.since}; }

}  // namespace

Family::Family(const char* title, void (*fill)(Registry&)) noexcept : title(title), fill(fill), next(last_family) {
  last_family = this;
}

Operator& Registry::add(std::string_view name, int since, Expr (*lower)(Call&)) {
  const std::size_t dot = name.rfind('.');
  const bool has_domain = dot != std::string_view::npos;
  return operators_.emplace_back(Operator{.domain = std::string(name.substr(0, has_domain ? dot : 0)),
                                          .name = std::string(name.substr(has_domain ? dot + 1 : 0)),
                                          .family = family_,
                                          .since = since,
                                          .lower_one = lower});
}

Operator& Registry::add(std::string_view name, int since, Exprs (*lower)(Call&)) {
  Operator& entry = add(name, since, static_cast<Expr (*)(Call&)>(nullptr));
  entry.lower_many = lower;
  return entry;
}

const std::vector<Operator>& Registry::all() {
  static const std::vector<Operator> operators = [] {
    Registry registry;
    for (const Family* family = last_family; family != nullptr; family = family->next) {
      registry.family_ = family->title;
      family->fill(registry);
    }
    std::ranges::sort(registry.operators_, {}, key_of);
    const auto twice = std::ranges::adjacent_find(registry.operators_, {}, key_of);
    if (twice != registry.operators_.end()) fail(ErrorCode::internal, "{} is registered twice", twice->name);
    return registry.operators_;
  }();
  return operators;
}

const Operator* Registry::find(std::string_view domain, std::string_view name, int opset) {
  const auto after = std::ranges::upper_bound(all(), Key{domain, name, opset}, {}, key_of);
  if (after != all().begin() && after[-1].domain == domain && after[-1].name == name) return &after[-1];
  // TensorRT finds a plugin by its name alone, so exporters choose any domain. Such an operator has the domain "*".
  return domain == "*" ? nullptr : find("*", name, opset);
}

}  // namespace propfan::onnx
