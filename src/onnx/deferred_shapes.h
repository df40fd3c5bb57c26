// What is known of a Deferred node's result before it runs. With a rank, the nodes after it need not be deferred.
#pragma once

#include "onnx/lowering.h"

namespace propfan::onnx {

/// The shape of the first result, with new symbols for the sizes that only the run tells, if the operator has the
/// element type of its first input and a rank that does not depend on the missing values.
std::optional<Dims> deferred_shape(const Call& call);

}  // namespace propfan::onnx
