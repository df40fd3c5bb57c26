// Shapes a graph for the CPU's kernels.
#include "backends/cpu/lower.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/attention_masks.h"
#include "backends/cpu/code_panels.h"
#include "backends/cpu/codes.h"
#include "backends/cpu/conv.h"
#include "backends/cpu/fold_weights.h"
#include "backends/cpu/gather_elements.h"
#include "backends/cpu/gather_sum.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/maps.h"
#include "backends/cpu/moments.h"
#include "backends/cpu/paired_weights.h"
#include "backends/cpu/tied_tables.h"
#include "backends/cpu/true_positions.h"
#include "backends/cpu/weight_views.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/recurrence.h"
#include "ir/rewrite.h"
#include "passes/fuse/absorb_regions.h"
#include "passes/fuse/fuse_quantised.h"
#include "passes/fuse/fuse_weight_codes.h"
#include "passes/match.h"
#include "passes/pass_list.h"
#include "passes/passes.h"
#include "passes/quantise/float_integer_products.h"
#include "passes/recognise/norms_over_space.h"
#include "passes/simplify/decompose_composites.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// The rest of a product reads any type.
bool takes_floats(const Node& node) {
  const std::size_t count =
      node.op == Op::Product ? std::min(node.inputs.size(), ProductInput::extras) : node.inputs.size();
  return std::ranges::all_of(std::span(node.inputs).first(count),
                             [](Expr x) { return !x || x.element() == DataType::float32; });
}

/// A Reduce over axes with gaps between them becomes one for each group of neighbours. The longest goes first, since
/// it leaves the least for the others; a size that varies is taken to be long.
Expr split_reduce(Expr x, const Ints& axes, const std::string& op) {
  std::vector<Ints> groups;
  for (const std::int64_t axis : axes) {
    if (groups.empty() || groups.back().back() != axis - 1) groups.emplace_back();
    groups.back().push_back(axis);
  }
  std::ranges::stable_sort(groups, std::greater<>(), [&](const Ints& group) {
    const Dim length = product(std::span(x.shape()).subspan(group.front(), group.size()));
    return length.is_constant() ? length.constant() : std::numeric_limits<std::int64_t>::max();
  });
  for (const Ints& group : groups) x = reduce(x, group, op);
  return x;
}

/// Gives a Reduce, an ArgReduce or a PrefixScan the types and the axes that the kernels take.
Expr suit_axis_kernels(Rewriter& rewriter, const Node& node) {
  const std::string& op = node.attributes.text("op");
  const DataType type = node.input(0).element();
  const bool picks = op == "min" || op == "max";
  const bool is_exact = (is_integer(type) && op != "mean") || (type == DataType::boolean && picks);
  Expr x = rewriter[node.input(0)];
  if (is_exact && size_of(type) < 4) x = cast(x, DataType::int32);
  if (is_half(type) && picks) x = cast(x, DataType::float32);
  const bool splits = node.op == Op::Reduce && (is_exact || (type == DataType::float32 && op != "mul"));
  x = splits ? split_reduce(x, node.attributes.ints("axes"), op) : passes::rebuild(node, {x});
  if (node.op == Op::Reduce && is_exact && picks && x.element() != type) {
    // The extreme of no numbers is the far end of their own type.
    const double count = type == DataType::boolean ? 2 : std::ldexp(1, bit_width(type));
    const double lowest = is_signed_integer(type) ? -count / 2 : 0;
    x = op == "max" ? map(Scalar::max, x, lowest) : map(Scalar::min, x, lowest + count - 1);
  }
  return cast(x, node.type().element);
}

/// A Conv in which each channel has a few filters of its own is depthwise on an input that repeats the channels.
Expr repeat_channels(Rewriter& rewriter, const Node& node) {
  constexpr std::int64_t most_filters = 4;
  const Expr weights = node.input(1);
  const std::int64_t groups = node.attributes.integer("groups");
  if (!takes_floats(node) || groups == 1 || weights.rank() > 4 || weights.dim(-1) != 1 || has_filler_taps(node))
    return {};
  const std::int64_t filters = weights.dim(0).is_constant() ? weights.dim(0).constant() / groups : 0;
  if (filters < 2 || filters > most_filters) return {};
  Exprs inputs = rewriter.inputs(node);
  Dims shape = inputs[0].shape();
  shape.emplace_back(filters);
  const Expr repeated = broadcast_to(unsqueeze(inputs[0], -1), shape);
  shape.pop_back();
  shape.back() = groups * filters;
  inputs[0] = reshape(repeated, shape);
  return rewriter.graph()
      .add(Op::Conv, inputs, Attributes(node.attributes).set_int("groups", groups * filters))
      .result();
}

/// A float32 that is a tensor of bytes plus a small integer.
struct Shifted {
  Expr bytes;
  double amount = 0;
};

/// Sees through exact steps only: adding integers, and casts to a type of byte that holds the result.
std::optional<Shifted> as_shifted(Expr x) {
  const auto lowest = [](Expr bytes) { return bytes.element() == DataType::int8 ? -128 : 0; };
  if (x.element() != DataType::float32) return std::nullopt;
  if (x.is(Scalar::cast)) {
    const Expr bytes = x->input(0);
    if (bytes.element() != DataType::int8 && bytes.element() != DataType::uint8) return std::nullopt;
    const std::optional<Shifted> inner = bytes.is(Scalar::cast) ? as_shifted(bytes->input(0)) : std::nullopt;
    return inner && lowest(inner->bytes) + inner->amount == lowest(bytes) ? inner : Shifted{bytes};
  }
  if (!x.is(Scalar::add) && !x.is(Scalar::sub)) return std::nullopt;
  const std::optional<double> amount = uniform_value(x->input(1));
  if (!amount || std::abs(*amount) > 256 || *amount != std::floor(*amount)) return std::nullopt;
  std::optional<Shifted> inner = as_shifted(x->input(0));
  if (inner) inner->amount += x.is(Scalar::add) ? *amount : -*amount;
  return inner;
}

