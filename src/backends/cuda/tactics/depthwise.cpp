// Tactics for kernels/depthwise.cuh and depthwise_strips.cuh.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/kernels/depthwise_params.cuh"
#include "backends/cuda/tactic.h"
#include "backends/cuda/tactics/plane.h"
#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/terms.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// The channels of one group.
struct Group {
  explicit Group(const ir::Node& conv)
      : inputs(conv.inputs[1].dim(-1).constant()),
        filters(conv.inputs[1].dim(0).constant() / conv.attributes.integer("groups")) {}

  int64_t inputs;
  int64_t filters;
};

struct Patch {
  int64_t lanes;
  int64_t width;
  int64_t height = 0;  // none for a strip, whose height is chosen at launch
  int64_t strips = 1;  // into which an image is cut at least

  [[nodiscard]] bool is_strip() const { return height == 0; }
  [[nodiscard]] std::string name() const {
    return is_strip() ? text("depthwise strips {}x{}x{}", strips, width, lanes)
                      : text("depthwise {}x{}x{}", height, width, lanes);
  }
};

class Depthwise final : public ReversibleTactic {
 public:
  Depthwise(const Site& site, Plane plane, const Patch& patch)
      : ReversibleTactic(patch.name()),
        node_(site.node),
        plane_(std::move(plane)),
        patch_(patch),
        channels_(node_.type().shape.back().constant()),
        terms_(code_terms(terms_of(node_))),
        guard_(site.session.register_guard(node_)),
        function_(site.session.compiler.from_file(patch.is_strip() ? "depthwise_strips.cuh" : "depthwise.cuh",
                                                  "depthwise", input_definition(node_) + definitions())),
        packer_(site.session.compiler.from_file("pack.cuh", "pack_transposed", type_definition())) {}

  [[nodiscard]] std::vector<const Function*> functions() const override { return {&function_, &packer_}; }
  [[nodiscard]] std::size_t packed_bytes() const override {
    return node_.inputs[1]->attributes.tensor("value").bytes();
  }

  void pack(Queue& queue, const void* weights, void* packed) const override {
    const int64_t taps = plane_.x.kernel * plane_.y.kernel * Group(node_).inputs;
    const KernelCall call{&packer_,
                          threads_for(channels_ * taps),
                          {Parameter::pointer(weights), Parameter::pointer(packed), channels_, taps}};
    call.run(queue);
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const auto value = [&](const Dim& dim) { return dim.evaluate(symbols); };
    const int64_t across = divide_up(value(plane_.x.output), patch_.width);
    const int64_t lines = value(plane_.y.output);
    const int64_t height = patch_.is_strip() ? divide_up(lines, patch_.strips) : patch_.height;
    const int64_t down = divide_up(lines, height);
    const int64_t patches = across * down * value(node_.type().shape[0]);
    if (std::max({patches, value(plane_.x.input), value(plane_.y.input)}) > std::numeric_limits<int>::max() / 8) {
      return nullptr;
    }
    const auto along = [&](const PlaneAxis& axis, int64_t count) {
      return DepthwiseParams::Axis{.pixels = static_cast<int>(value(axis.input)),
                                   .results = static_cast<int>(value(axis.output)),
                                   .padding = static_cast<int>(value(axis.before)),
                                   .patches = static_cast<int>(count),
                                   .by_patches = Divisor::of(count)};
    };
    const DepthwiseParams params = {.x = along(plane_.x, across),
                                    .y = along(plane_.y, down),
                                    .patches = static_cast<int>(patches),
                                    .patch_height = static_cast<int>(height),
                                    .backwards = backwards(),
                                    .terms = terms_,
                                    .guard = guard_};
    return make_launch(
        {{.function = &function_,
          .geometry = threads_for(patches * (channels_ / patch_.lanes), 128),
          .parameters = {Parameter::input(0), Parameter::input(1), Parameter::input(ir::ProductInput::bias),
                         Parameter::input(ir::ProductInput::residual), Parameter::input(ir::ProductInput::scale),
                         Parameter::output(), Parameter::reports()},
          .structure = std::make_shared<DepthwiseParams>(params)}});
  }

 private:
  [[nodiscard]] std::string type_definition() const {
    return text("using Type = {};\n", type_name(node_.inputs[0].element()));
  }

  [[nodiscard]] std::string definitions() const {
    const ir::ProductTerms terms = terms_of(node_);
    const auto type_of = [&](ir::Expr term) { return (term ? term : node_.inputs[0]).element(); };
    const Group group(node_);
    Definitions all(type_definition());
    all.type("BiasType", type_of(terms.bias)).type("ResidualType", type_of(terms.residual));
    all.type("Result", node_.type().element);
    all.number("group_inputs", group.inputs).number("group_filters", group.filters).number("channels", channels_);
    all.number("lanes", patch_.lanes).number("patch_width", patch_.width).number("patch_height", patch_.height);
    for (const auto& [name, axis] : {std::pair('x', plane_.x), std::pair('y', plane_.y)}) {
      all.line(text("constexpr int kernel_{0} = {1}, stride_{0} = {2}, dilation_{0} = {3};", name, axis.kernel,
                    axis.stride, axis.dilation));
    }
    all.flag("guarded", guard_ != 0);
    define_terms(all, node_);
    return all.source();
  }

