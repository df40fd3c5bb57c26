// Computes a strided ConvTranspose without the zeros between its inputs. Result q * stride + phase, before the crop,
// takes input q - t with tap t * stride + phase, so each phase is a small Conv. Phases with as many taps share one.
#include <algorithm>

#include "backends/cuda/passes/convs.h"
#include "passes/layout.h"
#include "passes/match.h"

namespace propfan::cuda {

using namespace ir;
using std::int64_t;

namespace {

/// Adjacent phases of one axis that have as many taps.
struct Phases {
  int64_t first = 0;
  int64_t count = 0;
  int64_t taps = 0;
};

class PhaseSplitter {
 public:
  explicit PhaseSplitter(const Convolution& transposed) : whole_(transposed), axes_(transposed.axes()) {
    const Sliding& sliding = transposed.sliding;
    for (std::size_t axis = 0; axis < axes_; ++axis) {
      const int64_t stride = sliding.strides[axis];
      first_.push_back(floor_div(sliding.before[axis], stride));
      beyond_.push_back(ceil_div(transposed.taps(axis) - stride - sliding.after[axis], stride));
    }
  }

  Expr build() {
    const Sliding& sliding = whole_.sliding;
    Dims merged = {whole_.x.dim(0)};
    Dims before(axes_ + 2);
    Dims after(axes_ + 2);
    Ints order = {0};
    for (std::size_t axis = 0; axis < axes_; ++axis) {
      const int64_t stride = sliding.strides[axis];
      order.insert(order.end(), {static_cast<int64_t>(axis + 1), static_cast<int64_t>(axes_ + axis + 2)});
      merged.push_back(positions(axis) * stride);
      before[axis + 1] = first_[axis] * stride - sliding.before[axis];
      after[axis + 1] = whole_.taps(axis) - stride - sliding.after[axis] - beyond_[axis] * stride;
    }
    order.insert(order.end(), {static_cast<int64_t>(axes_ + 1), static_cast<int64_t>(2 * axes_ + 2)});
    merged.push_back(whole_.weights.dim(0));
    return pad(reshape(transpose(all_phases({}), order), merged), before, after);
  }

 private:
  /// How many values of q reach the result.
  [[nodiscard]] Dim positions(std::size_t axis) const {
    return whole_.x.shape()[axis + 1] + beyond_[axis] - first_[axis];
  }

  /// As [N, positions…, groups, phases…, filters], with the `chosen` phases of the first axes and all of the others.
  Expr all_phases(std::vector<Phases> chosen) {
    const std::size_t axis = chosen.size();
    if (axis == axes_) return convolve(chosen);
    const int64_t stride = whole_.sliding.strides[axis];
    const int64_t taps = whole_.taps(axis) / stride;
    const int64_t longer = whole_.taps(axis) % stride;
    Exprs parts;
    chosen.emplace_back();
    for (const Phases& phases : {Phases{0, longer, taps + 1}, Phases{longer, stride - longer, taps}}) {
      chosen.back() = phases;
      if (phases.count > 0) parts.push_back(all_phases(chosen));
    }
    return concat(parts, static_cast<int64_t>(axes_ + axis + 2));
  }

  Expr convolve(const std::vector<Phases>& chosen) {
    Dims shape = {whole_.x.dim(0)};
    for (std::size_t axis = 0; axis < axes_; ++axis) shape.push_back(positions(axis));
    shape.emplace_back(whole_.groups);
    for (const Phases& phases : chosen) shape.emplace_back(phases.count);
    shape.emplace_back(whole_.filters());
    if (std::ranges::count(chosen, 0, &Phases::taps) > 0) {
      return passes::filled(whole_.x.graph(), whole_.x.element(), shape, 0);
    }
    Convolution conv = whole_;
    conv.weights = weights_of(chosen);
    conv.sliding.strides.assign(axes_, 1);
    Dims crop_before(axes_ + 2);
    Dims crop_after(axes_ + 2);
    for (std::size_t axis = 0; axis < axes_; ++axis) {
      const Dim before = chosen[axis].taps - 1 - first_[axis];
      conv.sliding.before[axis] = max(before, 0);
      conv.sliding.after[axis] = max(beyond_[axis], 0);
      crop_before[axis + 1] = min(before, 0);
      crop_after[axis + 1] = min(beyond_[axis], 0);
    }
    return reshape(pad(build_conv(conv), crop_before, crop_after), shape);
  }

