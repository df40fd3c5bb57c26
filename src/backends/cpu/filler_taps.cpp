// The Conv that stands for a strided ConvTranspose has a first tap of zeros in the phases that are a tap short. Those
// make NaN of an infinity or a NaN that the phase must not see, so such results are computed again without them.
#include <cmath>

#include "backends/cpu/conv.h"

namespace propfan::cpu {
namespace {

class MendingLaunch final : public runtime::Launch {
 public:
  MendingLaunch(const Resources& resources, const ir::Node& node, SymbolValues symbols, LaunchPtr launch)
      : simd_(resources.simd),
        launch_(std::move(launch)),
        geometry_(node, symbols),
        phases_(node.attributes.ints("phases")),
        full_phases_(node.attributes.ints("full_phases")),
        depth_(node.input(1).dim(-1).evaluate(symbols)),
        group_outputs_(geometry_.output_channels / node.attributes.integer("groups")),
        inputs_(resources, element_count(shape_of(node.input(0), symbols)), 0.05),
        pixels_(resources, geometry_.batch * element_count(geometry_.output),
                static_cast<double>(geometry_.output_channels)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return launch_->workspace_bytes(); }

  void run(runtime::Queue& queue, const Arguments& arguments) const override {
    launch_->run(queue, arguments);
    std::atomic<bool> is_finite = true;
    inputs_.run([&](Index begin, Index end, int /*slot*/) {
      if (!std::isfinite(simd_.energy(floats(arguments, 0) + begin, end - begin))) is_finite = false;
    });
    if (is_finite) return;
    pixels_.run([&](Index begin, Index end, int /*slot*/) {
      for (Index pixel = begin; pixel < end; ++pixel) {
        float* results = result_floats(arguments) + pixel * geometry_.output_channels;
        for (Index channel = 0; channel < geometry_.output_channels; ++channel) {
          if (std::isnan(results[channel])) results[channel] = sum_real_taps(arguments, pixel, channel);
        }
      }
    });
  }

 private:
  /// Where a tap of one result reads the input, in pixels; negative for a filler or for padding.
  [[nodiscard]] Index source_of(Index pixel, Index channel, Index tap) const {
    Index phase = channel % group_outputs_ / (group_outputs_ / element_count(phases_));
    Index source = 0;
    Index stride = 1;
    for (std::size_t axis = phases_.size(); axis-- > 0;) {
      const Index offset = tap % geometry_.kernel[axis];
      const Index position = pixel % geometry_.output[axis] + offset - geometry_.before[axis];
      const bool is_filler = offset == 0 && phase % phases_[axis] >= full_phases_[axis];
      if (is_filler || position < 0 || position >= geometry_.input[axis]) return -1;
      source += position * stride;
      stride *= geometry_.input[axis];
      tap /= geometry_.kernel[axis];
      pixel /= geometry_.output[axis];
      phase /= phases_[axis];
    }
    return pixel * stride + source;
  }

  [[nodiscard]] float sum_real_taps(const Arguments& arguments, Index pixel, Index channel) const {
    const Index taps = element_count(geometry_.kernel);
    float sum = 0;
    for (Index tap = 0; tap < taps; ++tap) {
      const Index source = source_of(pixel, channel, tap);
      if (source < 0) continue;
      const float* x = floats(arguments, 0) + source * geometry_.input_channels + channel / group_outputs_ * depth_;
      const float* weights = floats(arguments, 1) + (channel * taps + tap) * depth_;
      for (Index i = 0; i < depth_; ++i) {
        sum += x[i] * weights[i];
        if (std::isnan(sum)) return sum;
      }
    }
    return sum;
  }

  const Routines& simd_;
  LaunchPtr launch_;
  Geometry geometry_;
  Shape phases_;
  Shape full_phases_;
  Index depth_;
  Index group_outputs_;
  Split inputs_;
  Split pixels_;
};

}  // namespace

bool has_filler_taps(const ir::Node& node) { return node.attributes.has("full_phases"); }

KernelPtr skip_filler_taps(const Resources& resources, const ir::Node& node, KernelPtr kernel) {
  const std::shared_ptr<const runtime::Kernel> inner = std::move(kernel);
  return make_kernel(inner->tactic(), [&resources, &node, inner](SymbolValues symbols) -> LaunchPtr {
    return std::make_unique<MendingLaunch>(resources, node, symbols, inner->plan(symbols));
  });
}

}  // namespace propfan::cpu
