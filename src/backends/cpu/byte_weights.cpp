// Chooses the kernel for 8-bit weights, and packs them for it.
#include <cstring>
#include <numeric>

#include "backends/cpu/byte_product.h"

namespace propfan::cpu {
namespace {

constexpr Index word_bytes = ByteWeights::word_bytes;
using Panel = ByteWeights::Panel;
using Numbers = std::vector<std::int16_t>;

/// Where the weights of the model lie among the numbers of a packed column.
class Arrangement {
 public:
  Arrangement(const ByteProblem& problem, const ByteRoutines& simd)
      : problem_(problem), group_columns_(problem.columns / problem.groups) {
    const Index word = word_bytes / simd.weight_bytes;
    const auto cost = [&](Index groups) {
      return problem.groups / groups * round_up(groups * problem.channels, word) *
             round_up(groups * group_columns_, simd.lanes);
    };
    for (Index groups = 2; groups <= std::min(problem.groups, simd.lanes) && !problem.is_depthwise(); ++groups) {
      if (problem.groups % groups == 0 && cost(groups) <= cost(block_groups)) block_groups = groups;
    }
    if (problem.product.op == ir::Op::Conv && problem.groups == 1 &&
        problem.product.attributes.ints("dilations").back() == 1) {
      stretch_taps = problem.weights.shape().end()[-2];
    }
    stretch = round_up(block_groups * stretch_taps * problem.channels, word);
  }

  [[nodiscard]] Index count() const { return problem_.taps / stretch_taps * stretch; }

  /// Calls `visit(weight, number)` for each weight of a column, as the tensor has it.
  template <class Visit>
  void for_each(Index column, void* tensor, std::int16_t* numbers, const Visit& visit) const {
    const bool is_conv = problem_.product.op == ir::Op::Conv;
    const Index length = stretch_taps * problem_.channels;
    const Index step = is_conv ? 1 : problem_.columns;
    auto* weight = static_cast<std::uint8_t*>(tensor) + column * (is_conv ? problem_.taps * problem_.channels : 1);
    numbers += column / group_columns_ % block_groups * problem_.channels;
    for (Index tap = 0; tap < problem_.taps; tap += stretch_taps, numbers += stretch, weight += length * step) {
      for (Index at = 0; at < length; ++at) visit(weight[at * step], numbers[at]);
    }
  }

  Index block_groups = 1;
  Index stretch_taps = 1;
  Index stretch = 0;  // in numbers

