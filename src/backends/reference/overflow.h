// The reference device's guard against overflow.
#pragma once

#include "runtime/backend.h"

namespace propfan::reference {

/// Whether a node that has just run with these arguments has an infinity in its float16 result where float32 has none.
bool has_overflowed(const ir::Node& node, SymbolValues symbols, const runtime::Arguments& arguments);

}  // namespace propfan::reference
