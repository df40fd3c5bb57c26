// Pieces for the operators that ONNX Runtime defines. libonnx has no schemas for them, and most are one of ONNX's own
// with something before or after it.
#pragma once

#include "onnx/model.h"
#include "onnx/ops/operands.h"

namespace propfan::onnx {

/// Refuses a node with an input beyond the first `count`: ONNX Runtime adds inputs without a new version.
void refuse_inputs_from(const Call& call, std::size_t count);

/// A lowering that knows `count` inputs.
template <std::size_t count, auto lower>
auto with_inputs(Call& call) {
  refuse_inputs_from(call, count);
  return lower(call);
}

using AttributeDefs = std::vector<AttributeDef>;

/// Those of `names` that the node has. They count as read.
AttributeDefs take_attributes(Call& call, std::initializer_list<std::string_view> names);

/// The first result of one of ONNX's own operators. Each input must stand where the node has the one that it comes
/// from, since it is by position that a lowering is deferred.
Expr lower_as(const Call& call, std::string_view op_type, Exprs inputs, AttributeDefs attributes = {}, int opset = 21);

/// `term` may be null, and must broadcast to the shape of `x`.
Expr plus_optional(Expr x, Expr term);

}  // namespace propfan::onnx
