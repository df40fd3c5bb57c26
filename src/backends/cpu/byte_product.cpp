// A MatMul or Conv of 8-bit integers, with exact sums. See `find_byte_products` for the node that it runs.
#include "backends/cpu/conv.h"
#include "backends/cpu/tiling.h"
#include "backends/cpu/weights.h"

namespace propfan::cpu {
namespace {

const ir::Node& product_in(const ir::Node& node) {
  const auto is_product = [](const ir::Node* inner) {
    return inner->op == ir::Op::Conv || inner->op == ir::Op::MatMul;
  };
  return **std::ranges::find_if(node.graphs[0]->nodes(), is_product);
}

struct ByteWeights {
  Index columns;
  Index depth;
  /// Weights less their zero point may not fit a byte. They are then sums of several, and each row is read as often.
  Index terms = 1;
  Packed panels;
  // By column, padded to whole panels.
  std::vector<std::int32_t> sums;
  std::vector<float> scales;
  std::vector<float> biases;
};

std::shared_ptr<const ByteWeights> pack_weights(const Resources& resources, const ir::Node& node) {
  const ByteRoutines& simd = resources.simd.bytes;
  const Tensor& tensor = node.attributes.tensor("weights");
  const std::int16_t* values = tensor.data<std::int16_t>();
  const Index columns = tensor.shape()[0];
  const Index depth = tensor.size() / columns;
  ByteWeights packed{.columns = columns, .depth = depth};
  packed.sums.resize(round_up(columns, simd.panel_width));
  for (Index column = 0; column < columns; ++column) {
    for (const int value : std::span(values + column * depth, depth)) {
      packed.sums[column] += value;
      if (value < -128 || value > 127) packed.terms = std::max(packed.terms, divide_up(std::abs(value), 127));
    }
  }
  for (const auto& [name, list] : {std::pair("scales", &packed.scales), std::pair("biases", &packed.biases)}) {
    const float* numbers = node.attributes.tensor(name).data<float>();
    list->assign(numbers, numbers + columns);
    list->resize(packed.sums.size());
  }

  const Index padded = round_up(columns, simd.lanes);
  const auto pack_column = [&](Index column, std::int8_t* bytes) {
    const Index first = column / simd.panel_width * simd.panel_width;
    const Index width = std::min(simd.panel_width, padded - first);
    bytes += first * packed.terms * depth + (column - first) * 4;
    for (Index k = 0; k < depth; ++k) {
      int rest = column < columns ? values[column * depth + k] : 0;
      for (Index at = k; at < packed.terms * depth; at += depth) {
        const int term = std::clamp(rest, -128, 127);
        bytes[at / 4 * 4 * width + at % 4] = static_cast<std::int8_t>(term);
        rest -= term;
      }
    }
  };
  packed.panels = resources.weights.get(values, "bytes", padded * packed.terms * depth / 4, [&](float* words) {
    Split(resources, padded, static_cast<double>(depth)).run([&](Index begin, Index end, int /*slot*/) {
      for (Index column = begin; column < end; ++column) pack_column(column, reinterpret_cast<std::int8_t*>(words));
    });
  });
  return std::make_shared<ByteWeights>(std::move(packed));
}

LaunchPtr plan_byte_product(const Resources& resources, const ir::Node& node, const ByteWeights& weights,
                            SymbolValues symbols) {
  const ByteRoutines& simd = resources.simd.bytes;
  const ir::Node& inner = product_in(node);
  const Shape input = shape_of(node.input(0), symbols);
  Padding padding(input, Shape(input.size()), Shape(input.size()), 1);
  Windows windows{{{count_of(input, 0, input.size() - 1), weights.depth}}, {{0, weights.depth}}};
  if (inner.op == ir::Op::Conv) {
    const Geometry geometry(inner, symbols);
    padding = geometry.padding(1);
    windows = geometry.windows(input.back());
  }
  const Index padded_bytes = padding.padded_shape() == input ? 0 : element_count(padding.padded_shape());
  std::vector<Run> runs;
  for (Index term = 0; term < weights.terms; ++term) runs.insert(runs.end(), windows.runs.begin(), windows.runs.end());

  const Index depth = weights.terms * weights.depth;
  const Index panels = divide_up(weights.columns, simd.panel_width);
  const double work =
      static_cast<double>(count_of(windows.rows) + 4) * static_cast<double>((depth + 64) * weights.columns);
  const Tiling tiling(resources.threads_for(work / 400), 1, windows.rows, panels);
  const auto real = [&](const char* name) { return static_cast<float>(node.attributes.real(name)); };
  const Requantisation requantisation{real("shift"), real("low"), real("high")};
  const DataType type = node.type().element;
  const auto result_bytes = static_cast<Index>(size_of(type));

  const auto run = [=, &resources, &simd, &weights](const Arguments& arguments) {
    const auto* zero_point = static_cast<const std::uint8_t*>(arguments.inputs[1]);
    if (padded_bytes > 0) padding.run(resources, arguments.inputs[0], zero_point, arguments.workspace);
    const auto* left = static_cast<const std::uint8_t*>(padded_bytes > 0 ? arguments.workspace : arguments.inputs[0]);
    const auto* packed = reinterpret_cast<const std::int8_t*>(weights.panels.get());
    tiling.run([&](const Tiling::Task& task, int /*slot*/) {
      const Index column = task.panel * simd.panel_width;
      std::array<const std::uint8_t*, Tiling::most_rows> rows;
      simd.multiply({
          .rows = tiling.find_rows(task, left, rows),
          .runs = runs,
          .panel = packed + column * depth,
          .upcoming = packed + (task.panel + 1) % panels * simd.panel_width * depth,
          .columns = std::min(simd.panel_width, weights.columns - column),
          .zero_point = *zero_point,
          .column_sums = &weights.sums[column],
          .scales = &weights.scales[column],
          .biases = &weights.biases[column],
          .requantisation = requantisation,
          .type = type,
          .to = static_cast<std::byte*>(arguments.outputs[0]) +
                (task.first_row * weights.columns + column) * result_bytes,
          .stride = weights.columns,
      });
    });
  };
  return make_launch(run, padded_bytes);
}

}  // namespace

KernelPtr make_byte_product(const Resources& resources, const ir::Node& node) {
  return make_kernel("int8", [&resources, &node, weights = pack_weights(resources, node)](SymbolValues symbols) {
    return plan_byte_product(resources, node, *weights, symbols);
  });
}

}  // namespace propfan::cpu
