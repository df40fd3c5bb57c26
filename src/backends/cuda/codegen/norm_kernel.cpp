// Kernels for a region around a norm over space, whose operand is [images, rows, channels]. A block takes a strip of
// whole groups of channels; it is `across` threads wide, over vectors of channels, and `down` threads deep, over rows.
//
// Where one block can take all rows of its strip, one kernel does everything. Otherwise the first kernel leaves the
// moments of slices of the rows, and each block of the last pools them again, unless that costs more than a kernel
// between them that does it once. The choice is a formula of the sizes.
#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/cuda/codegen/generated.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// One block takes up to as many elements; half as many if that leaves multiprocessors idle, since it then takes longer
/// than a second launch does.
constexpr int64_t most_for_one_block = 48 << 10;
/// All blocks together read as many moments from the L2 cache in about that time.
constexpr int64_t most_pooled_again = 384 << 10;
constexpr int64_t moments_floats = 4;  // as in kernels/moments.cuh
constexpr int64_t most_threads = 512;
/// Rows that a thread loads before it uses any, to keep enough bytes in flight.
constexpr int64_t usual_unroll = 4;

struct Tile {
  int64_t strip = 0;  // in channels
  int64_t across = 1;
  int64_t down = 1;
  int64_t unroll = usual_unroll;

  [[nodiscard]] unsigned threads() const { return static_cast<unsigned>(round_up(across * down, 32)); }
  [[nodiscard]] int64_t rows() const { return down * unroll; }
};

/// What all kernels of one norm share.
struct Problem {
  explicit Problem(const Site& site)
      : norm(*norm_of(site.node)),
        images(norm.type().shape[0]),
        rows(norm.type().shape[1]),
        channels(norm.type().shape[2].constant()),
        groups(norm.attributes.integer("groups")),
        width(std::max<int64_t>(vector_width(site, channels), std::gcd(channels, 4))) {}

  [[nodiscard]] int64_t group_size() const { return channels / groups; }

  /// The narrowest strip of at least `vectors` vectors, or the widest that a block can take.
  [[nodiscard]] int64_t strip_of(int64_t vectors) const {
    const int64_t least = std::lcm(width, group_size());
    int64_t strip = least;
    for (int64_t wider = least; strip < vectors * width && wider <= std::min(channels, 64 * width); wider += least) {
      if (channels % wider == 0) strip = wider;
    }
    return strip;
  }

  const ir::Node& norm;
  Dim images;
  Dim rows;
  int64_t channels;
  int64_t groups;
  int64_t width;  // of a vector
};

GeneratedKernel with_moments(GeneratedKernel kernel) {
  kernel.source.insert(0, "#include \"moments.cuh\"\n");
  return kernel;
}

/// Writes one kernel, whose blocks are numbered by image, slice of the rows and strip.
class NormWriter {
 public:
  NormWriter(const Site& site, const Problem& problem, const Tile& tile, const Dim& slices, bool is_reversed)
      : problem_(problem),
        tile_(tile),
        slices_(slices),
        blocks_(problem.images * slices * (problem.channels / tile.strip)),
        steps_(ceil_div(problem.rows, slices * tile.rows())),
        writer_(site.session, code_, site.node) {
    const Index block =
        code_.variable(is_reversed ? "block_index(!backwards)" : "block_index(backwards)", blocks_, true);
    const Indices place = split_position(block, {problem.images, slices, problem.channels / tile.strip});
    image_ = place[0];
    slice_ = place[1];
    first_group_ = image_ * problem.groups + place[2] * groups();
    const auto [layer, column] = divide(code_.thread(tile.threads()), tile.across);
    layer_ = layer;
    in_strip_ = column * problem.width;
    channel_ = place[2] * tile.strip + in_strip_;
  }

  GeneratedKernel write_whole() {
    sum_rows();
    const std::string finish_group = to_scalings();
    code_.line(text("{}({});", pool_block(), finish_group));
    each_step([&](const Rows& rows) { apply(rows); });
    return finish("group_norm");
  }

  /// Leaves moments in the workspace, as [images, groups, slices].
  GeneratedKernel write_moments() {
    sum_rows();
    const std::string first = moments_at(times_size(first_group_, slices_) + slice_);
    code_.line(text("{}([&](int group, const Moments& total) {{ store_moments({} + group * {}, total); }});",
                    pool_block(), first, code_.index(slices_ * moments_floats)));
    return finish("norm_moments");
  }

