// The 8-bit MatMul and Conv, with exact sums. The left operand is read in place if the kernel takes its type and needs
// no padding, and else from a copy.
#include "backends/cpu/byte_product.h"

#include "backends/cpu/codes.h"
#include "backends/cpu/conv.h"
#include "ir/scalar_ops.h"

namespace propfan::cpu {
namespace {

using ir::ProductInput;

constexpr Index word_bytes = ByteWeights::word_bytes;
/// A kernel reads whole words or vectors, whose surplus meets zeros or is not stored. A copy has room for that.
constexpr Index slack_bytes = 64;

/// What a thread knows of the rows that it took last. It takes the same rows through many panels.
struct alignas(64) Survey {
  Index first_row;
  Index first_channel;
  Index excess_count;  // they follow it in memory
  std::array<std::int32_t, Tiling::most_rows> row_sums;
};

/// The left operand, and its rows and runs in bytes of the prepared copy.
struct Left {
  Padding padding;
  Windows windows;
};

Left lay_out(const ByteProblem& problem, const ByteWeights& weights, SymbolValues symbols) {
  const Index size = weights.simd->left_bytes;
  if (problem.product.op == ir::Op::MatMul) {
    const Index count = element_count(shape_of(problem.product.input(0), symbols));
    return {Padding({count}, {0}, {0}, 1),
            {{{count / problem.channels, problem.channels * size}}, {{0, weights.stretch_bytes}}}};
  }
  Geometry geometry(problem.product, symbols);
  Left left{geometry.padding(1), {}};
  geometry.input_channels *= size;
  geometry.kernel.back() /= weights.stretch_taps;
  // Runs of no length are never joined, as the taps of a depthwise kernel must not be.
  left.windows = geometry.windows(0);
  for (Run& run : left.windows.runs) run.length = weights.stretch_bytes;
  return left;
}

bool reads_beyond(const ByteProblem& problem, const ByteWeights& weights) {
  if (problem.is_depthwise()) return problem.columns % weights.simd->lanes != 0;
  const Index end = weights.panels.back().first_channel + weights.stretch_bytes / weights.simd->left_bytes;
  return end > weights.stretch_taps * problem.groups * problem.channels;
}

/// For each panel with spills, the runs and then one for each of those.
std::vector<std::vector<Run>> add_spills(const ByteWeights& weights, const std::vector<Run>& runs) {
  std::vector<std::vector<Run>> by_panel;
  for (const ByteWeights::Panel& panel : weights.panels) {
    std::vector<Run>& own = by_panel.emplace_back(panel.spills.empty() ? std::vector<Run>() : runs);
    for (const Index row : panel.spills) {
      const Index at = row * word_bytes;
      own.push_back({runs[at / weights.stretch_bytes].offset + at % weights.stretch_bytes, word_bytes});
    }
  }
  return by_panel;
}

class ByteLaunch final : public runtime::Launch {
 public:
  ByteLaunch(const Resources& resources, const ByteProblem& problem, const ByteWeights& weights, Left left)
      : resources_(resources),
        problem_(problem),
        weights_(weights),
        simd_(*weights.simd),
        padding_(std::move(left.padding)),
        runs_(std::move(left.windows.runs)),
        spilled_runs_(add_spills(weights, runs_)),
        tiling_(resources.threads_for(static_cast<double>(count_of(left.windows.rows) + 4) *
                                      static_cast<double>((weights.depth + 64) * problem.columns) / 400),
                1, left.windows.rows, std::ssize(weights.panels)),
        left_count_(element_count(padding_.padded_shape())),
        converts_(problem.has_signed_codes || simd_.left_bytes > 1),
        pads_(!padding_.is_copy() || (reads_beyond(problem, weights) && !converts_)),
        padded_at_(converts_ ? round_up(left_count_ * simd_.left_bytes + slack_bytes, 64) : 0),
        surveys_at_(padded_at_ + (pads_ ? round_up(left_count_ + slack_bytes, 64) : 0)) {
    const Index words = std::min(count_of(left.windows.rows), Tiling::most_rows) * weights.depth / word_bytes;
    if (weights.cuts_codes || !weights.zeros.empty()) survey_bytes_ = sizeof(Survey);
    if (weights.cuts_codes) survey_bytes_ += round_up(words * Index{sizeof(Excess)}, 64);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return surveys_at_ + tiling_.threads() * survey_bytes_; }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    auto* workspace = static_cast<std::uint8_t*>(arguments.workspace);
    const std::uint8_t zero = problem_.zero ? *static_cast<const std::uint8_t*>(arguments.inputs[*problem_.zero]) : 0;
    auto* source = pads_ ? workspace + padded_at_ : static_cast<std::uint8_t*>(arguments.inputs[0]);
    if (pads_) padding_.run(resources_, arguments.inputs[0], &zero, source);
    const std::uint8_t* left = converts_ ? workspace : source;
    int left_zero = zero;
    if (problem_.has_signed_codes) left_zero = (zero ^ 128) - (simd_.left_bytes == 1 ? 0 : 128);
    if (weights_.cuts_codes) {
      Split(resources_, left_count_ / word_bytes, 0.1).run([&](Index begin, Index end, int /*slot*/) {
        simd_.cut_left(source + (begin * word_bytes), workspace + (begin * word_bytes), (end - begin) * word_bytes);
      });
    } else if (converts_) {
      Split(resources_, left_count_, 0.02).run([&](Index begin, Index end, int /*slot*/) {
        simd_.prepare_left(source + begin, problem_.has_signed_codes, workspace + begin * simd_.left_bytes,
                           end - begin);
      });
    }

