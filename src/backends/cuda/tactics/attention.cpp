// Tactics for kernels/attention.cuh and kernels/exact_attention.cuh.
#include <limits>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// A kernel and the shape of its blocks.
struct Variant {
  const char* name;
  const char* file;
  int64_t rows;  // queries in a block
  int64_t threads;
  int64_t shared_bytes;
};

int64_t depth_of(const ir::Node& node, std::size_t input) { return node.inputs[input].dim(3).constant(); }

std::vector<Variant> variants(const ir::Node& node) {
  const int64_t depth = depth_of(node, 0);
  const int64_t value_depth = depth_of(node, 2);
  std::vector<Variant> all;
  if (suits_tensor_cores(node)) {
    const int64_t key_pitch = round_up(depth, 16) + 8;
    const int64_t tiles = 128 * (key_pitch + round_up(value_depth, 16) + 8);
    for (const int64_t rows : {64, 128, 32}) {
      all.push_back({"flash", "attention.cuh", rows, 2 * rows, 2 * (tiles + (rows * key_pitch))});
    }
    return all;
  }
  const int64_t key_pitch = (round_up(depth, 4) / 8 * 8) + 4;
  const int64_t tiles = 64 * (round_up(value_depth, 16) + std::max<int64_t>(key_pitch, 68));
  for (const int64_t rows : {64, 16}) {
    all.push_back({"exact", "exact_attention.cuh", rows, 256, 4 * (tiles + (rows * key_pitch))});
  }
  return all;
}

std::unique_ptr<runtime::Launch> plan(const ir::Node& node, const Function& function, const Variant& variant,
                                      SymbolValues symbols) {
  const Shape q = evaluate(node.inputs[0].shape(), symbols);
  const Shape k = evaluate(node.inputs[1].shape(), symbols);
  if (std::max(q[1], k[1]) > std::numeric_limits<int>::max() / 4) return nullptr;
  KernelCall call{&function,
                  blocks(q[0] * q[2] * divide_up(q[1], variant.rows), static_cast<unsigned>(variant.threads)),
                  {Parameter::input(0), Parameter::input(1), Parameter::input(2), Parameter::input(3),
                   Parameter::output(), q[1], k[1], q[2], q[2] / k[2], Parameter::real(node.attributes.real("scale"))}};
  call.geometry.shared_bytes = static_cast<unsigned>(variant.shared_bytes);
  for (std::size_t input = 0; input < 4; ++input) {
    const ir::Expr x = node.input(input);
    for (std::size_t axis = 0; axis < 3; ++axis) {
      call.parameters.emplace_back(!x || x.shape()[axis] == 1 ? 0 : strides_of(x)[axis].evaluate(symbols));
    }
  }
  call.parameters.push_back(Parameter::real(output_factor(node)));
  return make_launch({std::move(call)});
}

}  // namespace

std::string attention_definitions(const ir::Node& node, int64_t warps) {
  const DataType type = node.inputs[0].element();
  const ir::Expr mask = node.input(3);
  return text(
      "using Type = {0};\nusing MaskType = {1};\nusing Result = {11};\n#define MULTIPLY "
      "\"mma.sync.aligned.m16n8k16.row.col.f32.{2}.{2}.f32\"\n"
      "constexpr int depth = {3}, value_depth = {4}, warps = {5}, rows = {5};\n"
      "constexpr bool has_mask = {6}, mask_by_query = {7}, mask_by_key = {8}, causal = {9}, zero_empty_rows = {10};",
      type_name(type), type_name(mask ? mask.element() : type), type == DataType::float16 ? "f16" : "bf16",
      depth_of(node, 0), depth_of(node, 2), warps, static_cast<bool>(mask), mask && mask.dim(2) != 1,
      mask && mask.dim(3) != 1, node.attributes.flag("causal"), node.attributes.flag("zero_empty_rows"),
      type_name(node.type().element));
}

double output_factor(const ir::Node& node) {
  return node.attributes.has("output_scale") ? 1 / node.attributes.real("output_scale") : 1;
}

bool is_fused_attention(const ir::Node& node) {
  if (node.op != ir::Op::Attention) return false;
  const auto fits = [](const Dim& depth) {
    return depth.is_constant() && depth.constant() > 0 && depth.constant() <= 128;
  };
  const DataType type = node.inputs[0].element();
  return (is_half(type) || type == DataType::float32) && fits(node.inputs[0].dim(3)) && fits(node.inputs[2].dim(3));
}

bool suits_tensor_cores(const ir::Node& node) {
  return is_half(node.inputs[0].element()) && depth_of(node, 0) % 8 == 0 && depth_of(node, 2) % 8 == 0 &&
         node.attributes.real("scale") > 0;
}

void offer_attention(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (!is_fused_attention(node)) return;
  for (const Variant& variant : variants(node)) {
    if (variant.shared_bytes > site.session.gpu.shared_bytes) continue;
    const Function& function =
        site.session.compiler.from_file(variant.file, "attention", attention_definitions(node, variant.rows / 16));
    tactics.push_back(make_tactic(
        text("{} {} queries", variant.name, variant.rows), {&function},
        [&node, &function, variant](SymbolValues symbols) { return plan(node, function, variant, symbols); }));
  }
}

}  // namespace propfan::cuda
