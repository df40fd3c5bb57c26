// The 8-bit MatMul and Conv, with exact sums. The left operand is copied with its padding, in the kernel's own type.
// If that adds an offset, the kernel takes the offset times each column's sum off again.
#include <cstring>

#include "backends/cpu/conv.h"
#include "backends/cpu/tiling.h"
#include "backends/cpu/weights.h"

namespace propfan::cpu {
namespace {

constexpr Index word_bytes = 4;

/// Each panel has the offsets of its columns, and then its weights.
struct ByteWeights {
  Index columns;
  Index depth;  // in bytes, with the channels of each tap rounded up to whole words
  Packed panels;

  [[nodiscard]] Index start_of(Index column) const { return column * (word_bytes + depth); }
};

ByteWeights pack_weights(const Resources& resources, const ir::Node& node) {
  const ByteRoutines& simd = resources.simd.bytes;
  const Tensor& tensor = node.input(1)->attributes.tensor("value");
  const bool is_conv = node.op == ir::Op::Conv;
  const Index columns = tensor.shape()[is_conv ? 0 : 1];
  const Index channels = is_conv ? tensor.shape().back() : tensor.shape()[0];
  const Index taps = tensor.size() / columns / channels;
  const Index tap_depth = round_up(channels * simd.operand_bytes, word_bytes);
  const Index padded = round_up(columns, simd.lanes);
  ByteWeights weights{columns, taps * tap_depth, nullptr};

  const auto pack_panel = [&](Index first, std::int8_t* panel) {
    const Index width = std::min(simd.panel_width, padded - first);
    std::fill_n(panel, weights.start_of(width), 0);
    const Index size = simd.operand_bytes;
    const Index stride = is_conv ? 1 : columns;
    for (Index column = first; column < std::min(first + width, columns); ++column) {
      const std::int8_t* from = tensor.data<std::int8_t>() + (is_conv ? column * taps * channels : column);
      std::int8_t* to = panel + (width + column - first) * word_bytes;
      std::int32_t sum = 0;
      for (Index tap = 0; tap < taps; ++tap) {
        for (Index channel = 0, k = tap * tap_depth; channel < channels; ++channel, k += size, from += stride) {
          std::int8_t* place = to + (k & -word_bytes) * width + (k & (word_bytes - 1));
          place[size - 1] = *from < 0 ? -1 : 0;  // the upper half, if there is one
          place[0] = *from;
          sum += *from;
        }
      }
      sum *= -simd.left_offset;
      std::memcpy(panel + (column - first) * word_bytes, &sum, sizeof(sum));
    }
  };
  const auto pack = [&](float* words) {
    parallel_for(resources.threads, divide_up(columns, simd.panel_width), [&](Index panel, int /*slot*/) {
      const Index first = panel * simd.panel_width;
      pack_panel(first, reinterpret_cast<std::int8_t*>(words) + weights.start_of(first));
    });
  };
  weights.panels = resources.weights.get(tensor.data(), text("bytes {} {}", is_conv, to_string(tensor.shape())),
                                         weights.start_of(padded) / float_bytes, pack);
  return weights;
}

class ByteLaunch final : public runtime::Launch {
 public:
  ByteLaunch(const Resources& resources, const ir::Node& node, ByteWeights weights, Padding padding, Windows windows)
      : resources_(resources),
        weights_(std::move(weights)),
        padding_(std::move(padding)),
        runs_(std::move(windows.runs)),
        panels_(divide_up(weights_.columns, resources.simd.bytes.panel_width)),
        tiling_(resources.threads_for(static_cast<double>(count_of(windows.rows) + 4) *
                                      static_cast<double>((weights_.depth + 64) * weights_.columns) / 400),
                1, windows.rows, panels_),
        left_count_(element_count(padding_.padded_shape())),
        left_bytes_(round_up(left_count_ * resources.simd.bytes.operand_bytes, 64)),
        epilogue_{.activation = find_activation(resources.simd, node),
                  .residual_type = node.input(3) ? node.input(3).element() : DataType::undefined,
                  .residual_scale = static_cast<float>(node.attributes.real("residual_scale")),
                  .result_type = node.type().element,
                  .result_factor = static_cast<float>(1 / node.attributes.real("output_scale")),
                  .stride = weights_.columns} {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return left_bytes_ + (padding_.is_copy() ? 0 : left_count_);
  }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    const ByteRoutines& simd = resources_.simd.bytes;
    auto* left = static_cast<std::uint8_t*>(arguments.workspace);
    const std::uint8_t zero = 0;
    void* source = padding_.is_copy() ? arguments.inputs[0] : left + left_bytes_;
    if (!padding_.is_copy()) padding_.run(resources_, arguments.inputs[0], &zero, source);
    Split(resources_, left_count_, 0.02).run([&](Index begin, Index end, int /*slot*/) {
      simd.prepare_left(static_cast<const std::int8_t*>(source) + begin, left + begin * simd.operand_bytes,
                        end - begin);
    });

