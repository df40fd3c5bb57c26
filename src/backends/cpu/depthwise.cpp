// Convolution that is depthwise or has narrow groups, vectorised over channels: a row of the result at a time, or a few
// channels of many rows.
#include "backends/cpu/conv.h"
#include "backends/cpu/simd/planes.h"
#include "backends/cpu/weights.h"

namespace propfan::cpu {
namespace {

constexpr Index least_large_floats = 256 << 10;

Index packed_floats(const Shape& shape) { return count_of(shape, 1, shape.size()) * depthwise_weight_stride(shape[0]); }

/// From [channels, rows, taps, group] to DepthwiseRow::weights. A Conv along one axis has one row.
void pack(const Routines& simd, const float* weights, const Shape& shape, float* to) {
  const Index channels = shape[0];
  const Index stride = depthwise_weight_stride(channels);
  const Index count = count_of(shape, 1, shape.size());
  const Index group = shape.back();
  if (group == 1) return simd.transpose(weights, count, to, stride, channels, count);
  const Index taps = shape.end()[-2];
  for (Index line = 0; line < count; ++line, to += stride) {
    const Index pass = line / taps % group;
    const Index tap = (line / taps / group * taps) + (line % taps);
    for (Index first = 0; first < channels; first += group) {
      for (Index member = 0; member < group; ++member)
        to[first + member] = weights[((first + ((member + pass + 1) % group)) * count) + (tap * group) + member];
    }
  }
}

void run_row(const Routines& simd, const Geometry& geometry, Index group, Index index, Index channel, Index count,
             const float* input, const float* weights, const Destination& to) {
  const Index channels = geometry.input_channels;
  const Index height = geometry.input[0];
  const Index row_floats = geometry.input[1] * channels;
  const Index dilation = geometry.dilations[0];
  const Index top = index % geometry.output[0] * geometry.strides[0] - geometry.before[0];
  const Index first = divide_up(std::max<Index>(-top, 0), dilation);
  const Index end = std::min(geometry.kernel[0], divide_up(height - top, dilation));
  simd.depthwise({
      .input = input + (index / geometry.output[0] * height + top + first * dilation) * row_floats + channel,
      .weights = weights + first * group * geometry.kernel[1] * depthwise_weight_stride(channels) + channel,
      .rows = end - first,
      .row_stride = dilation * row_floats,
      .taps = geometry.kernel[1],
      .stride = geometry.strides[1],
      .dilation = geometry.dilations[1],
      .before = geometry.before[1],
      .input_width = geometry.input[1],
      .output_width = geometry.output[1],
      .group = group,
      .channels = channels,
      .count = count,
      .is_large = geometry.batch * height * row_floats >= least_large_floats,
      .to = to.at(index * geometry.output[1] * channels, channel),
  });
}

LaunchPtr plan_depthwise(const Resources& resources, const ir::Node& node, SymbolValues symbols, const float* packed) {
  const Routines& simd = resources.simd;
  const Geometry geometry(node, symbols, 2);
  const Index channels = geometry.input_channels;
  const Shape shape = shape_of(node.input(1), symbols);
  const Index group = shape.back();
  const Index taps = geometry.kernel[0] * geometry.kernel[1] * group;
  // Bands of channels keep the rows that windows share in the cache, and give small images enough tasks.
  const Index rows = geometry.batch * geometry.output[0];
  const Index lines = std::max<Index>(channels / line_floats, 1);
  const Index bands = std::max(divide_up(lines, std::max<Index>(24 / group, 4)),
                               std::min(divide_up(Index{4} * resources.threads, rows), lines / 4));
  const Split split(resources, bands * rows,
                    static_cast<double>(geometry.output[1] * divide_up(channels / bands, simd.lanes) * (taps + 8)) / 4);
  const Activation activation = find_activation(simd, node);
  return make_launch(
      [=, &simd](const Arguments& arguments) {
        if (packed == nullptr) pack(simd, floats(arguments, 1), shape, workspace_floats(arguments));
        const float* weights = packed != nullptr ? packed : workspace_floats(arguments);
        split.run([&](Index begin, Index end, int /*slot*/) {
          for (Index item = begin; item < end; ++item) {
            const Index band = item / rows;
            const Index first = lines * band / bands * line_floats;
            const Index last = band + 1 == bands ? channels : lines * (band + 1) / bands * line_floats;
            run_row(simd, geometry, group, item % rows, first, last - first, floats(arguments, 0), weights,
                    destination(arguments, activation));
          }
        });
      },
      packed != nullptr ? 0 : packed_floats(shape) * float_bytes);
}

/// The weights are packed.
LaunchPtr plan_planes(const Resources& resources, const ir::Node& node, SymbolValues symbols, const float* packed) {
  constexpr Index most_band_pixels = 2048;  // which stay in the second cache level
  const Geometry geometry(node, symbols, 2);
  const auto axis = [&](std::size_t i) {
    return PlaneAxis{.input = geometry.input[i],
                     .output = geometry.output[i],
                     .taps = geometry.kernel[i],
                     .dilation = geometry.dilations[i],
                     .before = geometry.before[i]};
  };
  PlaneBand whole{.down = axis(0), .across = axis(1), .channels = geometry.input_channels};
  const Index height = whole.down.output;
  const Index groups = divide_up(whole.channels, plane_channels);
  const Index bands = std::min(std::max(divide_up(height * whole.across.output, most_band_pixels),
                                        divide_up(resources.threads, geometry.batch * groups)),
                               height);
  whole.rows = divide_up(height, bands);
  const Index scratch_floats = whole.scratch_floats();
  const Index products = whole.rows * whole.across.output * whole.down.taps * whole.across.taps;
  const Split split(resources, geometry.batch * bands * groups, static_cast<double>(products) / 4);
  if (std::cmp_greater(scratch_floats * float_bytes, resources.workspace_bytes / max_threads)) {
    return plan_depthwise(resources, node, symbols, packed);
  }
  const Activation activation = find_activation(resources.simd, node);
  const PlaneFunction convolve = choose_plane_function(resources.simd.lanes);
  const auto run = [=](const Arguments& arguments) {
    split.run([&](Index begin, Index end, int slot) {
      for (Index item = begin; item < end; ++item) {
        const Index channel = item % groups * plane_channels;
        const Index part = item / groups % bands;
        const Index image = item / groups / bands;
        PlaneBand band = whole;
        band.count = std::min(plane_channels, whole.channels - channel);
        band.first_row = height * part / bands;
        band.rows = (height * (part + 1) / bands) - band.first_row;
        band.input = floats(arguments, 0) + (image * whole.down.input * whole.across.input * whole.channels) + channel;
        band.weights = packed + channel;
        band.to = destination(arguments, activation).at(image * height * whole.across.output * whole.channels, channel);
        convolve(band, workspace_floats(arguments) + (slot * scratch_floats));
      }
    });
  };
  return make_launch(run, split.threads() * scratch_floats * float_bytes);
}

using Planner = LaunchPtr (*)(const Resources&, const ir::Node&, SymbolValues, const float*);

KernelPtr make_depthwise(const Resources& resources, const ir::Node& node, const char* name, Planner planner) {
  Packed packed;
  if (const float* weights = constant_floats(node.input(1))) {
    const Shape shape = shape_of(node.input(1), {});
    packed = resources.weights.get(node.input(1)->attributes.tensor("value"), "depthwise " + to_string(shape),
                                   packed_floats(shape), [&](float* to) { pack(resources.simd, weights, shape, to); });
  }
  const auto plan = [&resources, &node, packed, planner](SymbolValues symbols) {
    return planner(resources, node, symbols, packed.get());
  };
  return make_kernel(name, plan, packed != nullptr);
}

Tactic tactic(const char* name, Planner planner) {
  return {.name = name, .make = [=](const Resources& resources, const ir::Node& conv) {
            return make_depthwise(resources, conv, name, planner);
          }};
}

}  // namespace

std::optional<Tactic> narrow_group_tactic(const Routines& simd, const ir::Node& node) {
  const ir::Expr weights = node.input(1);
  const Index groups = node.attributes.integer("groups");
  const Index group = weights.dim(-1).is_constant() ? weights.dim(-1).constant() : 0;
  if (groups == 1 || weights.rank() > 4 || group == 0 || simd.lanes % group != 0 || weights.dim(0) != groups * group)
    return std::nullopt;
  return tactic("narrow groups", plan_depthwise);
}

bool is_depthwise(const ir::Node& node) {
  const ir::Expr weights = node.input(1);
  const Index groups = node.attributes.integer("groups");
  return groups > 1 && weights.rank() <= 4 && weights.dim(0) == groups && weights.dim(-1) == 1;
}

std::vector<Tactic> depthwise_tactics(const ir::Node& node) {
  constexpr Index least_plane_taps = 25;
  constexpr Index most_sliding_taps = 7;  // across
  const Tactic rows = tactic("depthwise", plan_depthwise);
  const ir::Expr weights = node.input(1);
  const ir::Ints& strides = node.attributes.ints("strides");
  if (!weights.is(ir::Op::Constant) || std::ranges::count(strides, 1) < std::ssize(strides)) return {rows};
  const Shape shape = shape_of(weights, {});
  const bool slides = shape.end()[-2] <= most_sliding_taps;
  if (slides && count_of(shape, 1, shape.size()) < least_plane_taps) return {rows};
  const Tactic planes = tactic("depthwise planes", plan_planes);
  return slides ? std::vector{rows, planes} : std::vector{planes, rows};
}

}  // namespace propfan::cpu