 private:
  ByteProblem problem_;
  Index group_columns_;
};

Index width_of(const ByteWeights& weights, const Panel& panel) { return round_up(panel.columns, weights.simd->lanes); }

void cut_panels(ByteWeights& weights, Index columns, Index block_columns, Index block_channels) {
  for (Index block = 0; block * block_columns < columns; ++block) {
    for (Index at = 0; at < block_columns; at += weights.simd->panel_width) {
      weights.panels.push_back({block * block_columns + at, std::min(weights.simd->panel_width, block_columns - at),
                                block * block_channels});
    }
  }
}

bool can_saturate(const std::int16_t* pair) { return std::abs(pair[0] + pair[1]) > 128; }

/// Lists each panel's spills, and returns their share of all rows.
double find_spills(const Resources& resources, ByteWeights& weights, const ColumnReader& read) {
  const Index rows = weights.depth / word_bytes;
  parallel_for(resources.threads, std::ssize(weights.panels), [&](Index index, int /*slot*/) {
    Panel& panel = weights.panels[index];
    Numbers numbers(weights.depth);
    std::vector<std::uint8_t> spills(rows);
    for (Index column = 0; column < panel.columns; ++column) {
      read(panel.first_column + column, numbers.data());
      for (Index at = 0; at < weights.depth; at += 2) spills[at / word_bytes] |= can_saturate(&numbers[at]) ? 1 : 0;
    }
    for (Index row = 0; row < rows; ++row) {
      if (spills[row] != 0) panel.spills.push_back(row);
    }
  });
  Index total = 0;
  for (const Panel& panel : weights.panels) total += std::ssize(panel.spills);
  return static_cast<double>(total) / static_cast<double>(rows * std::ssize(weights.panels));
}

void pack_panel(const ByteWeights& weights, const Panel& panel, const ColumnReader& read, float* to) {
  const Index width = width_of(weights, panel);
  const Index count = weights.depth / weights.simd->weight_bytes;
  const Index rows = weights.depth / word_bytes + std::ssize(panel.spills);
  Numbers numbers(count + std::ssize(panel.spills) * word_bytes);
  std::vector<std::int8_t> bytes;
  for (Index column = 0; column < width; ++column) {
    std::ranges::fill(numbers, 0);
    std::int64_t sum = 0;
    if (column < panel.columns) {
      read(panel.first_column + column, numbers.data());
      if (!weights.zeros.empty()) sum = -count * weights.zeros[panel.first_column + column];
    }
    const auto wrapped = static_cast<std::int32_t>(std::accumulate(numbers.begin(), numbers.end(), sum));
    std::memcpy(to + column, &wrapped, word_bytes);
    for (Index extra = 0; extra < std::ssize(panel.spills) * word_bytes; extra += 2) {
      std::int16_t* pair = &numbers[panel.spills[extra / word_bytes] * word_bytes + extra % word_bytes];
      if (can_saturate(pair)) std::swap(pair[1], numbers[count + extra + 1]);
    }
    if (weights.simd->weight_bytes == 1) bytes.assign(numbers.begin(), numbers.end());
    const auto* from = bytes.empty() ? reinterpret_cast<const std::int8_t*>(numbers.data()) : bytes.data();
    for (Index row = 0; row < rows; ++row)
      std::memcpy(to + (row + 1) * width + column, from + row * word_bytes, word_bytes);
  }
}

/// What the ColumnReader gave for a column of a panel.
Numbers unpack_column(const ByteWeights& weights, const Panel& panel, const float* from, Index column) {
  const Index rows = weights.depth / word_bytes;
  Numbers numbers(weights.depth / weights.simd->weight_bytes);
  for (Index row = 0; row < rows + std::ssize(panel.spills); ++row) {
    const auto* word = reinterpret_cast<const std::int8_t*>(from + (row + 1) * width_of(weights, panel) + column);
    std::int16_t* to =
        &numbers[(row < rows ? row : panel.spills[row - rows]) * word_bytes / weights.simd->weight_bytes];
    if (weights.simd->weight_bytes == 2) {
      std::memcpy(to, word, word_bytes);
    } else {
      std::transform(word, word + word_bytes, to, to, std::plus<std::int16_t>());
    }
  }
  return numbers;
}

/// Returns the bytes of all panels.
Index place_panels(ByteWeights& weights) {
  Index size = 0;
  for (Panel& panel : weights.panels) {
    panel.start = size;
    size += width_of(weights, panel) * (weights.depth + (1 + std::ssize(panel.spills)) * word_bytes);
  }
  return size;
}

Packed pack(const Resources& resources, const ByteProblem& problem, const ByteWeights& weights, Index size,
            std::string_view form, const ColumnReader& read, Unpack unpack = {}) {
  const auto pack_all = [&](float* words) {
    parallel_for(resources.threads, std::ssize(weights.panels), [&](Index index, int /*slot*/) {
      pack_panel(weights, weights.panels[index], read, words + weights.panels[index].start / word_bytes);
    });
  };
  // Nodes that share the weights may differ in all else.
  std::string name =
      text("bytes {} {} {} {} {} {} {} {}", form, weights.simd->weight_bytes, to_string(problem.product.op),
           problem.weights.type(), to_string(problem.weights.shape()), problem.groups, weights.stretch_taps, size);
  if (problem.weight_zeros != nullptr) {
    name.append(reinterpret_cast<const char*>(problem.weight_zeros), problem.columns * word_bytes);
  }
  return resources.weights.get(problem.weights, name, size / word_bytes, pack_all, std::move(unpack));
}

/// Nothing if the kernel can saturate, and too many weights would spill for it to be the faster one.
std::optional<ByteWeights> pack_for(const Resources& resources, const ByteProblem& problem, const ByteRoutines& simd,
                                    bool has_low_codes) {
  constexpr double most_spills = 0.2;
  constexpr double few_spills = 0.03;  // which cost less than looking for excesses
  const Arrangement arrangement(problem, simd);
  ByteWeights weights{.simd = &simd,
                      .stretch_taps = arrangement.stretch_taps,
                      .stretch_bytes = arrangement.stretch * simd.weight_bytes,
                      .depth = arrangement.count() * simd.weight_bytes};
  if (problem.is_depthwise()) {
    cut_panels(weights, problem.columns, problem.columns, 0);
    for (Panel& panel : weights.panels) panel.first_channel = panel.first_column;
  } else {
    const Index groups = arrangement.block_groups;
    cut_panels(weights, problem.columns, problem.columns / problem.groups * groups, problem.channels * groups);
  }

  // A weight's bits, xored with `flip`, are 128 more than its value as an int8. Wider numbers have room to be centred.
  const int flip = problem.weights.type() == DataType::int8 ? 128 : 0;
  std::vector<std::int32_t> zeros(problem.columns);
  for (Index column = 0; problem.weight_zeros != nullptr && column < problem.columns; ++column) {
    zeros[column] = problem.weight_zeros[column] + flip - 128;
  }
  const bool centres = simd.weight_bytes == 2;
  if (!centres && std::ranges::count(zeros, 0) < problem.columns) weights.zeros = zeros;
  const auto read = [&](Index column, std::int16_t* to) {
    std::fill_n(to, arrangement.count(), centres ? 0 : zeros[column]);
    const int shift = 128 + (centres ? zeros[column] : 0);
    arrangement.for_each(column, problem.weights.data(), to, [=](std::uint8_t weight, std::int16_t& number) {
      number = static_cast<std::int16_t>((weight ^ flip) - shift);
    });
  };

  if (simd.find_excesses != nullptr) {
    const std::size_t list_bytes = weights.depth / word_bytes * Tiling::most_rows * resources.threads * sizeof(Excess);
    const bool can_cut = has_low_codes && problem.has_signed_codes && weights.zeros.empty() && problem.groups == 1 &&
                         problem.channels % word_bytes == 0 && weights.depth <= 8192 &&
                         list_bytes <= resources.workspace_bytes;
    const double spills = find_spills(resources, weights, read);
    weights.cuts_codes = can_cut && spills > few_spills;
    if (weights.cuts_codes) {
      for (Panel& panel : weights.panels) panel.spills.clear();
    } else if (spills > most_spills) {
      return std::nullopt;
    }
  }
  const Index size = place_panels(weights);
  const auto unpack = [=](const float* packed, float* source) {
    for (const Panel& panel : weights.panels) {
      for (Index at = 0; at < panel.columns; ++at) {
        Numbers numbers = unpack_column(weights, panel, packed + panel.start / word_bytes, at);
        const int shift = 128 + (centres ? zeros[panel.first_column + at] : 0);
        arrangement.for_each(panel.first_column + at, source, numbers.data(), [=](std::uint8_t& weight, int number) {
          weight = static_cast<std::uint8_t>((number + shift) ^ flip);
        });
      }
    }
  };
  weights.memory = pack(resources, problem, weights, size, "direct", read, unpack);
  return weights;
}

}  // namespace

ByteWeights pack_direct(const Resources& resources, const ByteProblem& problem, bool has_low_codes) {
  const Routines& simd = resources.simd;
  std::optional<ByteWeights> weights =
      pack_for(resources, problem, problem.is_depthwise() ? simd.depthwise_bytes : simd.narrow_bytes, has_low_codes);
  if (!weights) weights = pack_for(resources, problem, simd.bytes, false);
  PROPFAN_ASSERT(weights.has_value());
  return std::move(*weights);
}

ByteWeights pack_transformed(const Resources& resources, const ByteProblem& problem, std::string_view form, Index count,
                             const ColumnReader& read) {
  ByteWeights weights{.simd = &resources.simd.bytes, .depth = count * resources.simd.bytes.weight_bytes};
  cut_panels(weights, problem.columns, problem.columns, 0);
  const Index size = place_panels(weights);
  weights.memory = pack(resources, problem, weights, size, form, read);
  return weights;
}

}  // namespace propfan::cpu
