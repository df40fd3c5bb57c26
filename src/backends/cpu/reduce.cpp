// Reduce and Window: sums, means, minima and maxima.
#include <cstring>
#include <limits>

#include "backends/cpu/conv.h"
#include "ir/scalar_math.h"

namespace propfan::cpu {
namespace {

Reduction reduction_of(const ir::Node& node) {
  const std::string& op = node.attributes.text("op");
  return op == "max" ? Reduction::max : op == "min" ? Reduction::min : Reduction::add;
}

bool is_mean(const ir::Node& node) { return node.attributes.text("op") == "mean"; }

/// So many numbers are not worth a vector.
constexpr Index few = 8;

float combine_few(Reduction op, const float* x, Index count, Index stride) {
  float total = x[0];
  for (Index i = 1; i < count; ++i) {
    const float next = x[i * stride];
    total = op == Reduction::add   ? total + next
            : op == Reduction::max ? scalar::max(total, next)
                                   : scalar::min(total, next);
  }
  return total;
}

/// Combines any number of rows in a tree, so that the rounding error of a sum hardly grows with their number.
class RowTree {
 public:
  static constexpr Index most_columns = 256;

  RowTree(const Routines& simd, Reduction op, Index columns) : simd_(simd), op_(op), columns_(columns) {}

  void run(const float* first, Index count, Index stride, float factor, float* result) const {
    if (count <= leaf_rows) {
      std::array<const float*, leaf_rows> rows;
      for (Index row = 0; row < count; ++row) rows[row] = first + row * stride;
      return simd_.reduce_rows(op_, std::span(rows).first(count), columns_, factor, result);
    }
    alignas(64) std::array<float, most_columns> second;
    const Index half = round_up(count / 2, leaf_rows);
    run(first, half, stride, 1, result);
    run(first + half * stride, count - half, stride, 1, second.data());
    simd_.reduce_rows(op_, std::array<const float*, 2>{result, second.data()}, columns_, factor, result);
  }

