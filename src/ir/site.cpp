// Sites, from the provenance of nodes.
#include "ir/site.h"

#include <algorithm>

#include "ir/scalar_ops.h"

namespace propfan::ir {
namespace {

const std::string& name_of(Expr x) {
  while (x->names[x.index].empty() && x.is(Scalar::cast)) x = x->input(0);
  return x->names[x.index];
}

}  // namespace

Site Site::of(const Node& node) { return {name_of(node.result()), node.sources.empty() ? "" : node.sources.back()}; }

bool Site::matches(const Node& other) const {
  return tensor.empty() ? std::ranges::count(other.sources, node) != 0 : tensor == name_of(other.result());
}

std::string describe(const Site& site) {
  return site.tensor.empty() ? text("a value in node '{}'", site.node) : text("'{}'", site.tensor);
}

bool stands_only_for(const Node& node, const std::set<std::string>& names) {
  return !node.sources.empty() &&
         std::ranges::all_of(node.sources, [&](const std::string& source) { return names.contains(source); });
}

}  // namespace propfan::ir
