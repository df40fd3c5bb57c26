// Reduced precision that depends on more than the graph: on measured ranges, and on the user's word for some nodes.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

struct PrecisionPlan {
  Precision precision = Precision::model;
  std::map<std::string, Precision> node_precisions = {};
  Calibration calibration = {};
  bool is_for_fragment = false;  // of a Deferred node, whose engine has checked the plan

  /// The precision of a node: the widest that is asked for any ONNX node that it stands for.
  [[nodiscard]] Precision of(const ir::Node& node) const;
  /// The calibrated range of a value, or of another that holds all its elements. Null if there is none.
  [[nodiscard]] const TensorRange* range_of(ir::Expr x) const;
};

/// What a tensor may reach in samples and yet be float16. It leaves room for data that is somewhat beyond them.
constexpr double largest_measured = 65504.0 / 2;

/// Whether the builder narrows values to float16 for that precision.
constexpr bool has_float16(Precision precision) {
  return precision == Precision::fp16 || precision == Precision::int8 || precision == Precision::fp8;
}

/// False only if the fragment of a Deferred node has no tensor of that name.
bool may_name(const ir::Node& deferred, const std::string& tensor);

/// Whether `name` fits a pattern in which `*` is any text.
bool matches_pattern(std::string_view pattern, std::string_view name);

/// Throws ErrorCode::invalid_argument if the plan does not suit the imported graph.
void check_plan(const ir::Graph& graph, const PrecisionPlan& plan);

ir::GraphPtr make_portable(const ir::Graph& graph, const PrecisionPlan& plan,
                           const std::map<std::string, DataType>& io_types);

// Steps of the pipelines.

/// Chooses the type of every floating-point value, in subgraphs too. Inputs and outputs keep theirs.
ir::GraphPtr assign_precision(const ir::Graph& graph, const PrecisionPlan& plan);

/// For int8 and fp8: quantises the operands of products with constant weights, where their ranges are known.
ir::GraphPtr quantise(const ir::Graph& graph, const PrecisionPlan& plan);

/// For int8: writes the products of QLinearConv and QLinearMatMul as products of dequantised values.
ir::GraphPtr dequantise_integer_products(const ir::Graph& graph, const PrecisionPlan& plan);

/// For a model that is already quantised: takes the zero points off its weights' codes, and moves those to where
/// products read them. Codes of 4 bits stay packed unless it `unpacks`.
ir::GraphPtr arrange_codes(const ir::Graph& graph, bool unpacks);

/// `fold_constants`, except for the weights of products that `fuse_quantised` can take.
ir::GraphPtr fold_all_but_codes(const ir::Graph& graph);

}  // namespace propfan::passes
