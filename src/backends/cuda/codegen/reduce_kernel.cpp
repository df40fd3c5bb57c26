// Kernels for one Reduce over any axes. A block is `across` threads wide, over vectors of the result, and `down`
// threads deep, over the reduced positions.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen/generated.h"

namespace propfan::cuda {
namespace {

constexpr unsigned threads = 256;

class ReduceWriter {
 public:
  explicit ReduceWriter(const Site& site)
      : site_(site),
        reduction_(*reductions_of(site.node).at(0)),
        type_(reduction_.type().element),
        op_(reduction_.attributes.text("op")),
        results_(product(reduction_.type().shape)) {
    const ir::Expr operand = reduction_.inputs[0];
    for (const std::int64_t axis : reduction_.attributes.ints("axes")) reduced_.push_back(operand.dim(axis));
    const bool keeps_last = reduction_.attributes.ints("axes").back() != operand.rank() - 1;
    width_ = keeps_last ? vector_width(site, operand.dim(-1)) : 1;
    vectors_ = floor_div(results_, width_);

    const std::int64_t vectors = std::max<std::int64_t>(vectors_.evaluate(site.typical), 1);
    const std::int64_t length = std::max<std::int64_t>(product(reduced_).evaluate(site.typical), 1);
    const std::int64_t wanted_blocks = site.session.gpu.multiprocessors;
    // At least a 32-byte sector across, and wider while there are blocks to spare or too little to reduce.
    across_ = keeps_last && vectors > 1 ? (width_ >= 4 ? 2 : 8) : 1;
    // A large tensor is read in whole lines of the cache, even if that takes a second kernel.
    if (keeps_last && vectors >= 8 && vectors * length >= 1 << 19) across_ = 8;
    while (across_ < threads && (threads / across_ > length || (keeps_last && vectors / across_ > 4 * wanted_blocks))) {
      across_ *= 2;
    }
    const std::int64_t steps = length / (threads / across_);
    const std::int64_t spare = 2 * wanted_blocks / divide_up(vectors, across_);
    if (steps > 16 && spare > 1) slices_ = static_cast<unsigned>(std::min(spare, steps / 4));
  }

  Generated write() {
    if (slices_ == 1) return {{kernel(false)}};
    return {{kernel(false), kernel(true)}, results_ * (8L * slices_)};
  }

 private:
  /// The second kernel of two reads the slices' totals where the first reads the operand.
  GeneratedKernel kernel(bool second) {
    IndexWriter code;
    ValueWriter writer(site_.session, code, site_.node);
    const unsigned down = threads / across_;
    const Dim blocks = ceil_div(vectors_, across_);
    const Index thread = code.thread(threads);
    const auto [layer, column] = divide(thread, across_);
    const Index own = code.block(blocks) * across_ + column;
    const Index first = code.clamp(own, vectors_) * width_;
    const Index slice = code.variable("blockIdx.y", second ? 1 : slices_, true);
    const Lanes lanes = consecutive_lanes(first, width_, reduction_.type().shape);
    const char* wide = wide_name(type_);
    const std::string combine = combiner(op_, type_);
    // The slices' totals, as the wide type.
    const auto partial = [&](const Index& of_slice, std::size_t lane) {
      const std::string place = code.index(times_size(of_slice, results_) + first + static_cast<std::int64_t>(lane));
      return text("{} + {}", code.request_pointer(wide, "partial", Parameter::workspace()), place);
    };

    Names totals;
    for (int lane = 0; lane < width_; ++lane) totals.push_back(code.declare(wide, identity(op_, type_)));
    const Index step = code.open_loop(slice * down + layer, second ? Dim(slices_) : product(reduced_),
                                      second ? down : down * slices_, 8);
    Names parts = second ? Names{} : writer.values(reduction_.inputs[0], operand_lanes(lanes, step));
    for (std::size_t i = 0; i < totals.size(); ++i) {
      if (second) parts.push_back(text("load_vector<1>({}).at[0]", partial(step, i)));
      code.line(text("{0} = {1}({0}, {2});", totals[i], combine, parts[i]));
    }
    code.close();
    code.line(text("{} totals[] = {{{}}};", wide, join(totals)));
    code.line(text("reduce_down<{}, {}>(totals, [](auto a, auto b) {{ return {}(a, b); }});", across_, down, combine));
    code.line(text("if (!{}) return;", code.holds(is_below(thread, across_) & is_below(own, vectors_))));

    const bool is_last = second || slices_ == 1;
    for (std::size_t i = 0; i < totals.size(); ++i) {
      totals[i] = text("totals[{}]", i);
      if (is_last) {
        totals[i] = finish_reduction(code, reduction_, totals[i], product(reduced_));
      } else {
        code.line(text("store_vector<1>({}, {{{}}});", partial(slice, i), totals[i]));
      }
    }
    if (is_last) {
      writer.fix(reduction_.result(), totals);
      writer.store(first, writer.values(writer.result(), consecutive_lanes(first, width_, writer.result().shape())));
    }
    GeneratedKernel result = finish_kernel(code, "reduce", threads, blocks);
    result.slices = second ? 1 : slices_;
    return result;
  }

  [[nodiscard]] Lanes operand_lanes(Lanes lanes, const Index& step) const {
    const Indices position = split_position(step, reduced_);
    for (Lane& lane : lanes) {
      for (std::size_t i = 0; i < position.size(); ++i) {
        lane.position[static_cast<std::size_t>(reduction_.attributes.ints("axes")[i])] = position[i];
      }
    }
    return lanes;
  }

  const Site& site_;
  const ir::Node& reduction_;
  DataType type_;
  std::string op_;
  Dim results_;
  Dims reduced_;
  Dim vectors_;
  int width_ = 1;
  unsigned across_ = 1;
  unsigned slices_ = 1;
};

}  // namespace

Generated generate_reduce_kernel(const Site& site) { return ReduceWriter(site).write(); }

}  // namespace propfan::cuda
