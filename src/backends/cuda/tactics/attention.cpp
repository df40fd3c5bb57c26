// Tactics for kernels/attention.cuh and kernels/exact_attention.cuh.
#include "backends/cuda/tactics/attention.h"

#include <algorithm>
#include <limits>

#include "backends/cuda/tactics/definitions.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// A kernel and the shape of its blocks.
struct Variant {
  const char* name;
  const char* file;
  int64_t rows;   // queries in a block
  int64_t slabs;  // of 16 queries in a warp
  int64_t keys;   // in a step
  int64_t threads;
  int64_t shared_bytes;
};

int64_t depth_of(const ir::Node& node, std::size_t input) { return node.inputs[input].dim(3).constant(); }

std::vector<Variant> flash_variants(int64_t depth, int64_t value_depth, const Gpu& gpu) {
  const int64_t key_pitch = round_up(depth, 16) + 8;
  const int64_t key_elements = (gpu.has_async_copy ? 2 : 1) * (key_pitch + round_up(value_depth, 16) + 8);
  // Hopper's own kernel needs just one for large heads, to be compared with.
  const std::size_t most = gpu.has_wgmma && std::max(depth, value_depth) > 128 ? 1 : 3;
  std::vector<Variant> all;
  for (const int64_t rows : {64, 128, 32}) {
    const auto bytes = [&](int64_t keys) { return 2 * ((keys * key_elements) + (rows * key_pitch)); };
    // Without cp.async, the copies need registers too.
    const int64_t slabs = rows == 128 && value_depth <= (gpu.has_async_copy ? 128 : 64) ? 2 : 1;
    // A wide result leaves few registers for scores.
    int64_t keys = slabs * value_depth > 128 ? 32 : 64;
    while (keys > 16 && bytes(keys) > gpu.shared_bytes) keys /= 2;
    if (all.size() < most) all.push_back({"flash", "attention.cuh", rows, slabs, keys, 2 * rows / slabs, bytes(keys)});
  }
  return all;
}

std::vector<Variant> exact_variants(int64_t depth, int64_t value_depth) {
  const int64_t key_pitch = (round_up(depth, 4) / 8 * 8) + 4;
  const int64_t tiles = 64 * (round_up(value_depth, 16) + std::max<int64_t>(key_pitch, 68));
  std::vector<Variant> all;
  for (const int64_t rows : {64, 16}) {
    all.push_back({"exact", "exact_attention.cuh", rows, 1, 64, 256, 4 * (tiles + (rows * key_pitch))});
  }
  return all;
}

/// Those that fit in the GPU's shared memory.
std::vector<Variant> variants(const ir::Node& node, const Gpu& gpu) {
  std::vector<Variant> all = suits_tensor_cores(node, gpu) ? flash_variants(depth_of(node, 0), depth_of(node, 2), gpu)
                                                           : exact_variants(depth_of(node, 0), depth_of(node, 2));
  std::erase_if(all, [&](const Variant& variant) { return variant.shared_bytes > gpu.shared_bytes; });
  return all;
}

std::unique_ptr<runtime::Launch> plan(const ir::Node& node, const AttentionFunction& function, const Variant& variant,
                                      SymbolValues symbols) {
  const Shape q = evaluate(node.inputs[0].shape(), symbols);
  const Shape k = evaluate(node.inputs[1].shape(), symbols);
  if (std::max(q[1], k[1]) > std::numeric_limits<int>::max() / 4) return nullptr;
  KernelCall call{nullptr,
                  blocks(q[0] * q[2] * divide_up(q[1], variant.rows), static_cast<unsigned>(variant.threads)),
                  {Parameter::input(0), Parameter::input(1), Parameter::input(2), Parameter::input(4),
                   Parameter::output(), q[1], k[1], q[2], q[2] / k[2], Parameter::real(last_scale(node))}};
  call.geometry.shared_bytes = static_cast<unsigned>(variant.shared_bytes);
  for (std::size_t input = 0; input < 3; ++input) {
    const ir::Expr x = node.input(input);
    for (std::size_t axis = 0; axis < 3; ++axis) {
      call.parameters.emplace_back(x.shape()[axis] == 1 ? 0 : strides_of(x)[axis].evaluate(symbols));
    }
  }
  call.parameters.insert(call.parameters.end(), {spans_stride(node, symbols), Parameter::real(output_factor(node))});
  function.complete(call, symbols);
  return make_launch({std::move(call)});
}