  /// As [groups * phases… * filters, taps…, channels], with the taps reversed.
  [[nodiscard]] Expr weights_of(const std::vector<Phases>& chosen) const {
    Expr weights = whole_.weights;
    Dims split = {whole_.groups, whole_.filters()};
    Dims merged = {weights.dim(0)};
    Ints order = {0, 1};
    for (std::size_t axis = 0; axis < axes_; ++axis) {
      const auto [first, count, taps] = chosen[axis];
      std::vector<int64_t> wanted;
      for (int64_t phase = first; phase < first + count; ++phase) {
        for (int64_t tap = taps; tap-- > 0;) wanted.push_back(tap * whole_.sliding.strides[axis] + phase);
      }
      weights = gather(weights, dims_tensor(weights.graph(), to_dims(wanted)), static_cast<int64_t>(axis + 1));
      order.insert(order.begin() + static_cast<int>(axis + 1), std::ssize(split));
      order.push_back(std::ssize(split) + 1);
      split.insert(split.end(), {count, taps});
      merged[0] = merged[0] * count;
      merged.emplace_back(taps);
    }
    order.push_back(std::ssize(split));
    split.push_back(weights.dim(-1));
    merged.push_back(weights.dim(-1));
    return reshape(transpose(reshape(weights, split), order), merged);
  }

  const Convolution& whole_;
  std::size_t axes_;
  Dims first_;   // the first q that reaches the result
  Dims beyond_;  // how far the last one lies past the last input
};

/// Of a tensor that movement nodes repeat along its spatial axes: the small one, and how often on each axis.
std::optional<std::pair<Expr, Ints>> upsampled_from(Expr x) {
  const std::optional<passes::Origin> origin = passes::origin_of(x, true);
  if (!origin) return std::nullopt;
  const auto& [source, layout] = *origin;
  Dims shape;
  Dims strides;
  Ints factors(x.shape().size() - 2, 1);
  for (std::size_t axis = 0; axis < x.shape().size(); ++axis) {
    passes::Layout::Runs runs = layout.axes()[axis];
    const bool is_spatial = axis > 0 && axis <= factors.size();
    if (is_spatial && !runs.empty() && runs.back().stride == 0 && runs.back().size.is_constant()) {
      factors[axis - 1] = runs.back().size.constant();
      runs.pop_back();
    }
    if (runs.size() > 1) return std::nullopt;
    shape.push_back(runs.empty() ? 1 : runs[0].size);
    strides.push_back(runs.empty() ? 0 : runs[0].stride);
  }
  const std::optional<Ints> order = passes::memory_order(shape, strides);
  if (!order || product(shape) != product(source.shape()) || element_count(factors) <= 1) return std::nullopt;
  return std::pair(transpose(reshape(source, passes::permuted(shape, *order)), passes::inverse(*order)), factors);
}

}  // namespace

Expr split_phases(const Convolution& transposed) {
  const Sliding& sliding = transposed.sliding;
  const Ints ones(transposed.axes(), 1);
  if (sliding.dilations != ones || !is_static(sliding.before) || !is_static(sliding.after)) return {};
  // With one channel in a group, the plain decomposition is depthwise, which is faster for all its zeros.
  if (transposed.groups > 1 && transposed.channels() == 1) return {};
  return PhaseSplitter(transposed).build();
}

Expr fold_upsampling(const Convolution& conv) {
  // With fewer channels, the pass that interleaves the phases costs more than the products that are saved.
  constexpr int64_t least_channels = 32;
  const Ints ones(conv.axes(), 1);
  const Tensor* numbers = passes::tensor_of(conv.weights);
  if (!numbers || conv.sliding.strides != ones || conv.channels() < least_channels) return {};
  const auto upsampled = upsampled_from(conv.x);
  if (!upsampled) return {};
  const auto& [small, factors] = *upsampled;
  for (std::size_t axis = 0; axis < conv.axes(); ++axis) {
    if (factors[axis] > 1 && (conv.taps(axis) == 1 || factors[axis] > conv.taps(axis) + 1)) return {};
  }
  // The sums must fit float16.
  if (passes::largest_finite(*numbers) * static_cast<double>(element_count(factors)) > 65504) return {};

  Convolution transposed = conv;
  transposed.x = small;
  transposed.sliding.strides = factors;
  for (std::size_t axis = 0; axis < conv.axes(); ++axis) {
    const Expr reversed = reverse(transposed.weights, static_cast<int64_t>(axis + 1));
    Dims before(conv.axes() + 2);
    Dims after(conv.axes() + 2);
    for (int64_t shift = 0; shift < factors[axis]; ++shift) {
      before[axis + 1] = shift;
      after[axis + 1] = factors[axis] - 1 - shift;
      const Expr shifted = pad(reversed, before, after);
      transposed.weights = shift == 0 ? shifted : transposed.weights + shifted;
    }
    transposed.sliding.before[axis] = conv.taps(axis) - 1 - conv.sliding.before[axis];
    transposed.sliding.after[axis] = conv.taps(axis) - 1 - conv.sliding.after[axis];
  }
  return split_phases(transposed);
}

}  // namespace propfan::cuda