/// An asymmetric model shifts the int8 results of products to uint8 and then takes a zero point off: one step will do.
Expr merge_shifts(Rewriter& rewriter, const Node& node) {
  const std::optional<Shifted> shifted = node.op == Op::Map ? as_shifted(node.result()) : std::nullopt;
  if (!shifted) return {};
  const Expr wide = cast(rewriter[shifted->bytes], DataType::float32);
  return shifted->amount == 0 ? wide : wide + shifted->amount;
}

/// The matrix kernel reads rows of its left operand in place, and packs the right one from any strides.
bool accepts_view(const Node& reader, std::size_t input, const Dims& strides, const Dim& /*offset*/) {
  if (reader.op == Op::Recurrence) return Recurrence(reader).role(input) != Recurrence::Role::weights;
  if (reader.op == Op::CachedAttention) return input < 3 && strides.back() == 1;
  if (can_compute_mask(reader)) return input < 3 && (input > 0 || strides.back() == 1);
  const bool is_product = reader.op == Op::Attention || (is_matmul(reader) && input < 2);
  return is_product && has_float_kernel(reader) && (input > 0 || strides.back() == 1);
}

/// Weights that no product takes as they are, are widened once rather than in each run.
bool keeps_composite(const Node& node) {
  return node.op == Op::Dequantise ? !node.input(0).is(Op::Constant) : has_float_kernel(node);
}

bool takes_epilogue(const Node& node) {
  return passes::has_weight_codes(node) || (has_float_kernel(node) && !has_filler_taps(node));
}

bool takes_rest(const Node& node) { return is_matmul_or_conv(node) && takes_epilogue(node); }

bool takes_weight_codes(const Node& product, const QuantisedRows& rows) {
  return product.type().element == DataType::float32 && fits_code_panels(rows);
}

GraphPtr suit_kernels(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (node.op == Op::Reduce || node.op == Op::ArgReduce || node.op == Op::PrefixScan)
      return suit_axis_kernels(rewriter, node);
    return node.op == Op::Conv ? repeat_channels(rewriter, node) : merge_shifts(rewriter, node);
  });
}

}  // namespace

bool has_float_kernel(const Node& node) {
  constexpr std::array kinds = {Op::MatMul, Op::Conv,    Op::Product, Op::Attention,
                                Op::Norm,   Op::Softmax, Op::Reduce,  Op::Window};
  if (std::ranges::count(kinds, node.op) == 0 || !takes_floats(node)) return false;
  return node.op != Op::Reduce || (node.attributes.text("op") != "mul" && are_neighbours(node.attributes.ints("axes")));
}

GraphPtr lower(const Routines& simd, const Graph& graph, const runtime::BackendOptions& options) {
  const auto fusible = [&](const Node& node) {
    if (node.op == Op::Map) return can_map(simd, node);
    return is_movement(node.op) && node.op != Op::Pad && node.op != Op::Concat;
  };
  const auto works_on_bytes = [&](const Node& node) { return has_byte_kernel(simd, node) || pools_bytes(node); };
  using namespace passes;
  const FusionRules rules{.fusible = fusible, .fuse_reductions = false};
  // clang-format off
  return run_passes(graph, {
      {"fuse_recurrences",           with(fuse_recurrences, true)},
      {"keep_norms_in_place",        keep_norms_in_place},
      {"fuse_quantised",             with(fuse_quantised, works_on_bytes, simd.bytes.multiply != nullptr)},
      {"fuse_integer_epilogues",     with(fuse_epilogues, is_integer_product)},
      {"fuse_true_positions",        fuse_true_positions},
      {"fuse_ranges",                fuse_ranges},
      {"float_integer_convolutions", float_integer_convolutions},
      {"view_weights",               with(view_weights, std::cref(simd))},
      {"widen_halves",               with(widen_halves, std::cref(options))},
      {"split_moments",              split_moments},
      {"split_phases",               split_phases},
      {"fuse_weight_codes",          with(fuse_weight_codes, takes_weight_codes)},
      {"make_tables",                make_tables},
      {"expand_composites",          with(expand_composites, keeps_composite)},
      {"fold_weights",               with(fold_weights, std::ref(*options.weights))},
      {"suit_kernels",               suit_kernels},
      {"fuse_gather_sums",           fuse_gather_sums},
      {"fuse_interpolations",        fuse_interpolations},
      {"fuse_gather_pairs",          fuse_gather_pairs},
      {"fuse_element_gathers",       fuse_element_gathers},
      {"fuse_epilogues",             with(fuse_epilogues, takes_epilogue)},
      {"pair_products",              with(pair_products, has_float_kernel)},
      {"absorb_paired_weights",      absorb_paired_weights},
      {"mark_tied_gathers",          mark_tied_gathers},
      {"thin_maps",                  thin_maps},
      {"fuse_attention_masks",       [&](const Graph& old) { return fuse_attention_masks(simd, old); }},
      {"make_views",                 with(make_views, accepts_view)},
      {"fuse_regions",               with(fuse_regions, rules)},
      {"absorb_regions",             with(absorb_regions, takes_rest, 1)},
  });
  // clang-format on
}

}  // namespace propfan::cpu
