// Each image is cut into parts by its size alone, and their sums are added in order, so threads change no bit. The sums
// are doubles, and of differences from a number of the same group, so a large mean costs no accuracy.
#include "backends/cpu/moments.h"

#include <cmath>

#include "backends/cpu/simd/moments.h"
#include "ir/body.h"
#include "ir/build.h"
#include "ir/rewrite.h"
#include "passes/recognise/norms_over_space.h"

namespace propfan::cpu {

using namespace ir;

namespace {

Expr moments_of(const Node& norm, Expr operand) {
  BodyBuilder body(operand.graph());
  const Dims& shape = operand.shape();
  const Index groups = norm.attributes.integer("groups");
  const Dim members = floor_div(shape[2], groups);
  const Expr x = reshape(body.take(operand), {shape[0], shape[1], groups, members});
  const Expr plain_mean = reduce(x, {1, 3}, "mean");
  const Expr mean = norm.attributes.flag("centre") ? plain_mean : scalar_like(plain_mean, 0);
  const Expr factor =
      map(Scalar::rsqrt, reduce((x - mean) * (x - mean), {1, 3}, "mean") + norm.attributes.real("epsilon"));
  const auto by_channel = [&](Expr of_group) {
    const Dim copies = groups == 1 ? 1 : members;
    return reshape(broadcast_to(of_group, {shape[0], 1, groups, copies}), {1, shape[0], 1, copies * groups});
  };
  Attributes attributes = norm.attributes;
  return body
      .finish(Op::Fused, attributes.set_text("form", "moments"), {concat({by_channel(mean), by_channel(factor)}, 0)})
      .result();
}

class MomentsLaunch final : public runtime::Launch {
 public:
  MomentsLaunch(const Resources& resources, const Node& node, SymbolValues symbols)
      : add_powers_(choose_add_powers(resources.simd.lanes)),
        epsilon_(node.attributes.real("epsilon")),
        centres_(node.attributes.flag("centre")),
        images_(node.input(0).dim(0).evaluate(symbols)),
        image_floats_(count_of(shape_of(node.input(0), symbols), 1, 3)),
        channels_(node.result().dim(-1).constant()),
        members_(channels_ / node.attributes.integer("groups")),
        width_(channels_ * divide_up(least_width, channels_)),
        part_floats_(width_ * round_up(divide_up(least_part_floats, width_), 4 * power_rows)),
        parts_(std::max<Index>(divide_up(image_floats_, part_floats_), 1)),
        sweep_(resources, images_ * parts_, 0.1 * static_cast<double>(std::min(part_floats_, image_floats_))),
        merge_(resources, images_, static_cast<double>(parts_ * width_)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return images_ * parts_ * part_doubles() * sizeof(double);
  }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    sweep_.run([&](Index begin, Index end, int /*slot*/) {
      for (Index part = begin; part < end; ++part) sum_part(arguments, part);
    });
    merge_.run([&](Index begin, Index end, int /*slot*/) {
      for (Index image = begin; image < end; ++image) {
        for (Index first = 0; first < channels_; first += members_) merge_group(arguments, image, first);
      }
    });
  }

 private:
  static constexpr Index least_width = 64;
  static constexpr Index least_part_floats = 32 << 10;

  [[nodiscard]] Index part_doubles() const { return 3 * width_; }
  [[nodiscard]] PowerSums sums_of(const Arguments& arguments, Index part) const {
    double* first = static_cast<double*>(arguments.workspace) + (part * part_doubles());
    return {.origins = first, .firsts = first + width_, .seconds = first + (2 * width_)};
  }

  void sum_part(const Arguments& arguments, Index part) const {
    const float* image = floats(arguments, 0) + (part / parts_ * image_floats_);
    const PowerSums sums = sums_of(arguments, part);
    std::fill_n(sums.origins, part_doubles(), 0);
    if (image_floats_ == 0) return;
    for (Index first = 0; centres_ && first < channels_; first += members_)
      std::fill_n(sums.origins + first, members_, image[first]);
    for (Index column = channels_; column < width_; ++column) sums.origins[column] = sums.origins[column - channels_];
    const Index start = part % parts_ * part_floats_;
    const Index count = std::min(part_floats_, image_floats_ - start);
    add_powers_(image + start, count / width_, width_, sums);
    add_powers_(image + start + count - (count % width_), 1, count % width_, sums);
  }

  void merge_group(const Arguments& arguments, Index image, Index first_channel) const {
    double firsts = 0;
    double seconds = 0;
    for (Index part = image * parts_; part < (image + 1) * parts_; ++part) {
      const PowerSums sums = sums_of(arguments, part);
      for (Index start = first_channel; start < width_; start += channels_) {
        for (Index column = start; column < start + members_; ++column) {
          firsts += sums.firsts[column];
          seconds += sums.seconds[column];
        }
      }
    }
    const Index count = image_floats_ / channels_ * members_;
    const double shift = centres_ ? firsts / static_cast<double>(count) : 0;
    const double variance = std::max((seconds / static_cast<double>(count)) - (shift * shift), 0.0);
    const double mean = sums_of(arguments, image * parts_).origins[first_channel] + shift;
    float* to = result_floats(arguments) + (image * channels_) + first_channel;
    std::fill_n(to, members_, static_cast<float>(mean));
    std::fill_n(to + (images_ * channels_), members_, static_cast<float>(1 / std::sqrt(variance + epsilon_)));
  }

  AddPowers add_powers_;
  double epsilon_;
  bool centres_;
  Index images_;
  Index image_floats_;
  Index channels_;
  Index members_;  // of a group
  Index width_;    // of the rows that are summed: as many pixels as fill a few vectors
  Index part_floats_;
  Index parts_;  // of an image
  Split sweep_;
  Split merge_;
};

}  // namespace

GraphPtr split_moments(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (!passes::is_norm_over_space(node)) return {};
    const Expr x = rewriter[node.input(0)];
    const Expr moments = moments_of(node, x);
    const auto part = [&](Index index) {
      return reshape(slice_axis(moments, 0, index, 1), {x.dim(0), 1, moments.dim(-1)});
    };
    return (node.attributes.flag("centre") ? x - part(0) : x) * part(1);
  });
}

bool is_moments(const Node& node) { return node.op == Op::Fused && node.attributes.text("form") == "moments"; }

KernelPtr make_moments(const Resources& resources, const Node& node) {
  return make_kernel("moments", [&](SymbolValues symbols) -> LaunchPtr {
    return std::make_unique<MomentsLaunch>(resources, node, symbols);
  });
}

}  // namespace propfan::cpu
