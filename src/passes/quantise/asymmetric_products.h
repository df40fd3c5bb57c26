// Products between QuantizeLinear and DequantizeLinear nodes whose weights do not fit int8 once their zero point is
// taken off. The 8-bit MatMul and Conv have no zero points for weights, but an integer product has.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// For such a product, the cast that reads the codes of its weights, which must not be folded yet. Else null.
ir::Expr asymmetric_codes(const ir::Node& node);

/// Makes each a scaled integer product or, if the device has none, gives it its weights as floats.
ir::GraphPtr lower_asymmetric_products(const ir::Graph& graph, bool has_integer_products);

}  // namespace propfan::passes
