// Any convolution as a Product whose rows are the windows, read in place; and the choice among the other ways.
#include "backends/cpu/conv.h"

#include <optional>

#include "backends/cpu/product.h"

namespace propfan::cpu {
namespace {

RightOperand right_operand(const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.input(1), symbols);
  const Index groups = node.attributes.integer("groups");
  const Index depth = count_of(shape, 1, shape.size());
  const Index columns = shape[0] / groups;
  return {{{groups, columns * depth}}, {depth, 1}, {columns, depth}};
}

ProductLayout lay_out(const Geometry& geometry, const RightOperand& right) {
  const Index groups = right.batch[0].size;
  const Index group_channels = geometry.input_channels / groups;
  Windows windows = geometry.windows(group_channels);
  return {.left_batch = {{groups, group_channels}},
          .left_rows = std::move(windows.rows),
          .left_runs = std::move(windows.runs),
          .right = right,
          .result_batch_stride = right.columns.size,
          .result_row_stride = geometry.output_channels,
          .bias_batch_stride = right.columns.size};
}

/// Whether the kernel can leave the padding out, a tap at a time. Shorter taps are faster by whole rows, from a copy.
bool skips_padding(const Geometry& geometry, Index groups) {
  return !geometry.padding(float_bytes).is_copy() && element_count(geometry.kernel) <= 64 &&
         element_count(geometry.input) > 0 && geometry.input_channels / groups >= (groups > 1 ? 1 : 2 * line_floats);
}

/// The windows in the input itself, with a run for each tap.
ProductLayout lay_out_unpadded(Geometry geometry, const RightOperand& right) {
  const Shape before = geometry.before;
  std::ranges::fill(geometry.before, 0);
  std::ranges::fill(geometry.after, 0);
  ProductLayout layout = lay_out(geometry, right);
  layout.left_runs.assign(element_count(geometry.kernel), {.length = geometry.input_channels / right.batch[0].size});
  for (std::size_t axis = 0; axis < before.size(); ++axis) {
    const Index stride = count_of(geometry.input, axis + 1, before.size()) * geometry.input_channels;
    const Index inner_taps = count_of(geometry.kernel, axis + 1, before.size());
    std::vector<std::uint64_t>& outside = layout.outside_taps.emplace_back(geometry.output[axis]);
    for (Index tap = 0; tap < std::ssize(layout.left_runs); ++tap) {
      const Index shift = (tap / inner_taps % geometry.kernel[axis] * geometry.dilations[axis]) - before[axis];
      layout.left_runs[tap].offset += shift * stride;
      layout.left_runs[tap].tap = tap;
      const auto position = [&](Index place) { return (place * geometry.strides[axis]) + shift; };
      const std::uint64_t bit = std::uint64_t{1} << tap;
      for (Index place = 0; place < std::ssize(outside) && position(place) < 0; ++place) outside[place] |= bit;
      for (Index place = std::ssize(outside) - 1; place >= 0 && position(place) >= geometry.input[axis]; --place)
        outside[place] |= bit;
    }
  }
  return layout;
}

/// Lines of one image's result, along its first axis, whose windows leave out the same taps.
struct Band {
  Index first;
  Index count;
  std::vector<bool> taps;  // whether each meets the image at all
};

/// Wide dilations leave most taps in the padding. Nothing unless leaving them out saves a fifth of the work.
std::vector<Band> find_bands(const Geometry& geometry) {
  const auto meets = [&](std::size_t axis, Index tap, Index first, Index last) {
    const Index shift = tap * geometry.dilations[axis] - geometry.before[axis];
    return last * geometry.strides[axis] + shift >= 0 && first * geometry.strides[axis] + shift < geometry.input[axis];
  };
  const Index taps = element_count(geometry.kernel);
  // A Conv that is barely padded is the rule, and is not worth the search.
  const auto is_wide = [&](std::size_t axis) {
    return 2 * (geometry.before[axis] + geometry.after[axis]) >= geometry.output[axis];
  };
  if (!is_wide(0) || taps > 128 || geometry.input_channels < line_floats) return {};
  std::vector<Band> bands;
  Index work = 0;
  for (Index line = 0; line < geometry.output[0]; ++line) {
    std::vector<bool> used(taps, true);
    for (Index tap = 0; tap < taps; ++tap) {
      Index rest = tap;
      for (std::size_t axis = geometry.kernel.size(); axis-- > 0; rest /= geometry.kernel[axis]) {
        const Index last = axis == 0 ? line : geometry.output[axis] - 1;
        if (!meets(axis, rest % geometry.kernel[axis], axis == 0 ? line : 0, last)) used[tap] = false;
      }
    }
    work += std::ranges::count(used, true);
    if (bands.empty() || bands.back().taps != used) bands.push_back({line, 0, std::move(used)});
    ++bands.back().count;
  }
  // Each band of each image reads the weights again, which takes about as long as 24 of its pixels.
  const Index pixels = count_of(geometry.output, 1, geometry.output.size());
  const Index cost = work * pixels + 24 * (std::ssize(bands) - 1) * taps;
  const bool is_thin = geometry.batch > 1 && element_count(geometry.output) < 48;
  return !is_thin && 5 * cost <= 4 * taps * element_count(geometry.output) ? bands : std::vector<Band>();
}

/// The part of a Conv that one call of a Product computes, with its offsets in an image and in the result of that.
struct Part {
  Product product;
  Index from = 0;
  Index to = 0;
};

Part plan_band(const Resources& resources, const Geometry& geometry, const RightOperand& right, const Packed& packed,
               const Band& band) {
  ProductLayout layout = lay_out(geometry, right);
  layout.left_rows[0].size = 1;
  layout.left_rows[1].size = band.count;
  layout.left_runs = geometry.windows(0).runs;  // one for each tap
  for (std::size_t tap = 0; tap < band.taps.size(); ++tap) {
    layout.left_runs[tap] = {band.taps[tap] ? layout.left_runs[tap].offset : ProductLayout::skipped,
                             geometry.input_channels / right.batch[0].size};
  }
  const Index from = band.first * layout.left_rows[1].stride;
  const Index to = band.first * count_of(geometry.output, 1, geometry.output.size()) * geometry.output_channels;
  return {Product(resources, std::move(layout), {packed}), from, to};
}

Shape between(Index first, Shape middle, Index last) {
  middle.insert(middle.begin(), first);
  middle.push_back(last);
  return middle;
}

KernelPtr make_direct(const Resources& resources, const ir::Node& node) {
  const ir::Expr weights = node.input(1);
  const Packed packed =
      weights.is(ir::Op::Constant) ? pack_right(resources, weights, right_operand(node, {})) : nullptr;
  const auto plan = [&resources, &node, packed](SymbolValues symbols) {
    return plan_direct(resources, node, symbols, packed);
  };
  return make_kernel("direct", plan, packed != nullptr);
}

Index estimate_direct_cost(const Geometry& geometry) {
  const std::vector<Band> bands = find_bands(geometry);
  if (bands.empty())
    return estimate_cost(element_count(geometry.kernel), geometry.batch * element_count(geometry.output));
  const Index pixels = count_of(geometry.output, 1, geometry.output.size());
  Index cost = 0;
  for (const Band& band : bands) cost += estimate_cost(std::ranges::count(band.taps, true), band.count * pixels);
  return geometry.batch * cost;
}

Shape spatial(const Shape& shape) { return {shape.begin() + 1, shape.end() - 1}; }

}  // namespace

