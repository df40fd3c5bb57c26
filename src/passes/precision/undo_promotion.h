// Takes attention in a file of 16 bits back to that type, where only the exporter has widened it.
#pragma once

#include "passes/precision/precision.h"

namespace propfan::passes {

/// PyTorch's TorchScript exporter writes a boolean mask as float32 numbers, and promotes all that follows from the
/// masked scores. The two products among that, with the values and with the output's weights, become `half` again.
ir::GraphPtr undo_promotion(const ir::Graph& graph, DataType half, const PrecisionPlan& plan);

/// What `asked` stands for in this model. A float16 file with such attention is built in fp16 by default, which keeps
/// its other types, and guards the narrowed products against overflow.
Precision implied_precision(const ir::Graph& imported, Precision asked);

}  // namespace propfan::passes