  /// For one step of rows in each slice. It reads moments as [images, groups, parts], from `start` in the workspace.
  GeneratedKernel write_apply(const Dim& start, const Dim& parts) {
    const Rows rows = rows_at(0);
    for (const Row& row : rows) operand(row);  // on their way while the moments are pooled
    const std::string first = moments_at(times_size(first_group_, parts) + start);
    const std::string finish_group = to_scalings();
    code_.line(
        text("pool_stored<{}, {}>({}, {}, {});", tile_.threads(), groups(), first, code_.index(parts), finish_group));
    apply(rows);
    return finish("norm_apply");
  }

 private:
  struct Row {
    Index first;  // the position of the thread's vector in the whole tensor
    Condition is_real;
  };
  using Rows = std::vector<Row>;

  [[nodiscard]] int64_t groups() const { return tile_.strip / problem_.group_size(); }
  [[nodiscard]] Lanes lanes(const Row& row, ir::Expr value) const {
    return consecutive_lanes(row.first, static_cast<int>(problem_.width), value.shape());
  }
  Names operand(const Row& row) { return writer_.values(problem_.norm.inputs[0], lanes(row, problem_.norm.result())); }

  /// Threads past the last row repeat it, so that no load needs a guard.
  Rows rows_at(const Index& step) {
    Rows rows;
    for (int64_t i = 0; i < tile_.unroll; ++i) {
      const Index own = (times_size(step, slices_) + slice_) * tile_.rows() + layer_ + i * tile_.down;
      const Index row = times_size(image_, problem_.rows) + code_.clamp(own, problem_.rows);
      rows.push_back({row * problem_.channels + channel_, is_below(layer_, tile_.down) & is_below(own, problem_.rows)});
    }
    return rows;
  }

  /// A single step needs no loop, so what it loads is remembered for the next pass.
  void each_step(const std::function<void(const Rows&)>& visit) {
    if (steps_ == 1) return visit(rows_at(0));
    const std::string step = code_.index(code_.open_loop(0, steps_, 1, 1));
    // Against the direction of the pass that applies the norm, which then starts on what the L2 cache still holds.
    visit(rows_at(code_.variable(text("backwards ? {0} : {1} - {0}", step, code_.index(steps_ - 1)), steps_, false)));
    code_.close();
  }

  void sum_rows() {
    code_.line(text("RunningMoments<{}, {}, {}> sums;", problem_.width, std::gcd(problem_.width, problem_.group_size()),
                    problem_.norm.attributes.flag("centre")));
    each_step([&](const Rows& rows) {
      for (const Row& row : rows) operand(row);
      for (const Row& row : rows) {
        const std::string wanted = code_.holds(row.is_real);
        code_.line(text("sums.add({{{}}}, {});", join(operand(row)), wanted));
      }
    });
  }

  [[nodiscard]] std::string pool_block() const {
    return text("sums.pool_block<{}, {}, {}, {}>", tile_.threads(), tile_.across, tile_.down, problem_.group_size());
  }

  std::string moments_at(const Index& place) {
    const std::string offset = code_.index(place * moments_floats);
    return text("{} + {}", code_.request_pointer("float", "moments", Parameter::workspace()), offset);
  }

  /// Declares `scalings`, and returns the function that fills it.
  std::string to_scalings() {
    code_.line(text("__shared__ Scaling scalings[{}];", groups()));
    const auto epsilon = std::bit_cast<std::uint32_t>(static_cast<float>(problem_.norm.attributes.real("epsilon")));
    return text(
        "[&](int group, const Moments& total) {{ scalings[group] = scaling_of(total, __uint_as_float({:#x}U)); }}",
        epsilon);
  }

  void fix_norm(const Row& row) {
    Names names = operand(row);
    for (std::size_t lane = 0; lane < names.size(); ++lane) {
      const Index group = divide(in_strip_ + static_cast<int64_t>(lane), problem_.group_size()).quotient;
      const std::string scaling = code_.define("Scaling", text("scalings[{}]", code_.index(group)));
      names[lane] = code_.define("float", text("({0} - {1}.mean) * {1}.factor", names[lane], scaling));
    }
    writer_.fix(problem_.norm.result(), std::move(names));
  }

  /// The stores come last, since the compiler moves no load above one.
  void apply(const Rows& rows) {
    for (const Row& row : rows) {
      fix_norm(row);
      writer_.values(writer_.result(), lanes(row, writer_.result()));
    }
    for (const Row& row : rows) {
      fix_norm(row);
      writer_.store_results(row.first, lanes(row, writer_.result()), row.is_real);
    }
  }

  GeneratedKernel finish(std::string name) {
    return with_moments(finish_kernel(code_, std::move(name), tile_.threads(), blocks_));
  }