Geometry::Geometry(const ir::Node& node, SymbolValues symbols, std::size_t least_rank)
    : batch(node.input(0).dim(0).evaluate(symbols)),
      input_channels(node.input(0).dim(-1).evaluate(symbols)),
      output_channels(shape_before_rest(node, symbols).back()),
      input(spatial(shape_of(node.input(0), symbols))),
      output(spatial(shape_before_rest(node, symbols))),
      kernel(node.op == ir::Op::Window ? node.attributes.ints("kernel") : spatial(shape_of(node.input(1), symbols))),
      strides(node.attributes.ints("strides")),
      dilations(node.attributes.ints("dilations")),
      before(evaluate(node.attributes.dims("before"), symbols)),
      after(evaluate(node.attributes.dims("after"), symbols)) {
  while (input.size() < least_rank) {
    for (Shape* sizes : {&input, &output, &kernel, &strides, &dilations}) sizes->insert(sizes->begin(), 1);
    for (Shape* amounts : {&before, &after}) amounts->insert(amounts->begin(), 0);
  }
}

Padding Geometry::padding(Index element_bytes) const {
  return {between(batch, input, input_channels), between(0, before, 0), between(0, after, 0), element_bytes};
}

Windows Geometry::windows(Index channels) const {
  const Shape padded = padding(1).padded_shape();
  Windows result{{{batch, count_of(padded, 1, padded.size())}}, {}};
  Axes taps;
  for (std::size_t axis = 0; axis < kernel.size(); ++axis) {
    const Index stride = count_of(padded, axis + 2, padded.size());
    result.rows.push_back({output[axis], strides[axis] * stride});
    taps.push_back({kernel[axis], dilations[axis] * stride});
  }
  for (Index tap = 0; tap < count_of(taps); ++tap) {
    const Index offset = offset_of(taps, tap);
    if (tap == 0 || result.runs.back().offset + result.runs.back().length != offset) result.runs.push_back({offset, 0});
    result.runs.back().length += channels;
  }
  return result;
}