    const auto survey_of = [&](int slot) {
      return reinterpret_cast<Survey*>(workspace + surveys_at_ + slot * survey_bytes_);
    };
    for (int slot = 0; survey_bytes_ > 0 && slot < tiling_.threads(); ++slot) survey_of(slot)->first_row = -1;
    tiling_.run([&](const Tiling::Task& task, int slot) {
      std::array<const std::uint8_t*, Tiling::most_rows> rows;
      const ByteWeights::Panel& panel = weights_.panels[task.panel];
      BytePanelProduct product = panel_product(problem_, weights_, arguments, task.panel);
      product.rows = tiling_.find_rows(task, left + panel.first_channel * simd_.left_bytes, rows);
      if (survey_bytes_ > 0) consult(*survey_of(slot), task, source, product);
      product.runs = panel.spills.empty() ? runs_ : spilled_runs_[task.panel];
      product.left_zero = left_zero;
      product.first += task.first_row * problem_.columns;
      simd_.multiply(product);
    });
  }

 private:
  void consult(Survey& survey, const Tiling::Task& task, const std::uint8_t* source, BytePanelProduct& product) const {
    auto* excesses = reinterpret_cast<Excess*>(&survey + 1);
    const Index first_channel = weights_.panels[task.panel].first_channel;
    if (survey.first_row != task.first_row || survey.first_channel != first_channel) {
      survey.first_row = task.first_row;
      survey.first_channel = first_channel;
      std::array<const std::uint8_t*, Tiling::most_rows> uncut;
      survey.excess_count =
          weights_.cuts_codes ? simd_.find_excesses(tiling_.find_rows(task, source, uncut), runs_, excesses) : 0;
      if (product.weight_zeros != nullptr) simd_.sum_rows(product.rows, runs_, survey.row_sums.data());
    }
    product.excesses = std::span(excesses, survey.excess_count);
    product.row_sums = survey.row_sums.data();
  }

  const Resources& resources_;
  const ByteProblem& problem_;
  const ByteWeights& weights_;
  const ByteRoutines& simd_;
  Padding padding_;
  std::vector<Run> runs_;
  std::vector<std::vector<Run>> spilled_runs_;
  Tiling tiling_;
  Index left_count_;
  bool converts_;
  bool pads_;
  // The workspace holds the converted operand, the padded one, and a Survey with its excesses for each thread.
  Index padded_at_;
  Index surveys_at_;
  Index survey_bytes_ = 0;
};

/// Null if the node has no such input.
template <class T>
const T* input_from(const Arguments& arguments, std::optional<std::size_t> index, Index first) {
  return index ? static_cast<const T*>(arguments.inputs[*index]) + first : nullptr;
}

}  // namespace