    const auto* packed = reinterpret_cast<const std::int8_t*>(weights_.panels.get());
    tiling_.run([&](const Tiling::Task& task, int /*slot*/) {
      const Index column = task.panel * simd.panel_width;
      std::array<const std::uint8_t*, Tiling::most_rows> rows;
      simd.multiply({
          .rows = tiling_.find_rows<std::uint8_t>(task, left, rows),
          .runs = runs_,
          .panel = packed + weights_.start_of(column),
          .upcoming = packed + weights_.start_of((task.panel + 1) % panels_ * simd.panel_width),
          .columns = std::min(simd.panel_width, weights_.columns - column),
          .scales = floats(arguments, 4) + column,
          .biases = floats(arguments, 2) + column,
          .residual = arguments.inputs[3],
          .result = arguments.outputs[0],
          .first = task.first_row * weights_.columns + column,
          .epilogue = epilogue_,
      });
    });
  }

 private:
  const Resources& resources_;
  ByteWeights weights_;
  Padding padding_;
  std::vector<Run> runs_;
  Index panels_;
  Tiling tiling_;
  Index left_count_;
  Index left_bytes_;
  ByteEpilogue epilogue_;
};

LaunchPtr plan_byte_product(const Resources& resources, const ir::Node& node, const ByteWeights& weights,
                            SymbolValues symbols) {
  const Shape input = shape_of(node.input(0), symbols);
  const Index size = resources.simd.bytes.operand_bytes;
  const Index row_bytes = round_up(input.back() * size, word_bytes);
  Shape before(input.size());
  Shape after(input.size());
  after.back() = row_bytes / size - input.back();
  Windows windows{{{count_of(input, 0, input.size() - 1), row_bytes}}, {{0, row_bytes}}};
  if (node.op == ir::Op::Conv) {
    Geometry geometry(node, symbols);
    std::ranges::copy(geometry.before, before.begin() + 1);
    std::ranges::copy(geometry.after, after.begin() + 1);
    geometry.input_channels = row_bytes;
    windows = geometry.windows(row_bytes);
  }
  return std::make_unique<ByteLaunch>(resources, node, weights, Padding(input, before, after, 1), std::move(windows));
}

}  // namespace

bool has_byte_kernel(const Routines& simd, const ir::Node& node) {
  if (simd.bytes.multiply == nullptr || node.inputs.size() != 5 || node.input(0).element() != DataType::int8)
    return false;
  if (node.op != ir::Op::MatMul && (node.op != ir::Op::Conv || node.attributes.integer("groups") > 1)) return false;
  if (!node.input(1).is(ir::Op::Constant) || !node.input(2)) return false;
  // Longer sums could overflow.
  const Index count = product(node.input(1).shape()).constant();
  return count > 0 && count / node.result().dim(-1).constant() <= 65536;
}

KernelPtr make_byte_product(const Resources& resources, const ir::Node& node) {
  const auto plan = [&resources, &node, weights = pack_weights(resources, node)](SymbolValues symbols) {
    return plan_byte_product(resources, node, weights, symbols);
  };
  return make_kernel("int8", plan, true);
}

}  // namespace propfan::cpu
