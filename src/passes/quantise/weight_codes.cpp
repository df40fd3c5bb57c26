// Chooses scales for weights, and rounds them.
#include "passes/quantise/weight_codes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/types.h"
#include "passes/match.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// A float32 copy of a product's weights with one row for each output channel.
class Channels {
 public:
  explicit Channels(const Node& product) : Channels(*tensor_of(product.input(1)), product.op == Op::MatMul) {}
  Channels(const Tensor& weights, bool channels_last)
      : source_(weights),
        count_(channels_last ? weights.shape().back() : weights.shape().front()),
        depth_(source_.size() / count_),
        is_transposed_(channels_last),
        numbers_(source_.size()) {
    convert(source_.data(), source_.type(), numbers_.data(), DataType::float32, source_.size());
    if (is_transposed_) transpose(depth_, count_);
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  std::span<float> operator[](std::int64_t channel) { return std::span(numbers_).subspan(channel * depth_, depth_); }

  [[nodiscard]] bool is_finite() const {
    return std::ranges::all_of(numbers_, [](float number) { return std::isfinite(number); });
  }

  /// Uses up the copy.
  WeightCodes round(DataType type, std::vector<double> scales) && {
    for (std::int64_t channel = 0; channel < count_; ++channel) {
      const auto scale = static_cast<float>(scales[channel]);
      scales[channel] = scale;
      for (float& number : (*this)[channel]) {
        number = is_integer(type) ? std::clamp(std::rint(number / scale), -128.0F, 127.0F) : number / scale;
      }
    }
    if (is_transposed_) transpose(count_, depth_);
    Tensor codes(type, source_.shape());
    convert(numbers_.data(), DataType::float32, codes.data(), type, codes.size());
    return {std::move(codes), std::move(scales)};
  }

 private:
  void transpose(std::int64_t rows, std::int64_t columns) {
    constexpr std::int64_t band = 16;  // rows whose elements make one cache line of the result
    std::vector<float> result(numbers_.size());
    for (std::int64_t top = 0; top < rows; top += band) {
      for (std::int64_t column = 0; column < columns; ++column) {
        for (std::int64_t row = top; row < std::min(top + band, rows); ++row) {
          result[column * rows + row] = numbers_[row * columns + column];
        }
      }
    }
    numbers_ = std::move(result);
  }

  const Tensor& source_;
  std::int64_t count_;
  std::int64_t depth_;
  bool is_transposed_;
  std::vector<float> numbers_;
};

float largest_of(std::span<const float> numbers) {
  float largest = 0;
  for (const float number : numbers) largest = std::max(largest, std::abs(number));
  return largest;
}

/// A channel of zeros can have any scale, and a small one keeps it out of the way.
double scale_for(double largest, double code) {
  return std::max<double>(largest / code, std::numeric_limits<float>::min());
}

/// A channel that was quiet in the samples need not stay so: all but the largest tenth count as equally large.
std::vector<float> with_headroom(std::span<const float> measured) {
  std::vector<float> channels(measured.begin(), measured.end());
  const auto usual = channels.begin() + (std::ssize(channels) - 1) * 9 / 10;
  std::ranges::nth_element(channels, usual);
  const float least = std::max(*usual, largest_of(measured) / 256);
  std::ranges::transform(measured, channels.begin(), [&](float channel) { return std::max(channel, least); });
  return channels;
}

/// Up to a constant factor, with each operand's typical size taken to be a quarter of its largest.
double rounding_variance(Channels& weights, std::span<const float> measured, std::span<const float> channels,
                         std::span<const double> factors) {
  double operand_step = 0;
  double operand_energy = 0;
  for (std::size_t k = 0; k < channels.size(); ++k) {
    operand_step = std::max(operand_step, channels[k] / factors[k]);
    operand_energy += std::pow(measured[k] / factors[k] / 4, 2);
  }
  double variance = 0;
  for (std::int64_t channel = 0; channel < weights.count(); ++channel) {
    const std::span<const float> row = weights[channel];
    double step = 0;
    double energy = 0;
    for (std::size_t k = 0; k < row.size(); ++k) {
      const double weight = std::abs(row[k] * factors[k]);
      step = std::max(step, weight);
      energy += weight * weight;
    }
    variance += operand_step * operand_step * energy + step * step * operand_energy;
  }
  return variance;
}

}  // namespace

Expr WeightCodes::decoded(Graph& graph, const Node& product) const {
  const Expr factors = constant(graph, make_tensor(DataType::float32, channel_shape(product), scales));
  return decode(constant(graph, codes), factors, product.type().element);
}

std::optional<WeightCodes> quantise_weights(const Tensor& tensor, bool channels_last, DataType type,
                                            std::span<const double> factors) {
  Channels weights(tensor, channels_last);
  std::vector<double> scales;
  for (std::int64_t channel = 0; channel < weights.count(); ++channel) {
    const std::span<float> row = weights[channel];
    for (std::size_t k = 0; k < factors.size(); ++k) row[k] *= static_cast<float>(factors[k]);
    scales.push_back(scale_for(largest_of(row), largest_code(type)));
  }
  if (!weights.is_finite()) return std::nullopt;
  return std::move(weights).round(type, std::move(scales));
}

std::optional<SmoothQuant> find_smooth_quant(const Node& product, std::span<const float> measured, double least_gain) {
  if (largest_of(measured) == 0) return std::nullopt;
  const std::vector<float> channels = with_headroom(measured);
  Channels weights(product);
  std::vector<double> rows(channels.size(), std::numeric_limits<float>::min());
  for (std::int64_t channel = 0; channel < weights.count(); ++channel) {
    for (std::size_t k = 0; k < rows.size(); ++k) rows[k] = std::max<double>(rows[k], std::abs(weights[channel][k]));
  }
  const double least_row = std::ranges::max(rows) / 256;

  std::vector<double> factors(channels.size(), 1);
  SmoothQuant best;
  double to_beat = rounding_variance(weights, measured, channels, factors) / least_gain;
  for (const double share : {0.5, 0.75}) {
    for (std::size_t k = 0; k < factors.size(); ++k) {
      factors[k] = std::pow(channels[k], share) / std::pow(std::max(rows[k], least_row), 1 - share);
    }
    if (const double variance = rounding_variance(weights, measured, channels, factors); variance < to_beat) {
      to_beat = variance;
      best.factors = factors;
    }
  }
  if (best.factors.empty()) return std::nullopt;
  // With the largest at 1, no weight grows.
  const double top = std::ranges::max(best.factors);
  for (std::size_t k = 0; k < channels.size(); ++k) {
    best.factors[k] /= top;
    best.range = std::max(best.range, channels[k] / best.factors[k]);
  }
  return best;
}

}  // namespace propfan::passes
