// The launches of kernels/cached_attention.cuh.
#include "backends/cuda/tactics/cached_attention.h"

#include <algorithm>
#include <limits>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactics/attention.h"
#include "backends/cuda/tactics/definitions.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

constexpr int64_t warps = 8;
constexpr int64_t most_splits = 16;
constexpr std::size_t mask_input = 6;

class CachedAttention final : public Tactic {
 public:
  explicit CachedAttention(const Site& site)
      : Tactic("cached"),
        node_(site.node),
        multiprocessors_(site.session.gpu.multiprocessors),
        depth_(node_.inputs[1].dim(3).constant()),
        value_depth_(node_.inputs[2].dim(3).constant()),
        lanes_(static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::max(depth_, value_depth_) / 8)))),
        rows_(rows_in_block(site.typical)),
        attend_(site.session.compiler.from_file("cached_attention.cuh", "cached_attention", definitions())),
        merge_(site.session.compiler.from_file("cached_attention.cuh", "merge_splits", definitions())) {}

  [[nodiscard]] std::vector<const Function*> functions() const override { return {&attend_, &merge_}; }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const Shape q = evaluate(node_.inputs[0].shape(), symbols);
    const Shape cache = evaluate(node_.inputs[3].shape(), symbols);
    if (std::max(cache[2], q[1] * q[2]) > std::numeric_limits<int>::max() / 4) return nullptr;
    const int64_t tiles = q[0] * cache[1] * divide_up(q[1] * q[2] / cache[1], rows_);
    // A second kernel costs about as much as two rounds of keys.
    const int64_t round = 4 * 32 * warps / lanes_;
    const int64_t wanted = cache[2] <= 2 * round ? 1 : std::min(2 * multiprocessors_ / tiles, cache[2] / round);
    const int64_t splits = std::clamp<int64_t>(wanted, 1, most_splits);

    KernelCall attend{&attend_, blocks(tiles, 32 * warps), {}};
    attend.geometry.grid[1] = static_cast<unsigned>(splits);
    attend.geometry.shared_bytes = static_cast<unsigned>(warps * rows_ * state_bytes());
    std::vector<Parameter>& parameters = attend.parameters;
    for (std::size_t input = 0; input <= mask_input; ++input) parameters.push_back(Parameter::input(input));
    parameters.insert(parameters.end(), {Parameter::output(), Parameter::workspace(), q[1], cache[1], q[2] / cache[1],
                                         cache[2], Parameter::real(last_scale(node_))});
    const auto add_strides = [&](ir::Expr x, std::initializer_list<std::size_t> axes) {
      for (const std::size_t axis : axes) {
        parameters.emplace_back(!x || x.shape()[axis] == 1 ? 0 : strides_of(x)[axis].evaluate(symbols));
      }
    };
    for (std::size_t input = 0; input < 3; ++input) add_strides(node_.inputs[input], {0, 1, 2});
    add_strides(node_.input(mask_input), {0, 2, 1, 3});
    if (splits == 1) return make_launch({attend});

    const int64_t rows = q[0] * q[1] * q[2];
    const int64_t count = rows * value_depth_ / 4;
    const KernelCall merge{
        &merge_, threads_for(count, 64), {Parameter::workspace(), Parameter::output(), count, splits}};
    return make_launch({attend, merge}, rows * splits * state_bytes());
  }

 private:
  [[nodiscard]] int64_t state_bytes() const { return 4 * (value_depth_ + 4); }

  /// Equal shares of the rows that read one group, up to four.
  [[nodiscard]] int64_t rows_in_block(SymbolValues typical) const {
    const Shape q = evaluate(node_.inputs[0].shape(), typical);
    const int64_t all =
        std::max<int64_t>(q[1] * q[2] / std::max<int64_t>(node_.inputs[1].dim(2).evaluate(typical), 1), 1);
    return divide_up(all, divide_up(all, 4));
  }

  [[nodiscard]] std::string definitions() const {
    const ir::Expr mask = node_.input(mask_input);
    return Definitions(score_definitions(node_))
        .type("Type", node_.type().element)
        .type("Mask", mask ? mask.element() : DataType::float32)
        .number("depth", depth_)
        .number("value_depth", value_depth_)
        .number("lanes", lanes_)
        .number("rows", rows_)
        .number("most_splits", most_splits)
        .flag("has_mask", static_cast<bool>(mask))
        .source();
  }

  const ir::Node& node_;
  int64_t multiprocessors_;
  int64_t depth_;
  int64_t value_depth_;
  int64_t lanes_;
  int64_t rows_;
  const Function& attend_;
  const Function& merge_;
};

}  // namespace

void offer_cached_attention(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (node.op != ir::Op::CachedAttention) return;
  const auto fits = [](const Dim& depth) {
    return depth.is_constant() && depth.constant() > 0 && depth.constant() <= 256 && depth.constant() % 8 == 0;
  };
  if (compute_type(node.type().element) != DataType::float32 || bit_width(node.type().element) < 16) return;
  if (fits(node.inputs[1].dim(3)) && fits(node.inputs[2].dim(3))) {
    tactics.push_back(std::make_unique<CachedAttention>(site));
  }
}

}  // namespace propfan::cuda
