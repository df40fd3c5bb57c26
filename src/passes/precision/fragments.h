// What a Deferred node keeps of its engine's precision, for when its fragment is lowered.
#pragma once

#include "ir/rewrite.h"
#include "ir/site.h"
#include "passes/precision/precision.h"

namespace propfan::passes {

struct FragmentPlan {
  /// Which of `observe_tensors` and `measure_ranges` the graph around it has been through.
  enum class Watch : std::uint8_t { nothing, tensors, ranges };

  PrecisionPlan precision;
  ir::Sites wide;  // have overflowed
  Watch watch = Watch::nothing;

  /// Throws ErrorCode::invalid_engine if the attributes are damaged.
  static FragmentPlan of(const ir::Node& deferred);
  /// Copies the Deferred node, with this plan in place of its own.
  ir::Exprs attach(ir::Rewriter& rewriter, const ir::Node& deferred) const;
};

/// As `make_portable`, for the graph that the fragment of a Deferred node has been lowered to.
ir::GraphPtr make_portable_fragment(const ir::Graph& graph, const ir::Node& deferred);

}  // namespace propfan::passes
