// Reading a Conv's geometry.
#include "backends/cuda/tactics/plane.h"

#include "ir/build.h"

namespace propfan::cuda {

std::optional<Plane> plane_of(const ir::Node& node) {
  if (node.op != ir::Op::Conv || node.inputs[0].rank() > 4 || !node.inputs[1].is(ir::Op::Constant)) return std::nullopt;
  const ir::Sliding sliding = ir::Sliding::of(node);
  const auto axis = [&](std::size_t i) {
    return PlaneAxis{node.inputs[0].shape()[i + 1],
                     node.type().shape[i + 1],
                     node.inputs[1].shape()[i + 1].constant(),
                     sliding.strides[i],
                     sliding.dilations[i],
                     sliding.before[i],
                     sliding.after[i]};
  };
  return sliding.strides.size() == 1 ? Plane{{}, axis(0)} : Plane{axis(0), axis(1)};
}

}  // namespace propfan::cuda
