// Lets the kernels that make the parts of a Concat of channels store them in their places (ir/joined_part.h).
#pragma once

#include "passes/passes.h"

namespace propfan::cuda {

/// Whether our product kernel lets that input of a Conv be some channels of a wider image. `is_tiled` says which Convs
/// that kernel takes, here and below; no library computes one whose operands or result have gaps.
bool takes_channels_of_wider(const ir::Node& conv, std::size_t input, const Dims& strides,
                             const passes::NodePredicate& is_tiled);

/// Whether it is a Conv with such an operand or result.
bool has_gaps(const ir::Node& node);

/// Whether an operand of a Concat had better be stored by the Conv whose element-wise work it ends.
bool is_stored_for_concat(const ir::Node& producer, const ir::Node& reader, const passes::NodePredicate& is_tiled);

/// For a graph whose regions are final. What cannot be stored in place is left to one kernel, so there are never more
/// launches than before.
ir::GraphPtr join_in_place(const ir::Graph& graph, const passes::NodePredicate& is_tiled,
                           const passes::ViewPredicate& accepts_view);

}  // namespace propfan::cuda