ByteProblem::ByteProblem(const Routines& simd, const ir::Node& node)
    : product(*core_of(node)),
      weights(node.input(1)->attributes.tensor("value")),
      has_signed_codes(node.input(0).element() == DataType::int8),
      columns(node.result().dim(-1).constant()),
      groups(product.op == ir::Op::Conv ? product.attributes.integer("groups") : 1),
      channels(product.op == ir::Op::Conv ? weights.shape().back() : weights.shape().front()),
      taps(weights.size() / columns / channels),
      epilogue{.activation = find_activation(simd, node), .result_type = node.type().element, .stride = columns} {
  const ir::ProductTerms terms = terms_of(node);
  if (terms.zero) {
    zero = ProductInput::zero;
    weight_zeros = terms.weight_zeros->attributes.tensor("value").data<std::int32_t>();
  }
  if (terms.offsets) offsets = ProductInput::offsets;
  if (terms.scale) scale = ProductInput::scale;
  if (terms.bias) bias = ProductInput::bias;
  if (terms.residual) {
    residual = ProductInput::residual;
    epilogue.residual_type = terms.residual.element();
  }
  epilogue.code_scale = terms.code_scale;
  epilogue.code_shift = terms.code_shift;
  epilogue.residual_scale = terms.residual_scale;
  epilogue.result_factor = terms.result_factor;
  epilogue.result_zero = terms.result_zero;
}

BytePanelProduct panel_product(const ByteProblem& problem, const ByteWeights& weights, const Arguments& arguments,
                               Index panel) {
  const auto* packed = reinterpret_cast<const std::int8_t*>(weights.memory.get());
  const Index column = weights.panels[panel].first_column;
  return {.panel = packed + weights.panels[panel].start,
          .upcoming = packed + weights.panels[panel + 1 < std::ssize(weights.panels) ? panel + 1 : 0].start,
          .columns = weights.panels[panel].columns,
          .weight_zeros = weights.zeros.empty() ? nullptr : &weights.zeros[column],
          .offsets = input_from<std::int32_t>(arguments, problem.offsets, column),
          .scales = input_from<float>(arguments, problem.scale, column),
          .biases = input_from<float>(arguments, problem.bias, column),
          .residual = input_from<std::byte>(arguments, problem.residual, 0),
          .result = arguments.outputs[0],
          .first = column,
          .epilogue = problem.epilogue};
}

bool has_byte_kernel(const Routines& simd, const ir::Node& node) {
  if (simd.bytes.multiply == nullptr) return false;
  if (is_integer_product(node)) return true;
  if (!is_8_bit_product(node) || node.input(0).element() != DataType::int8) return false;
  const ir::ProductTerms terms = terms_of(node);
  if (!node.input(1).is(ir::Op::Constant) || !terms.bias) return false;
  // A function of codes alone is quicker from a table.
  if (terms.code_scale != 0 && !terms.residual && terms.activation.value_or(ir::Scalar::relu) != ir::Scalar::relu)
    return false;
  // Longer sums could overflow, which those of an integer product are meant to do.
  const Index count = product(node.input(1).shape()).constant();
  return count > 0 && count / node.result().dim(-1).constant() <= 65536;
}

bool pools_bytes(const ir::Node& node) {
  return node.op == ir::Op::Window && is_byte(node.type().element) && node.attributes.text("op") == "max";
}

KernelPtr make_byte_product(const Resources& resources, const ir::Node& node, SymbolValues typical) {
  if (suits_byte_winograd(resources.simd.bytes, node, typical)) return make_byte_winograd(resources, node);
  const ByteProblem problem(resources.simd, node);
  const auto plan = [&resources, problem,
                     weights = pack_direct(resources, problem, node.attributes.has("starts_at_zero"))](
                        SymbolValues symbols) -> LaunchPtr {
    return std::make_unique<ByteLaunch>(resources, problem, weights, lay_out(problem, weights, symbols));
  };
  return make_kernel(problem.is_depthwise() ? "int8 depthwise" : "int8", plan, true);
}

}  // namespace propfan::cpu
