// A Conv over one or two spatial axes, seen as two.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace propfan::cuda {

struct PlaneAxis {
  Dim input = 1;
  Dim output = 1;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  Dim before = 0;
  Dim after = 0;
};

struct Plane {
  PlaneAxis y;
  PlaneAxis x;
};

/// Of a Conv whose weights have a static shape, outermost first.
std::vector<PlaneAxis> axes_of(const ir::Node& node);
/// Empty unless `node` is such a Conv, with constant weights.
std::optional<Plane> plane_of(const ir::Node& node);

}  // namespace propfan::cuda
