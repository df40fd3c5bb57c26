// The memory that a node's kernel may touch.
#pragma once

#include <vector>

#include "block.h"
#include "ir/joined_part.h"
#include "runtime/backend.h"
#include "runtime/slot.h"

namespace propfan::emulator {

/// Its inputs, its results and its workspace.
inline std::vector<Extent> extents_of(const ir::Node& node, SymbolValues symbols, const runtime::Arguments& arguments,
                                      std::size_t workspace_bytes) {
  std::vector<Extent> extents;
  const auto add = [&](ir::Expr value, const void* address) {
    const auto* begin = static_cast<const char*>(address);
    if (value.is(ir::Op::View)) {
      begin -= value->attributes.dim("offset").evaluate(symbols) * std::int64_t(size_of(value.element()));
      value = value->inputs[0];
    }
    std::size_t bytes =
        runtime::Slot::byte_count(value.element(), evaluate(ir::stored_shape(*value.node, value.index), symbols));
    if (const std::optional<ir::JoinedPart> part = ir::JoinedPart::of(*value.node))
      bytes -= (part->pitch - value.dim(-1).constant()) * size_of(value.element());
    extents.push_back({begin, begin + bytes, value.is(ir::Op::Constant), value.node == &node});
  };
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i]) add(node.inputs[i], arguments.inputs[i]);
  }
  for (const ir::Expr result : node.results()) add(result, arguments.outputs[result.index]);
  const auto* const workspace = static_cast<const char*>(arguments.workspace);
  extents.push_back({.begin = workspace, .end = workspace + workspace_bytes, .is_writable = true});
  return extents;
}

}  // namespace propfan::emulator