 private:
  static constexpr Index leaf_rows = 32;
  const Routines& simd_;
  Reduction op_;
  Index columns_;
};

LaunchPtr plan_reduce(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Routines& simd = resources.simd;
  const Shape shape = shape_of(node.input(0), symbols);
  const ir::Ints& axes = node.attributes.ints("axes");
  const Index outer = count_of(shape, 0, axes.front());
  const Index length = count_of(shape, axes.front(), axes.back() + 1);
  const Index inner = count_of(shape, axes.back() + 1, shape.size());
  if (length == 0) return plan_evaluated(node, symbols);
  const Reduction op = reduction_of(node);
  const double divisor = is_mean(node) ? static_cast<double>(length) : 1;

  const Index width =
      std::min(RowTree::most_columns, round_up(divide_up(outer * inner, resources.threads), line_floats));
  const Index bands = divide_up(inner, width);
  const Split split(resources, outer * bands, 10 + 0.1 * static_cast<double>(length * std::min(width, inner)));
  return make_launch([=, &simd](const Arguments& arguments) {
    const float* x = floats(arguments, 0);
    float* y = result_floats(arguments);
    split.run([&](Index begin, Index end, int /*slot*/) {
      for (Index item = begin; item < end; ++item) {
        if (inner == 1 && length <= few) {
          y[item] = static_cast<float>(combine_few(op, x + item * length, length, 1) / divisor);
          continue;
        }
        if (inner == 1) {
          y[item] = static_cast<float>(simd.reduce_row(op, x + item * length, length) / divisor);
          continue;
        }
        const Index column = item % bands * width;
        RowTree(simd, op, std::min(width, inner - column))
            .run(x + item / bands * length * inner + column, length, inner, static_cast<float>(1 / divisor),
                 y + item / bands * inner + column);
      }
    });
  });
}

/// The taps of a window that fall inside the input, along one axis.
struct Taps {
  Index first;  // a position in the input
  Index count;
};

Taps taps_inside(const Geometry& geometry, std::size_t axis, Index position) {
  const Index dilation = geometry.dilations[axis];
  const Index start = position * geometry.strides[axis] - geometry.before[axis];
  const Index first = start >= 0 ? 0 : divide_up(-start, dilation);
  const Index room = geometry.input[axis] - start;
  const Index end = room >= geometry.kernel[axis] * dilation ? geometry.kernel[axis] : divide_up(room, dilation);
  return {start + first * dilation, end - first};
}

/// For images of a few channels: the window's lines are combined as whole vectors, and then its columns one by one.
LaunchPtr plan_narrow_window(const Resources& resources, const ir::Node& node, const Geometry& geometry) {
  const Reduction op = reduction_of(node);
  const bool mean = is_mean(node);
  const Index channels = geometry.input_channels;
  const Index line = geometry.input[2] * channels;
  const Index pointers = round_up(std::min(geometry.kernel[1], geometry.input[1]), line_floats);
  const Index slot_bytes = pointers * Index{sizeof(float*)} + round_up(line, line_floats) * float_bytes;
  std::vector<Taps> columns(geometry.output[2]);
  for (Index column = 0; column < geometry.output[2]; ++column) columns[column] = taps_inside(geometry, 2, column);
  const Split split(resources, geometry.batch * geometry.output[1],
                    static_cast<double>(20 + geometry.output[2] * channels * geometry.kernel[2]));
  const auto run = [=, &simd = resources.simd](const Arguments& arguments) {
    split.run([&](Index begin, Index end, int slot) {
      auto* lines = reinterpret_cast<const float**>(static_cast<std::byte*>(arguments.workspace) + slot * slot_bytes);
      auto* totals = reinterpret_cast<float*>(lines + pointers);
      float* y = result_floats(arguments) + begin * geometry.output[2] * channels;
      for (Index row = begin; row < end; ++row) {
        const Taps down = taps_inside(geometry, 1, row % geometry.output[1]);
        const float* top = floats(arguments, 0) + (row / geometry.output[1] * geometry.input[1] + down.first) * line;
        for (Index i = 0; i < down.count; ++i) lines[i] = top + i * geometry.dilations[1] * line;
        simd.reduce_rows(op, std::span(lines, down.count), line, 1, totals);
        for (const Taps across : columns) {
          const float count = mean ? static_cast<float>(down.count * across.count) : 1;
          for (Index at = across.first * channels; at < (across.first + 1) * channels; ++at) {
            *y++ = combine_few(op, totals + at, across.count, geometry.dilations[2] * channels) / count;
          }
        }
      }
    });
  };
  return make_launch(run, split.threads() * slot_bytes);
}

template <class T>
LaunchPtr plan_window(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Geometry geometry(node, symbols, 3);
  if (geometry.input.size() > 3) return plan_evaluated(node, symbols);
  for (std::size_t axis = 0; axis < 3; ++axis) {
    for (Index position = 0; position < geometry.output[axis]; ++position) {
      if (taps_inside(geometry, axis, position).count <= 0) return plan_evaluated(node, symbols);
    }
  }
  if (sizeof(T) > 1 && geometry.input_channels <= 4 && geometry.input[0] == 1 && geometry.output[0] == 1) {
    return plan_narrow_window(resources, node, geometry);
  }
  const Reduction op = reduction_of(node);
  const bool mean = is_mean(node);
  const Index channels = geometry.input_channels;
  const Index taps = element_count(geometry.kernel);
  const Index slot_pointers = round_up(std::min(taps, element_count(geometry.input)), 16);
  const Split split(resources, geometry.batch * geometry.output[0] * geometry.output[1],
                    static_cast<double>(geometry.output[2] * taps) * (1 + 0.03 * static_cast<double>(channels)));

  const bool is_signed = node.type().element == DataType::int8;

  const auto run_row = [=, &simd = resources.simd](Index row, const T* x, T* y, const T** pixels) {
    const Shape& input = geometry.input;
    const Taps deep = taps_inside(geometry, 0, row / geometry.output[1] % geometry.output[0]);
    const Taps down = taps_inside(geometry, 1, row % geometry.output[1]);
    const Index image = row / geometry.output[1] / geometry.output[0];
    for (Index column = 0; column < geometry.output[2]; ++column) {
      const Taps across = taps_inside(geometry, 2, column);
      std::size_t count = 0;
      for (Index i = 0; i < deep.count; ++i) {
        const Index plane = image * input[0] + deep.first + i * geometry.dilations[0];
        for (Index j = 0; j < down.count; ++j) {
          const Index first = (plane * input[1] + down.first + j * geometry.dilations[1]) * input[2] + across.first;
          for (Index k = 0; k < across.count; ++k) pixels[count++] = x + (first + k * geometry.dilations[2]) * channels;
        }
      }
      T* to = y + (row * geometry.output[2] + column) * channels;
      if constexpr (sizeof(T) == 1) {
        simd.largest_bytes({pixels, count}, channels, is_signed, to);
      } else {
        simd.reduce_rows(op, {pixels, count}, channels, mean ? 1 / static_cast<float>(count) : 1, to);
      }
    }
  };
  const auto run = [=](const Arguments& arguments) {
    split.run([&](Index begin, Index end, int slot) {
      const T** pixels = static_cast<const T**>(arguments.workspace) + slot * slot_pointers;
      for (Index row = begin; row < end; ++row) {
        run_row(row, static_cast<const T*>(arguments.inputs[0]), static_cast<T*>(arguments.outputs[0]), pixels);
      }
    });
  };
  return make_launch(run, split.threads() * slot_pointers * Index{sizeof(float*)});
}

}  // namespace

KernelPtr make_reduce(const Resources& resources, const ir::Node& node) {
  return make_kernel("vectors", [&](SymbolValues symbols) { return plan_reduce(resources, node, symbols); });
}

KernelPtr make_window(const Resources& resources, const ir::Node& node) {
  auto* plan = node.type().element == DataType::float32 ? plan_window<float> : plan_window<std::uint8_t>;
  return make_kernel("vectors", [&, plan](SymbolValues symbols) { return plan(resources, node, symbols); });
}

}  // namespace propfan::cpu
