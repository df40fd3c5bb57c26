// Inputs and outputs in other types and layouts than the model's.
#pragma once

#include <map>

#include "ir/graph.h"
#include "propfan/options.h"

namespace propfan::passes {

struct Converted {
  ir::GraphPtr graph;
  /// The changes between floating-point types, which are left to `make_portable`.
  std::map<std::string, DataType> float_types;
};

/// Puts the conversions into the graph, where they fuse. Throws ErrorCode::invalid_argument if one does not fit.
Converted convert_io(ir::GraphPtr graph, const std::map<std::string, IoFormat>& formats);

/// From the model's shape for a port that `convert_io` has accepted to that of the caller's tensor, and back. The way
/// back leaves a shape of the wrong rank as it is.
Shape to_callers_shape(Shape shape, const IoFormat& format, const ir::Type& models);
Shape to_models_shape(Shape shape, const IoFormat& format, const ir::Type& models);

}  // namespace propfan::passes
