// Reductions over axes.
#include <algorithm>
#include <limits>

#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

/// `formula` keeps the reduced axes, and may give another element type.
template <Expr (*formula)(Expr, const Ints&)>
Expr reduction(Call& call) {
  const Expr x = call.input(0);
  Ints axes = call.static_ints_or_attribute(1, "axes").value_or(Ints{});
  if (!call.flag("noop_with_empty_axes") && axes.empty()) axes = axis_range(0, x.rank());
  for (std::int64_t& axis : axes) axis = ir::normalise_axis(axis, x.rank());
  const Expr y = cast(formula(x, axes), x.element());
  if (call.flag("keepdims", true)) return y;
  Dims kept;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) kept.push_back(x.dim(axis));
  }
  return reshape(y, kept);
}

Expr as_real(Expr x) { return is_float(x.element()) ? widen(x) : cast(x, DataType::float64); }

Expr sum(Expr x, const Ints& axes) { return reduce(x, axes, "add"); }
Expr mean(Expr x, const Ints& axes) { return reduce(x, axes, "mean"); }
Expr prod(Expr x, const Ints& axes) { return reduce(x, axes, "mul"); }
Expr least(Expr x, const Ints& axes) { return reduce(x, axes, "min"); }
Expr most(Expr x, const Ints& axes) { return reduce(x, axes, "max"); }
Expr sum_square(Expr x, const Ints& axes) { return sum(widen(x) * widen(x), axes); }
Expr l1(Expr x, const Ints& axes) { return sum(map(Scalar::abs, x), axes); }
Expr l2(Expr x, const Ints& axes) { return map(Scalar::sqrt, sum_square(as_real(x), axes)); }
Expr log_sum(Expr x, const Ints& axes) { return map(Scalar::log, sum(as_real(x), axes)); }

Expr log_sum_exp(Expr given, const Ints& axes) {
  const Expr x = as_real(given);
  const Expr top = most(x, axes);
  // Subtracting an infinite maximum would give NaN.
  const Expr shift = select(map(Scalar::abs, top) < std::numeric_limits<double>::infinity(), top, scalar_like(x, 0));
  return log_sum(map(Scalar::exp, x - shift), axes) + shift;
}

/// ONNX leaves the mean of nothing open. PyTorch's EmbeddingBag, a loop over slices that may be empty, needs ONNX
/// Runtime's 0.
Expr mean_of_selection(Expr x, const Ints& axes) {
  ir::Graph& graph = x.graph();
  Dim is_empty = 0;
  for (const std::int64_t axis : axes) {
    std::vector<int> symbols;
    x.dim(axis).collect_symbols(symbols);
    const auto is_data = [&](int symbol) {
      return graph.definer(symbol) && graph.definer(symbol)->op != ir::Op::Input;
    };
    if (std::ranges::any_of(symbols, is_data)) is_empty = max(is_empty, equal(x.dim(axis), 0));
  }
  if (is_empty == 0) return mean(x, axes);
  return select(dim_scalar(graph, is_empty, DataType::boolean), scalar_like(x, 0), mean(x, axes));
}

/// A mean that keeps its axes may be part of a norm, which is recognised only in its plain form.
Expr reduce_mean(Call& call) {
  return call.flag("keepdims", true) ? reduction<mean>(call) : reduction<mean_of_selection>(call);
}

Expr place_of(Call& call, std::string_view op) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", 0, x.rank());
  const Expr places = arg_reduce(x, axis, op, call.flag("select_last_index"));
  return call.flag("keepdims", true) ? places : squeeze(places, axis);
}

const Family family("Reductions", [](Registry& registry) {
  registry.add("ArgMax", 1, [](Call& call) { return place_of(call, "max"); });
  registry.add("ArgMin", 1, [](Call& call) { return place_of(call, "min"); });
  registry.add("ReduceL1", 1, reduction<l1>);
  registry.add("ReduceL2", 1, reduction<l2>);
  registry.add("ReduceLogSum", 1, reduction<log_sum>);
  registry.add("ReduceLogSumExp", 1, reduction<log_sum_exp>);
  registry.add("ReduceMax", 1, reduction<most>);
  registry.add("ReduceMean", 1, reduce_mean);
  registry.add("ReduceMin", 1, reduction<least>);
  registry.add("ReduceProd", 1, reduction<prod>);
  registry.add("ReduceSum", 1, reduction<sum>);
  registry.add("ReduceSumSquare", 1, reduction<sum_square>);
});

}  // namespace
}  // namespace propfan::onnx
