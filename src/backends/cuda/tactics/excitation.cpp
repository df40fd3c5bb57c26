// The tactic for kernels/excitation.cuh.
#include <algorithm>

#include "backends/cuda/codegen/inline_function.h"
#include "backends/cuda/passes/fuse_excitations.h"
#include "backends/cuda/tactics/definitions.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

constexpr int64_t threads = 256;

/// The threads across a chunk of channels: as many as can hold their weights, in chunks of even size.
int64_t lanes_for(int64_t channels, int64_t hidden) {
  const int64_t most = std::clamp<int64_t>(threads / divide_up(hidden, 8) / 2 * 2, 4, 16);
  const int64_t lanes = divide_up(channels / 8, divide_up(channels / 8, most));
  return lanes < channels / 8 ? round_up(lanes, 2) : lanes;
}

class Excitation final : public Tactic {
 public:
  explicit Excitation(const Site& site)
      : Tactic("excitation"),
        session_(site.session),
        node_(site.node),
        hidden_(node_.inputs[ExcitationInput::first_weights].dim(0).constant()),
        channels_(node_.type().shape.back().constant()),
        lanes_(lanes_for(channels_, hidden_)),
        chunks_(divide_up(channels_, 8 * lanes_)),
        guard_(session_.register_guard(node_)),
        excited_(InlineFunction::excited(site)),
        is_narrow_(excited_.fits_32_bits(site.typical)),
        squeeze_(session_.compiler.from_file("excitation.cuh", "squeeze", definitions().source())),
        excite_(compile_excite(site.typical)) {}

  [[nodiscard]] std::vector<const Function*> functions() const override { return {&squeeze_, &excite_}; }

  /// The second kernel starts where the first has ended, so the result is written forwards all the same.
  bool walk_backwards() override {
    backwards_ = 1;
    return false;
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const int64_t images = node_.type().shape[0].evaluate(symbols);
    const int64_t pixels =
        product(node_.inputs[ExcitationInput::squeezed].shape()).evaluate(symbols) / images / channels_;
    const int64_t result_pixels = product(node_.type().shape).evaluate(symbols) / images / channels_;
    if (std::max({images, pixels, result_pixels}) > std::numeric_limits<int>::max() / 2) return nullptr;
    // Each block of the second kernel reads all the shares of its image.
    const int64_t most_floats =
        std::max<int64_t>(2048, images * pixels * channels_ / (32L * session_.gpu.multiprocessors));
    const int64_t parts = std::min(parts_of(images, pixels), divide_up(most_floats, hidden_ * chunks_));
    const int64_t result_parts = parts_of(images, result_pixels);

    const KernelCall squeeze{
        &squeeze_,
        grid(images, parts),
        {Parameter::input(ExcitationInput::squeezed), Parameter::input(ExcitationInput::first_weights),
         Parameter::workspace(), images * parts, parts, Parameter::divisor(parts), pixels, divide_up(pixels, parts),
         Parameter::real(1 / static_cast<double>(pixels)), backwards_}};
    KernelCall excite{
        !is_narrow_ || excited_.fits_32_bits(symbols) ? &excite_ : &compile_excite(symbols),
        grid(images, result_parts),
        {Parameter::workspace(), Parameter::input(ExcitationInput::first_bias),
         Parameter::input(ExcitationInput::second_weights), Parameter::input(ExcitationInput::second_bias),
         Parameter::output(), images * result_parts, result_parts, Parameter::divisor(result_parts), result_pixels,
         divide_up(result_pixels, result_parts), parts * chunks_, Parameter::reports(), guard_}};
    excited_.add_parameters(excite, symbols);
    return make_launch({squeeze, excite}, images * parts * chunks_ * hidden_ * 4);
  }

 private:
  [[nodiscard]] Definitions definitions() const {
    Definitions all;
    all.type("Source", node_.inputs[ExcitationInput::squeezed].element());
    all.type("Weight", node_.inputs[ExcitationInput::first_weights].element());
    return all.number("channels", channels_).number("hidden", hidden_).number("lanes", lanes_);
  }

  [[nodiscard]] const Function& compile_excite(SymbolValues symbols) const {
    const ir::Attributes& attributes = node_.attributes;
    Definitions all = definitions().type("Type", node_.type().element).flag("guarded", guard_ != 0);
    const auto function = [&](const char* name) {
      return attributes.has(name) ? "scalar::" + attributes.text(name) : "";
    };
    all.line(text("INLINE float activate(float x) {{ return {}(x); }}", function("activation")));
    all.line(text("INLINE float gate(float x) {{ return {}(x); }}", function("gate")));
    return session_.compiler.from_file("excitation.cuh", "excite", all.source() + excited_.definitions(symbols));
  }

  /// Of each image. A thread takes four pixels, or more once the GPU is full.
  [[nodiscard]] int64_t parts_of(int64_t images, int64_t pixels) const {
    const int64_t depth = threads / lanes_;
    const auto for_blocks = [&](int64_t each) {
      return divide_up(each * session_.gpu.multiprocessors, images * chunks_);
    };
    const int64_t wanted = std::clamp(divide_up(pixels, 16 * depth), for_blocks(3), for_blocks(24));
    return std::max<int64_t>(std::min(wanted, divide_up(pixels, 4 * depth)), 1);
  }

  /// A block takes several small images, and so loads its weights once for them.
  [[nodiscard]] Geometry grid(int64_t images, int64_t parts) const {
    const int64_t turns = parts > 1 ? 1 : divide_up(images * chunks_, 6L * session_.gpu.multiprocessors);
    return blocks(divide_up(images * parts, turns) * chunks_, threads);
  }

  Session& session_;
  const ir::Node& node_;
  int64_t hidden_;
  int64_t channels_;
  int64_t lanes_;
  int64_t chunks_;
  int guard_;
  int64_t backwards_ = 0;
  InlineFunction excited_;
  bool is_narrow_;
  const Function& squeeze_;
  const Function& excite_;
};

}  // namespace

void offer_excitation(const Site& site, Tactics& tactics) {
  if (is_excitation(site.node)) tactics.push_back(std::make_unique<Excitation>(site));
}

}  // namespace propfan::cuda
