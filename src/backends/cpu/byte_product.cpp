// The 8-bit MatMul and Conv, with exact sums. The left operand is copied with its padding, in the kernel's own type.
// If that adds an offset, the kernel takes the offset times each column's sum off again.
#include "backends/cpu/byte_product.h"

#include <cstring>
#include <numeric>

#include "backends/cpu/conv.h"

namespace propfan::cpu {
namespace {

constexpr Index word_bytes = ByteWeights::word_bytes;

Index channels_of(const ir::Node& node) { return node.input(1).dim(node.op == ir::Op::Conv ? -1 : 0).constant(); }

const ByteRoutines& routines_for(const Resources& resources, const ir::Node& node) {
  const Index depth = product(node.input(1).shape()).constant() / node.result().dim(-1).constant();
  const std::size_t list_bytes = divide_up(depth, word_bytes) * Tiling::most_rows * resources.threads * sizeof(Excess);
  const bool is_low = node.attributes.has("starts_at_zero") && depth <= 8192 && list_bytes <= resources.workspace_bytes;
  return is_low ? resources.simd.low_bytes : resources.simd.bytes;
}

/// With 128 added, its products with two neighbouring weights add up to a number of 16 bits. That always holds for 0.
std::int8_t most_safe_code(const ByteRoutines& simd, const ByteWeights& weights) {
  const auto* packed = reinterpret_cast<const std::int8_t*>(weights.panels.get());
  const Index padded = round_up(weights.columns, simd.lanes);
  int largest = 128;
  for (Index column = 0; column < padded; column += simd.panel_width) {
    const Index width = std::min(simd.panel_width, padded - column);
    const std::int8_t* pair = packed + weights.start_of(column) + width * word_bytes;
    for (const std::int8_t* end = pair + width * weights.depth; pair != end; pair += 2) {
      largest = std::max(largest, std::abs(pair[0] + pair[1]));
    }
  }
  return static_cast<std::int8_t>(std::max(32767 / largest, 128) - 128);
}

ByteWeights pack_weights(const Resources& resources, const ir::Node& node) {
  const Tensor& tensor = node.input(1)->attributes.tensor("value");
  const bool is_conv = node.op == ir::Op::Conv;
  const Index columns = node.result().dim(-1).constant();
  const Index channels = channels_of(node);
  const Index taps = tensor.size() / columns / channels;
  const auto read = [&](Index column, std::int16_t* to, Index tap_stride) {
    const std::int8_t* from = tensor.data<std::int8_t>() + (is_conv ? column * taps * channels : column);
    for (Index tap = 0; tap < taps; ++tap, to += tap_stride) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number, and keeps its sign
      for (Index channel = 0; channel < channels; ++channel, from += is_conv ? 1 : columns) to[channel] = *from;
    }
  };
  const ByteRoutines& simd = routines_for(resources, node);
  ByteWeights weights = pack_bytes(resources, simd, node, "direct", taps, read);
  if (simd.find_excesses != nullptr) weights.most_code = most_safe_code(simd, weights);
  return weights;
}

/// The excesses in the rows that a thread took last. It takes the same rows through many panels.
struct ExcessList {
  Index first_row;
  Index count;
};

class ByteLaunch final : public runtime::Launch {
 public:
  ByteLaunch(const Resources& resources, const ir::Node& node, ByteWeights weights, Padding padding, Windows windows)
      : resources_(resources),
        simd_(routines_for(resources, node)),
        weights_(std::move(weights)),
        padding_(std::move(padding)),
        runs_(std::move(windows.runs)),
        tiling_(resources.threads_for(static_cast<double>(count_of(windows.rows) + 4) *
                                      static_cast<double>((weights_.depth + 64) * weights_.columns) / 400),
                1, windows.rows, divide_up(weights_.columns, simd_.panel_width)),
        left_count_(element_count(padding_.padded_shape())),
        padded_at_(round_up(left_count_ * simd_.operand_bytes, 64)),
        lists_at_(padded_at_ + (padding_.is_copy() ? 0 : round_up(left_count_, 64))),
        epilogue_(epilogue_of(resources.simd, node)) {
    const Index words = std::min(count_of(windows.rows), Tiling::most_rows) * weights_.depth / word_bytes;
    if (simd_.find_excesses != nullptr) list_bytes_ = 64 + round_up(words * Index{sizeof(Excess)}, 64);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return lists_at_ + tiling_.threads() * list_bytes_; }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    auto* left = static_cast<std::uint8_t*>(arguments.workspace);
    const std::uint8_t zero = 0;
    void* source = padding_.is_copy() ? arguments.inputs[0] : left + padded_at_;
    if (!padding_.is_copy()) padding_.run(resources_, arguments.inputs[0], &zero, source);
    Split(resources_, left_count_, 0.02).run([&](Index begin, Index end, int /*slot*/) {
      simd_.prepare_left(static_cast<const std::int8_t*>(source) + begin, left + begin * simd_.operand_bytes,
                         end - begin, weights_.most_code);
    });

    const auto list_of = [&](int slot) { return reinterpret_cast<ExcessList*>(left + lists_at_ + slot * list_bytes_); };
    for (int slot = 0; list_bytes_ > 0 && slot < tiling_.threads(); ++slot) list_of(slot)->first_row = -1;
    tiling_.run([&](const Tiling::Task& task, int slot) {
      std::array<const std::uint8_t*, Tiling::most_rows> rows;
      BytePanelProduct product = panel_product(simd_, weights_, epilogue_, arguments, task.panel);
      if (list_bytes_ > 0) {
        ExcessList* list = list_of(slot);
        auto* excesses = reinterpret_cast<Excess*>(list + 1);
        if (std::exchange(list->first_row, task.first_row) != task.first_row) {
          list->count = simd_.find_excesses(tiling_.find_rows(task, static_cast<const std::uint8_t*>(source), rows),
                                            runs_, weights_.most_code, excesses);
        }
        product.excesses = std::span(excesses, list->count);
      }
      product.rows = tiling_.find_rows<std::uint8_t>(task, left, rows);
      product.runs = runs_;
      product.first += task.first_row * weights_.columns;
      simd_.multiply(product);
    });
  }

