// GridSample and DeformConv, for the plugins that give their operands and attributes in other ways.
#pragma once

#include "onnx/ops/interpolation.h"

namespace propfan::onnx {

/// Of the images in input 0, on the grid in input 1. `padding` is one of ONNX's modes.
Expr sample_grid(const Call& call, Filter filter, std::string_view padding, bool align_corners);

struct Deformation {
  Expr weights;
  Expr offsets;
  Expr bias;  // these two may be null
  Expr mask;
  Ints kernel;
  ir::Sliding sliding;
  std::int64_t groups = 1;
  std::int64_t offset_groups = 1;
};

/// Of the images in input 0.
Expr deform(const Call& call, const Deformation& how);

}  // namespace propfan::onnx