  const Problem& problem_;
  Tile tile_;
  Dim slices_;
  Dim blocks_;
  Dim steps_;
  IndexWriter code_;
  ValueWriter writer_;
  Index image_;
  Index slice_;
  Index first_group_;  // of the strip, among those of all images
  Index layer_;        // the thread's first row in the block
  Index in_strip_;     // the thread's first channel
  Index channel_;
};

/// A warp for each of `groups`, which pools its slices and leaves the total after all of those.
GeneratedKernel write_pooling(const Dim& groups, const Dim& slices) {
  IndexWriter code;
  const Index group = code.block(groups);
  const std::string from = code.index(times_size(group, slices) * moments_floats);
  const std::string to = code.index((group + groups * slices) * moments_floats);
  code.line(
      text("pool_stored<32, 1>({0} + {1}, {2}, [&](int, const Moments& total) {{ store_moments({0} + {3}, total); }});",
           code.request_pointer("float", "moments", Parameter::workspace()), from, code.index(slices), to));
  return with_moments(finish_kernel(code, "norm_pooling", 32, groups));
}

/// Narrow strips give more blocks. They are at least a sector of 32 bytes, and wider while there are blocks to spare.
Tile whole_tile(const Site& site, const Problem& problem) {
  const int64_t rows = std::max<int64_t>(problem.rows.evaluate(site.typical), 1);
  const int64_t channels = problem.images.evaluate(site.typical) * problem.channels;
  const int64_t plenty = 2L * site.session.gpu.multiprocessors;
  Tile tile{.strip = problem.strip_of(2)};
  for (const int64_t vectors : {4, 8}) {
    const int64_t wider = problem.strip_of(vectors);
    if (channels / wider >= plenty && rows * wider <= most_for_one_block / 3) tile.strip = wider;
  }
  tile.across = tile.strip / problem.width;
  const int64_t most_down = most_threads / tile.across;
  const int64_t needed = divide_up(rows, most_down);
  const bool is_resident = problem.rows.is_constant() && needed <= 2 * usual_unroll;
  if (is_resident && (needed > usual_unroll || channels / tile.strip < plenty)) tile.unroll = needed;
  tile.down = std::min(std::max(divide_up(rows, tile.unroll), (is_resident ? 32 : 128) / tile.across), most_down);
  return tile;
}

Tile sliced_tile(const Problem& problem) {
  const int64_t strip = problem.strip_of(8);
  const int64_t across = strip / problem.width;
  return {.strip = strip, .across = across, .down = std::max<int64_t>(256 / across, 1)};
}

}  // namespace

const ir::Node* norm_of(const ir::Node& node) {
  if (node.op != ir::Op::Fused) return nullptr;
  const auto found = std::ranges::find(node.graphs[0]->nodes(), ir::Op::Norm, &ir::Node::op);
  return found == node.graphs[0]->nodes().end() ? nullptr : *found;
}

Generated generate_norm_kernels(const Site& site) {
  const Problem problem(site);
  Generated generated;
  const auto add = [&](const Dim& condition, const auto& write) {
    if (condition != 0) generated.kernels.emplace_back(write()).condition = condition;
  };

  const Tile whole = whole_tile(site, problem);
  const int64_t blocks = problem.images.evaluate(site.typical) * (problem.channels / whole.strip);
  const int64_t most = blocks < site.session.gpu.multiprocessors ? most_for_one_block / 2 : most_for_one_block;
  const Dim fits = less_equal(problem.rows * whole.strip, most);
  const Dim is_whole = fits.evaluate(site.typical) != 0 ? fits : 0;
  add(is_whole, [&] { return NormWriter(site, problem, whole, 1, false).write_whole(); });
  if (is_whole == 1) return generated;

  const Tile tile = sliced_tile(problem);
  const Dim steps = ceil_div(problem.rows, tile.rows());
  const Dim strips = problem.images * (problem.channels / tile.strip);
  const Dim slices = max(min(steps, floor_div(4L * site.session.gpu.multiprocessors, max(strips, 1))), 1);
  const Dim groups = problem.images * problem.groups;
  const Dim pools_once = less(most_pooled_again, steps * groups * slices) * less(1, slices);
  add(1 - is_whole, [&] { return NormWriter(site, problem, tile, slices, true).write_moments(); });
  add((1 - is_whole) * pools_once, [&] { return write_pooling(groups, slices); });
  add(1 - is_whole, [&] {
    return NormWriter(site, problem, tile, steps, false)
        .write_apply(select(pools_once, groups * slices, 0), select(pools_once, 1, slices));
  });
  generated.workspace_bytes = groups * (slices + 1) * (4 * moments_floats);
  return generated;
}

}  // namespace propfan::cuda