std::string common_definitions(const ir::Node& node, int64_t warps) {
  const ir::Expr mask = node.input(3);
  Definitions all(score_definitions(node));
  all.type("Type", node.inputs[0].element()).type("Result", node.type().element);
  all.number("depth", depth_of(node, 0)).number("value_depth", depth_of(node, 2));
  all.number("warps", warps).number("rows", warps);
  all.flag("has_mask", static_cast<bool>(mask)).flag("mask_by_query", mask && mask.dim(2) != 1);
  return all.flag("has_spans", static_cast<bool>(node.input(4))).source();
}

}  // namespace

AttentionFunction::AttentionFunction(const Site& site, std::shared_ptr<const InlineFunction> mask, const char* file,
                                     int64_t warps, const std::string& definitions)
    : compiler_(site.session.compiler),
      mask_(std::move(mask)),
      file_(file),
      definitions_(common_definitions(site.node, warps) + definitions),
      is_narrow_(mask_->fits_32_bits(site.typical)),
      typical_(compile(site.typical)) {}

const Function& AttentionFunction::compile(SymbolValues symbols) const {
  return compiler_.from_file(file_, "attention", definitions_ + mask_->definitions(symbols));
}

void AttentionFunction::complete(KernelCall& call, SymbolValues symbols) const {
  call.function = !is_narrow_ || mask_->fits_32_bits(symbols) ? &typical_ : &compile(symbols);
  mask_->add_parameters(call, symbols);
}

std::string score_definitions(const ir::Node& node) {
  const ir::Attributes& attributes = node.attributes;
  Definitions all;
  all.flag("causal", attributes.flag("causal")).flag("zero_empty_rows", attributes.flag("zero_empty_rows"));
  all.flag("zero_nan_rows", attributes.has("zero_nan_rows")).flag("replaces", attributes.has("replacing"));
  all.real("replacing", attributes.has("replacing") ? attributes.real("replacing") : 0);
  return all.real("cap_factor", attributes.has("cap") ? attributes.real("scale") / attributes.real("cap") : 0).source();
}

double last_scale(const ir::Node& node) { return node.attributes.real(node.attributes.has("cap") ? "cap" : "scale"); }

int64_t spans_stride(const ir::Node& node, SymbolValues symbols) {
  const ir::Expr spans = node.input(4);
  return spans && spans.dim(0) != 1 ? spans.dim(2).evaluate(symbols) : 0;
}

double output_factor(const ir::Node& node) {
  return node.attributes.has("output_scale") ? 1 / node.attributes.real("output_scale") : 1;
}

bool is_fused_attention(const ir::Node& node, const Gpu& gpu) {
  if (node.op != ir::Op::Attention) return false;
  const auto fits = [&](int64_t most_depth, int64_t most_value_depth) {
    const auto is_within = [](const Dim& depth, int64_t most) {
      return depth.is_constant() && depth.constant() > 0 && depth.constant() <= most;
    };
    return is_within(node.inputs[0].dim(3), most_depth) && is_within(node.inputs[2].dim(3), most_value_depth);
  };
  const DataType type = node.inputs[0].element();
  if (fits(128, 128)) return (is_half(type) || type == DataType::float32) && !variants(node, gpu).empty();
  return fits(512, 256) && suits_tensor_cores(node, gpu);
}

bool suits_tensor_cores(const ir::Node& node, const Gpu& gpu) {
  const DataType type = node.inputs[0].element();
  return is_half(type) && gpu.multiplies(type) && depth_of(node, 0) % 8 == 0 && depth_of(node, 2) % 8 == 0 &&
         node.attributes.real("scale") > 0;
}

void offer_attention(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (!is_fused_attention(node, site.session.gpu)) return;
  const auto mask = std::make_shared<const InlineFunction>(InlineFunction::mask(site));
  for (const Variant& variant : variants(node, site.session.gpu)) {
    const AttentionFunction function(
        site, mask, variant.file, variant.rows / 16 / variant.slabs,
        text("constexpr int slabs = {}, keys_per_step = {};\n", variant.slabs, variant.keys));
    tactics.push_back(make_tactic(
        text("{} {} queries", variant.name, variant.rows), {&function.typical()},
        [&node, function, variant](SymbolValues symbols) { return plan(node, function, variant, symbols); }));
  }
}

}  // namespace propfan::cuda
