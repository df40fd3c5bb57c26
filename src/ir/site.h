// A name for a value that stays the same from rewrite to rewrite, and from device to device.
#pragma once

#include <set>
#include <string>

#include "ir/graph.h"

namespace propfan::ir {

struct Site {
  std::string tensor;  // in the ONNX model; empty for a value inside one operator
  std::string node;    // the last ONNX node that it stands for

  /// Of the first result. A cast has the name of what it converts.
  static Site of(const Node& node);
  /// By the tensor's name if there is one, else by the node's.
  [[nodiscard]] bool matches(const Node& other) const;

  friend auto operator<=>(const Site&, const Site&) = default;
};

using Sites = std::set<Site>;

/// For messages, such as `'hidden'` or `a value in node '/layer/Gemm'`.
std::string describe(const Site& site);

/// Whether all the ONNX nodes that it stands for are among `names`.
bool stands_only_for(const Node& node, const std::set<std::string>& names);

}  // namespace propfan::ir