LaunchPtr plan_direct(const Resources& resources, const ir::Node& node, SymbolValues symbols, const Packed& packed) {
  const Geometry geometry(node, symbols);

  const Padding padding = geometry.padding(float_bytes);
  const RightOperand right = right_operand(node, symbols);
  std::vector<Part> parts;
  for (const Band& band : find_bands(geometry)) parts.push_back(plan_band(resources, geometry, right, packed, band));
  const Index turns = parts.empty() ? 1 : geometry.batch;
  const bool skips = parts.empty() && skips_padding(geometry, right.batch[0].size);
  if (parts.empty())
    parts.push_back(
        {Product(resources, skips ? lay_out_unpadded(geometry, right) : lay_out(geometry, right), {packed})});
  const Index padded_floats =
      skips || padding.is_copy() ? 0 : round_up(element_count(padding.padded_shape()), line_floats);
  Index scratch_floats = 0;
  for (const Part& part : parts) scratch_floats = std::max(scratch_floats, part.product.workspace_floats());
  const Index image_floats = element_count(padding.padded_shape()) / turns;
  const Index result_floats = element_count(geometry.output) * geometry.output_channels;
  const Activation activation = find_activation(resources.simd, node);
  const bool has_bands = std::ranges::all_of(parts, &Product::has_bands, &Part::product);
  return make_product_launch(
      [=, &resources](const Arguments& arguments, const Finish& finish) {
        float* workspace = workspace_floats(arguments);
        const float zero = 0;
        if (padded_floats > 0) padding.run(resources, floats(arguments, 0), &zero, workspace);
        const float* images = padded_floats > 0 ? workspace : floats(arguments, 0);
        for (Index image = 0; image < turns; ++image) {
          for (const Part& part : parts) {
            part.product.run(images + image * image_floats + part.from, floats(arguments, 1),
                             destination(arguments, activation).at(image * result_floats + part.to, 0),
                             workspace + padded_floats, finish);
          }
        }
      },
      (padded_floats + scratch_floats) * float_bytes, has_bands);
}

std::vector<Tactic> conv_tactics(const Routines& simd, const ir::Node& node, SymbolValues typical) {
  if (is_depthwise(node)) return depthwise_tactics(node);
  std::vector<CostedTactic> costed;
  if (suits_winograd(node)) costed = winograd_tactics(node, typical);
  const Index cost = estimate_direct_cost(Geometry(node, typical));
  costed.insert(costed.begin(), {.tactic = {.name = "direct", .make = make_direct}, .cost = cost});
  std::ranges::stable_sort(costed, {}, &CostedTactic::cost);

  constexpr std::size_t most_tactics = 3;
  std::vector<Tactic> tactics;
  if (const std::optional<Tactic> narrow = narrow_group_tactic(simd, node)) tactics.push_back(*narrow);
  if (suits_onednn(simd, node)) tactics.push_back({.name = "onednn", .make = make_onednn});
  for (const CostedTactic& one : costed) {
    if (one.cost <= 2 * costed[0].cost && tactics.size() < most_tactics) tactics.push_back(one.tactic);
  }
  return tactics;
}

}  // namespace propfan::cpu
