// Reading a Conv's geometry.
#include "backends/cuda/tactics/plane.h"

#include "ir/build.h"
#include "ir/product.h"

namespace propfan::cuda {

std::vector<PlaneAxis> axes_of(const ir::Node& node) {
  const ir::Sliding sliding = ir::Sliding::of(node);
  std::vector<PlaneAxis> axes;
  axes.reserve(sliding.strides.size());
  for (std::size_t i = 0; i < sliding.strides.size(); ++i) {
    axes.push_back({node.inputs[0].shape()[i + 1], node.type().shape[i + 1], node.inputs[1].shape()[i + 1].constant(),
                    sliding.strides[i], sliding.dilations[i], sliding.before[i], sliding.after[i]});
  }
  return axes;
}

std::optional<Plane> plane_of(const ir::Node& node) {
  if (!is_conv(node) || node.inputs[0].rank() > 4 || !node.inputs[1].is(ir::Op::Constant)) return std::nullopt;
  const std::vector<PlaneAxis> axes = axes_of(node);
  return axes.size() == 1 ? Plane{{}, axes[0]} : Plane{axes[0], axes[1]};
}

}  // namespace propfan::cuda
