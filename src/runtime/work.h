// What a layer must do, however it is computed.
#pragma once

#include "ir/graph.h"

namespace propfan::runtime {

struct Work {
  double bytes = 0;       // each element that it needs read once, and its results written once
  double operations = 0;  // the multiplications and additions of its products
};

Work work_of(const ir::Node& node, SymbolValues symbols);

}  // namespace propfan::runtime