  const ir::Node& node_;
  Plane plane_;
  Patch patch_;
  int64_t channels_;
  CodeTerms terms_;
  int guard_;
  const Function& function_;
  const Function& packer_;
};

/// For tall windows, where arithmetic is the limit. Cutting an image into more strips gives more threads, but each
/// multiplies the lines above its first again.
void offer_strips(const Site& site, const Plane& plane, int64_t wide, Tactics& tactics) {
  const int64_t channels = site.node.type().shape.back().constant();
  const int64_t lines = plane.y.output.evaluate(site.typical);
  if (is_8_bit_product(site.node) || plane.y.kernel < 5 || plane.y.stride != 1 || plane.y.dilation != 1 ||
      lines < plane.y.kernel)
    return;
  for (Patch patch :
       {Patch{.lanes = 1, .width = wide}, Patch{.lanes = 2, .width = 4}, Patch{.lanes = 2, .width = wide}}) {
    const int64_t span = ((patch.width - 1) * plane.x.stride) + ((plane.x.kernel - 1) * plane.x.dilation) + 1;
    const int64_t registers = (patch.lanes * ((plane.y.kernel * (patch.width + plane.x.kernel)) + span)) + span;
    if (registers > 200 || channels % patch.lanes != 0) continue;
    const int64_t threads = product(site.node.type().shape).evaluate(site.typical) / lines / patch.width / patch.lanes;
    const int64_t one_warp_each = 128L * site.session.gpu.multiprocessors;
    for (; patch.strips * plane.y.kernel <= lines; patch.strips *= 2) {
      if (threads * patch.strips >= one_warp_each) tactics.push_back(std::make_unique<Depthwise>(site, plane, patch));
      if (threads * patch.strips > 8 * one_warp_each) break;
    }
  }
}

}  // namespace

bool suits_depthwise_kernel(const ir::Node& node) {
  const std::optional<Plane> plane = plane_of(node);
  if (!plane || product(node.inputs[1].shape()) == 0) return false;
  const DataType type = node.inputs[0].element();
  if (is_8_bit_product(node) ? type != DataType::int8 : !is_half(type) && type != DataType::float32) return false;
  const Group group(node);
  const int64_t channels = node.inputs[1].dim(0).constant();
  const bool is_narrow = group.inputs == 1 ? group.filters == 1 || group.filters < channels
                                           : group.filters < channels && 8 % group.inputs == 0;
  const auto reach = [](const PlaneAxis& axis) { return (axis.kernel * axis.dilation) + axis.stride; };
  return is_narrow && reach(plane->x) * reach(plane->y) * group.inputs <= 200;
}

void offer_depthwise(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  const std::optional<Plane> plane = plane_of(node);
  if (!plane || site.region != nullptr || !suits_depthwise_kernel(node)) return;
  const Group group(node);
  const int64_t channels = node.inputs[1].dim(0).constant();

  // Large patches do least work, but need enough pixels to fill the GPU.
  const bool is_large = product(node.type().shape).evaluate(site.typical) > 8192L * site.session.gpu.multiprocessors;
  const int64_t width = plane->x.output.evaluate(site.typical);
  const int64_t wide = round_up(width, 7) < round_up(width, 8) ? 7 : 8;
  const std::array large = {Patch{.lanes = 4, .width = 4, .height = 2}, Patch{.lanes = 2, .width = wide, .height = 4},
                            Patch{.lanes = 4, .width = wide, .height = 2}, Patch{.lanes = 8, .width = 2, .height = 2}};
  const std::array small = {Patch{.lanes = 4, .width = 2, .height = 1}, Patch{.lanes = 2, .width = 2, .height = 2},
                            Patch{.lanes = 2, .width = 1, .height = 1}, Patch{.lanes = 4, .width = 2, .height = 2}};
  for (Patch patch : is_large ? large : small) {
    // Each input serves all of its group's filters, so a thread takes more of those for fewer pixels.
    for (; patch.lanes < group.inputs && patch.height > 1; patch.height /= 2) patch.lanes *= 2;
    patch.lanes = std::gcd(patch.lanes, channels);
    if (patch.lanes % group.filters != 0) patch.lanes = std::gcd(patch.lanes, group.filters);
    while (patch.lanes > group.filters && patch.lanes / group.filters * group.inputs > 8) patch.lanes /= 2;
    if (plane->y.output == 1) patch.height = 1;
    auto tactic = std::make_unique<Depthwise>(site, *plane, patch);
    if (std::ranges::none_of(tactics, [&](const auto& other) { return other->name() == tactic->name(); })) {
      tactics.push_back(std::move(tactic));
    }
  }
  if (group.inputs == 1 && group.filters == 1) offer_strips(site, *plane, wide, tactics);
}

}  // namespace propfan::cuda
