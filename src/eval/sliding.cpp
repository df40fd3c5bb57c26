// Pooling and convolutions: the primitives in which a window slides over the spatial axes of channels-last tensors.
#include <algorithm>

#include "eval/copy.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

Shape spatial(const Shape& shape) { return {shape.begin() + 1, shape.end() - 1}; }

/// Calls `visit(window, tap, pixel)` for each tap of each window that falls on a pixel of `image` rather than on
/// padding, and `finish(window)` after the last. All three are flat indices; windows and pixels count through the batch
/// too.
template <class Visit, class Finish>
void slide(const Call& call, const Shape& windows, const Shape& kernel, const Shape& image, const Visit& visit,
           const Finish& finish) {
  const ir::Ints& strides = call.attributes().ints("strides");
  const ir::Ints& dilations = call.attributes().ints("dilations");
  const Shape before = call.numbers("before");
  const Shape positions(windows.begin(), windows.end() - 1);
  const std::int64_t window_count = element_count(positions);
  const std::size_t axes = kernel.size();
  Shape position(positions.size(), 0);
  // On each axis: the first tap that falls on a pixel, that pixel, and how many do. A window can be mostly padding.
  Shape first_tap = kernel, first_pixel = kernel, count = kernel;
  Shape offset(axes, 0);
  for (std::int64_t window = 0; window < window_count; ++window, advance(position, positions)) {
    for (std::size_t axis = 0; axis < axes; ++axis) {
      const std::int64_t start = scalar::sub(scalar::mul(position[axis + 1], strides[axis]), before[axis]);
      const auto taps_before = [&](std::int64_t place) {
        return place <= start ? 0 : std::min((place - start - 1) / dilations[axis] + 1, kernel[axis]);
      };
      first_tap[axis] = taps_before(0);
      first_pixel[axis] = start + first_tap[axis] * dilations[axis];
      count[axis] = taps_before(image[axis + 1]) - first_tap[axis];
    }
    for (bool more = std::ranges::count(count, 0) == 0; more; more = advance(offset, count)) {
      std::int64_t tap = 0;  // may wrap in a pool, which has no use for it
      std::int64_t pixel = position[0];
      for (std::size_t axis = 0; axis < axes; ++axis) {
        tap = scalar::add(scalar::mul(tap, kernel[axis]), first_tap[axis] + offset[axis]);
        pixel = pixel * image[axis + 1] + first_pixel[axis] + offset[axis] * dilations[axis];
      }
      visit(window, tap, pixel);
    }
    finish(window);
  }
}

/// The operands of a Conv or ConvTranspose, and its sums.
template <class T>
class Convolution {
 public:
  explicit Convolution(const Call& call)
      : sums(element_count(call.output_shape())),
        kernel(spatial(call.input_shape(1))),
        groups_(call.attributes().integer("groups")),
        inputs_(call.input_shape(1).back()),
        outputs_(call.output_shape().back() / groups_),
        x_(load<T>(call, 0)),
        weights_(element_count(call.input_shape(1))) {
    const Shape shape{groups_, outputs_, element_count(kernel), inputs_};
    copy_transposed(type_of<T>, shape, {2, 0, 3, 1}, load<T>(call, 1).data(), weights_.data());
    pairs_.resize(shape[2]);
  }

  /// Notes that an input pixel times a tap's weights adds to an output pixel.
  void connect(std::int64_t input, std::int64_t tap, std::int64_t output) {
    // Pixels are taken in batches, so that each pass over the weights serves many.
    constexpr std::size_t batch = 64;
    pairs_[tap].emplace_back(input, output);
    if (pairs_[tap].size() == batch) flush(tap);
  }

  void flush() {
    for (std::int64_t tap = 0; tap < std::ssize(pairs_); ++tap) flush(tap);
  }

  std::vector<T> sums;
  Shape kernel;

 private:
  void flush(std::int64_t tap) {
    const auto& pairs = pairs_[tap];
    if (pairs.empty()) return;
    const std::int64_t count = std::ssize(pairs), depth = groups_ * inputs_, width = groups_ * outputs_;
    std::vector<T> pixels(count * depth);
    std::vector<T> products(count * width);
    for (std::int64_t row = 0; row < count; ++row) {
      std::copy_n(x_.data() + pairs[row].first * depth, depth, pixels.data() + row * depth);
    }
    for (std::int64_t group = 0; group < groups_; ++group) {
      const T* weights = weights_.data() + (tap * groups_ + group) * inputs_ * outputs_;
      add_product<T>({pixels.data() + group * inputs_, depth}, {weights, outputs_},
                     {products.data() + group * outputs_, width}, count, outputs_, inputs_);
    }
    for (std::int64_t row = 0; row < count; ++row) {
      T* total = &sums[pairs[row].second * width];
      apply(ir::Scalar::add, total, &products[row * width], total, width);
    }
    pairs_[tap].clear();
  }

  std::int64_t groups_;
  std::int64_t inputs_;   // channels in each group
  std::int64_t outputs_;  // likewise
  std::vector<T> x_;
  std::vector<T> weights_;                                                 // [tap, group, input, output]
  std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>> pairs_;  // by tap: input and output pixels
};

void convolve(const Call& call, bool transposed) {
  const Shape windows = transposed ? call.input_shape(0) : call.output_shape();
  const Shape image = transposed ? call.output_shape() : call.input_shape(0);
  with_wide_type(call.output_type(), [&]<class T>(T) {
    Convolution<T> convolution(call);
    const auto visit = [&](std::int64_t window, std::int64_t tap, std::int64_t pixel) {
      convolution.connect(transposed ? window : pixel, tap, transposed ? pixel : window);
    };
    slide(call, windows, convolution.kernel, image, visit, [](std::int64_t) {});
    convolution.flush();
    store(call, convolution.sums);
  });
}

}  // namespace

void window(const Call& call) {
  const Shape shape = call.output_shape();
  const std::int64_t channels = shape.back();
  with_wide_type(call.output_type(), [&]<class T>(T) {
    const Combiner<T> combiner(call);
    const std::vector<T> x = load<T>(call, 0);
    std::vector<T> result(element_count(shape), combiner.identity);
    std::int64_t count = 0;
    const auto visit = [&](std::int64_t window, std::int64_t /*tap*/, std::int64_t pixel) {
      T* totals = &result[window * channels];
      std::transform(totals, totals + channels, &x[pixel * channels], totals, combiner.combine);
      ++count;
    };
    const auto finish = [&](std::int64_t window) {
      for (T& total : std::span(result).subspan(window * channels, channels)) total = combiner.finish(total, count);
      count = 0;
    };
    slide(call, shape, call.attributes().ints("kernel"), call.input_shape(0), visit, finish);
    store(call, result);
  });
}

void conv(const Call& call) { convolve(call, false); }

void conv_transpose(const Call& call) { convolve(call, true); }

}  // namespace propfan::eval