 private:
  const Resources& resources_;
  const ByteRoutines& simd_;
  ByteWeights weights_;
  Padding padding_;
  std::vector<Run> runs_;
  Tiling tiling_;
  Index left_count_;
  // The workspace holds the prepared operand, the padded one, and an ExcessList with its entries for each thread.
  Index padded_at_;
  Index lists_at_;
  Index list_bytes_ = 0;
  ByteEpilogue epilogue_;
};

LaunchPtr plan_byte_product(const Resources& resources, const ir::Node& node, const ByteWeights& weights,
                            SymbolValues symbols) {
  const Shape input = shape_of(node.input(0), symbols);
  const Index size = routines_for(resources, node).operand_bytes;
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

ByteWeights pack_bytes(const Resources& resources, const ByteRoutines& simd, const ir::Node& node,
                       std::string_view form, Index taps, const ColumnReader& read) {
  const Tensor& tensor = node.input(1)->attributes.tensor("value");
  const Index columns = node.result().dim(-1).constant();
  const Index tap_stride = round_up(channels_of(node), word_bytes / simd.operand_bytes);
  const Index padded = round_up(columns, simd.lanes);
  ByteWeights weights{columns, taps * tap_stride * simd.operand_bytes, nullptr};

  const auto pack_panel = [&](Index first, float* panel) {
    const Index width = std::min(simd.panel_width, padded - first);
    std::vector<std::int16_t> numbers(taps * tap_stride);
    std::vector<std::int8_t> bytes;
    for (Index column = 0; column < width; ++column) {
      first + column < columns ? read(first + column, numbers.data(), tap_stride) : numbers.assign(numbers.size(), 0);
      const std::int32_t offset = -simd.left_offset * std::accumulate(numbers.begin(), numbers.end(), 0);
      std::memcpy(panel + column, &offset, word_bytes);
      if (simd.operand_bytes == 1) bytes.assign(numbers.begin(), numbers.end());
      const std::byte* from =
          bytes.empty() ? std::as_bytes(std::span(numbers)).data() : std::as_bytes(std::span(bytes)).data();
      for (Index word = 0, words = weights.depth / word_bytes; word < words; ++word) {
        std::memcpy(panel + (word + 1) * width + column, from + word * word_bytes, word_bytes);
      }
    }
  };
  const auto pack = [&](float* words) {
    parallel_for(resources.threads, divide_up(columns, simd.panel_width), [&](Index panel, int /*slot*/) {
      const Index first = panel * simd.panel_width;
      pack_panel(first, words + weights.start_of(first) / word_bytes);
    });
  };
  const std::string name =
      text("bytes {} {} {} {}", form, simd.operand_bytes, to_string(node.op), to_string(tensor.shape()));
  weights.panels = resources.weights.get(tensor.data(), name, weights.start_of(padded) / word_bytes, pack);
  return weights;
}

ByteEpilogue epilogue_of(const Routines& simd, const ir::Node& node) {
  return {.activation = find_activation(simd, node),
          .residual_type = node.input(3) ? node.input(3).element() : DataType::undefined,
          .residual_scale = static_cast<float>(node.attributes.real("residual_scale")),
          .result_type = node.type().element,
          .result_factor = static_cast<float>(1 / node.attributes.real("output_scale")),
          .stride = node.result().dim(-1).constant()};
}

BytePanelProduct panel_product(const ByteRoutines& simd, const ByteWeights& weights, const ByteEpilogue& epilogue,
                               const Arguments& arguments, Index panel) {
  const auto* packed = reinterpret_cast<const std::int8_t*>(weights.panels.get());
  const Index column = panel * simd.panel_width;
  const Index next = column + simd.panel_width;
  return {.panel = packed + weights.start_of(column),
          .upcoming = packed + weights.start_of(next < weights.columns ? next : 0),
          .columns = std::min(simd.panel_width, weights.columns - column),
          .scales = floats(arguments, 4) + column,
          .biases = floats(arguments, 2) + column,
          .residual = arguments.inputs[3],
          .result = arguments.outputs[0],
          .first = column,
          .epilogue = epilogue};
}

bool has_byte_kernel(const Routines& simd, const ir::Node& node) {
  if (simd.bytes.multiply == nullptr || node.inputs.size() != 5 || node.input(0).element() != DataType::int8)
    return false;
  if (node.op != ir::Op::MatMul && (node.op != ir::Op::Conv || node.attributes.integer("groups") > 1)) return false;
  if (!node.input(1).is(ir::Op::Constant) || !node.input(2)) return false;
  // Longer sums could overflow.
  const Index count = product(node.input(1).shape()).constant();
  return count > 0 && count / node.result().dim(-1).constant() <= 65536;
}

KernelPtr make_byte_product(const Resources& resources, const ir::Node& node, SymbolValues typical) {
  if (suits_byte_winograd(resources.simd.bytes, node, typical)) return make_byte_winograd(resources, node);
  const auto plan = [&resources, &node, weights = pack_weights(resources, node)](SymbolValues symbols) {
    return plan_byte_product(resources, node, weights, symbols);
  };
  return make_kernel("int8", plan, true);
}

}  // namespace propfan::cpu
