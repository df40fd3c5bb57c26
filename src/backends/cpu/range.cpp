// The minimum and the maximum of a tensor in one sweep, with which dynamic quantisation starts.
#include <unordered_map>

#include "backends/cpu/codes.h"
#include "ir/body.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cpu {

using namespace ir;

namespace {

bool reduces_all(const Node& node, std::string_view op) {
  return node.op == Op::Reduce && node.type().element == DataType::float32 && node.attributes.text("op") == op &&
         std::ssize(node.attributes.ints("axes")) == node.input(0).rank();
}

Expr range_of(Expr x, const Ints& axes) {
  BodyBuilder body(x.graph());
  const Expr inner = body.take(x);
  const Expr both = concat({reshape(reduce(inner, axes, "min"), {1}), reshape(reduce(inner, axes, "max"), {1})}, 0);
  return body.finish(Op::Fused, Attributes().set_text("form", "range"), {both}).result();
}

LaunchPtr plan_range(const Resources& resources, const Node& node, SymbolValues symbols) {
  // Each thread's extremes have a cache line to themselves.
  const Split split(resources, element_count(shape_of(node.input(0), symbols)), 0.03);
  const auto run = [split, &simd = resources.simd](const Arguments& arguments) {
    const auto widen = [](float* range, const float* by) {
      range[0] = scalar::min(range[0], by[0]);
      range[1] = scalar::max(range[1], by[1]);
    };
    float* parts = workspace_floats(arguments);
    constexpr std::array<float, 2> empty = {HUGE_VALF, -HUGE_VALF};
    for (int slot = 0; slot < split.threads(); ++slot) std::ranges::copy(empty, parts + slot * line_floats);
    split.run([&](Index begin, Index end, int slot) {
      widen(parts + slot * line_floats, simd.extremes(floats(arguments, 0) + begin, end - begin).data());
    });
    for (int slot = 1; slot < split.threads(); ++slot) widen(parts, parts + slot * line_floats);
    // Which of the two zeros is found depends on the threads. Adding 0 leaves only one.
    std::transform(parts, parts + 2, result_floats(arguments), [](float end) { return end + 0.0F; });
  };
  return make_launch(run, split.threads() * line_floats * float_bytes);
}

}  // namespace

GraphPtr fuse_ranges(const Graph& graph) {
  std::unordered_map<const Node*, Expr> ranges;  // by the Reduce for the minimum
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    const bool is_minimum = reduces_all(node, "min");
    if (!is_minimum && !reduces_all(node, "max")) return {};
    const auto& readers = rewriter.uses().readers(*node.input(0).node);
    const auto twin = std::ranges::find_if(readers, [&](const Node* reader) {
      return reduces_all(*reader, is_minimum ? "max" : "min") && reader->input(0) == node.input(0);
    });
    if (twin == readers.end()) return {};
    Expr& range = ranges[is_minimum ? &node : *twin];
    if (!range) range = range_of(rewriter[node.input(0)], node.attributes.ints("axes"));
    return reshape(slice_axis(range, 0, is_minimum ? 0 : 1, 1), node.type().shape);
  });
}

bool is_range(const Node& node) { return node.op == Op::Fused && node.attributes.text("form") == "range"; }

KernelPtr make_range(const Resources& resources, const Node& node) {
  return make_kernel("vectors", [&](SymbolValues symbols) { return plan_range(resources, node, symbols); });
}

}  // namespace propfan::cpu
