// Tactics for kernels/attention.cuh.
#include <limits>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

std::string definitions(const ir::Node& node, int64_t warps) {
  const DataType type = node.type().element;
  const ir::Expr mask = node.input(3);
  return text(
      "using Type = {0};\nusing MaskType = {1};\n#define MULTIPLY \"mma.sync.aligned.m16n8k16.row.col.f32.{2}.{2}.f32\"\n"
      "constexpr int depth = {3}, value_depth = {4}, warps = {5};\n"
      "constexpr bool has_mask = {6}, mask_by_query = {7}, mask_by_key = {8}, causal = {9}, zero_empty_rows = {10};",
      type_name(type), type_name(mask ? mask.element() : type), type == DataType::float16 ? "f16" : "bf16",
      node.inputs[0].dim(3).constant(), node.inputs[2].dim(3).constant(), warps, static_cast<bool>(mask),
      mask && mask.dim(2) != 1, mask && mask.dim(3) != 1, node.attributes.flag("causal"),
      node.attributes.flag("zero_empty_rows"));
}

int64_t shared_bytes(const ir::Node& node, int64_t warps) {
  const auto pitch = [&](std::size_t input) { return round_up(node.inputs[input].dim(3).constant(), 16) + 8; };
  return 2 * ((128 * (pitch(1) + pitch(2))) + (16 * warps * pitch(0)));
}

std::unique_ptr<runtime::Launch> plan(const ir::Node& node, const Function& function, int64_t warps,
                                      SymbolValues symbols) {
  const Shape q = evaluate(node.inputs[0].shape(), symbols);
  const Shape k = evaluate(node.inputs[1].shape(), symbols);
  if (std::max(q[1], k[1]) > std::numeric_limits<int>::max() / 4) return nullptr;
  KernelCall call{&function,
                  blocks(q[0] * q[2] * divide_up(q[1], 16 * warps), static_cast<unsigned>(32 * warps)),
                  {Parameter::input(0), Parameter::input(1), Parameter::input(2), Parameter::input(3), Parameter::output(),
                   q[1], k[1], q[2], q[2] / k[2], Parameter::real(node.attributes.real("scale"))}};
  call.geometry.shared_bytes = static_cast<unsigned>(shared_bytes(node, warps));
  for (std::size_t input = 0; input < 4; ++input) {
    const ir::Expr x = node.input(input);
    for (std::size_t axis = 0; axis < 3; ++axis) {
      call.parameters.emplace_back(!x || x.shape()[axis] == 1 ? 0 : strides_of(x)[axis].evaluate(symbols));
    }
  }
  return make_launch({std::move(call)});
}

}  // namespace

bool is_fused_attention(const ir::Node& node) {
  if (node.op != ir::Op::Attention || !is_half(node.type().element) || !(node.attributes.real("scale") > 0)) return false;
  const auto fits = [](const Dim& depth) {
    return depth.is_constant() && depth.constant() > 0 && depth.constant() <= 128 && depth.constant() % 8 == 0;
  };
  return fits(node.inputs[0].dim(3)) && fits(node.inputs[2].dim(3));
}

void offer_attention(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (!is_fused_attention(node)) return;
  for (const int64_t warps : {4, 8, 2}) {
    if (shared_bytes(node, warps) > site.session.gpu.shared_bytes) continue;
    const Function& function = site.session.compiler.from_file("attention.cuh", "attention", definitions(node, warps));
    tactics.push_back(make_tactic(text("flash {} queries", 16 * warps), {&function},
                                  [&node, &function, warps](SymbolValues symbols) {
                                    return plan(node, function, warps, symbols);
                                  }));
  }
}

}  // namespace propfan::cuda
