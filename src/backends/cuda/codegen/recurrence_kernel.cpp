// Writes the loop over the steps, in which each thread holds the states of a few cells.
#include "backends/cuda/codegen/recurrence_kernel.h"

#include <algorithm>

#include "backends/cuda/codegen/cell_writer.h"

namespace propfan::cuda {
namespace {

using ir::Recurrence;
using std::size_t;

class RecurrenceWriter {
 public:
  RecurrenceWriter(const Site& site, const Team& team)
      : recurrence_(site.node), team_(team), writer_(site, code_, text("{} % 2", job)) {}

  GeneratedKernel write() {
    code_.request("int", "rows", 0);
    code_.request("int", "first_job", 0);
    make_products();
    for (std::int64_t index = 0; index < team_.cells; ++index) cells_.push_back(make_cell(index));
    write_step(code_.open_loop(0, recurrence_.steps, 1, 1));
    code_.close();
    for (const OwnCell& own : cells_) writer_.store_states(own.cell);
    code_.line("meet_team();");
    return finish_cell_kernel(code_, "recurrence", team_.blocks, definitions());
  }

 private:
  static constexpr std::string_view job = "(first_job + blockIdx.x / team)";

  struct OwnCell {
    std::string number;
    Condition is_busy;  // the same in a whole warp
    Cell cell;          // if it is not real, its row or unit is the last one again
  };

  [[nodiscard]] std::string definitions() const {
    const DataType type = recurrence_.products[0]->type().element;
    return text(
        "using Weight = {};\nconstexpr bool tensor_cores = {}, in_cluster = {};\n"
        "constexpr int hidden = {}, units = {}, team = {}, most_rows = {};\n#include \"recurrence.cuh\"\n",
        type_name(type), team_.tensor_cores, team_.kind == Team::Kind::cluster, recurrence_.hidden, team_.units,
        team_.blocks, team_.most_rows);
  }

  OwnCell make_cell(std::int64_t index) {
    const std::string batch = code_.index(recurrence_.batch);
    const std::string number = code_.define("int", text("{} * threads + kept(threadIdx.x) % threads", index));
    const std::string row =
        code_.define("Index", text("Index({} / {}) * rows + {} / units", job, recurrence_.chains, number));
    const std::string unit = code_.define("int", text("member() * units + {} % units", number));
    const auto condition = [&](const std::string& test) { return is_at_least(code_.variable(test, 2, false), 1); };
    OwnCell own{number,
                condition(text("{} / 32 * 32 < rows * units", number)),
                {code_.variable(text("scalar::min<Index>({}, {} - 1)", row, batch), recurrence_.batch, false),
                 code_.variable(text("min({}, hidden - 1)", unit), recurrence_.hidden, false),
                 condition(text("{} < rows * units && {} < {} && {} < hidden", number, row, batch, unit))}};
    writer_.load_first_states(own.cell);
    return own;
  }

  void make_products() {
    const size_t count = team_.products.size();
    for (size_t i = 0; i < count; ++i) {
      const ProductShare& share = team_.products[i];
      code_.line(text("Product<{}, {}, {}, {}, {}, {}> product{}(rows);", share.gates, share.tiles, share.chunks,
                      share.splits, share.stride, share.start, i),
                 true);
      const size_t weights = recurrence_.weights(i);
      code_.line(text("product{}.load({});", i, writer_.input(weights)), writer_.is_constant(weights));
      if (team_.kind != Team::Kind::grid) continue;
      const std::string board = code_.request_pointer("uint4", "board", Parameter::workspace());
      code_.line(
          text("product{0}.use_board({1} + (Index(blockIdx.x / team) * {2} * {3} + {0}) * rows * row_pieces, "
               "{3} * rows * row_pieces);",
               i, board, code_.index(recurrence_.steps), count));
    }
    code_.line("meet_team();", true);
  }

  /// Only the warps that have work for a cell enter its block of code.
  void for_each_cell(const std::function<void(const OwnCell&, const CellWriter::Sums&)>& write) {
    for (const OwnCell& own : cells_) {
      code_.open(text("if ({})", code_.holds(own.is_busy)));
      write(own, [&](const Recurrence::Gate& gate) {
        return text("product{}.sum({}, {})", gate.product, own.number, gate.number);
      });
      code_.close();
    }
  }

  [[nodiscard]] bool does_a_stream_feed_first_product() const {
    std::vector<bool> is_fed;
    for (const ir::Node* inner : recurrence_.step.nodes()) {
      is_fed.push_back(inner->op == ir::Op::Input
                           ? recurrence_.role(inner->attributes.integer("index")) == Recurrence::Role::stream
                           : std::ranges::any_of(inner->inputs, [&](ir::Expr x) -> bool { return is_fed[x->id]; }));
    }
    return is_fed[recurrence_.products[0]->inputs[0]->id];
  }

  void write_step(const Index& step) {
    const auto load_streams = [&] {
      for (OwnCell& own : cells_) writer_.load_streams(own.cell, step);
    };
    // The streams are on their way while the team exchanges and multiplies.
    const bool loads_first = does_a_stream_feed_first_product();
    if (loads_first) load_streams();
    for (size_t i = 0; i < recurrence_.products.size(); ++i) {
      for_each_cell([&](const OwnCell& own, const CellWriter::Sums& sums) {
        code_.line(text("product{}.publish({}, {});", i, own.number, writer_.left_operand(own.cell, sums, i)));
      });
      if (i == 0 && !loads_first) load_streams();
      code_.line(text("product{}.multiply();", i));
    }
    for_each_cell([&](const OwnCell& own, const CellWriter::Sums& sums) { writer_.finish_step(own.cell, sums, step); });
  }

  Recurrence recurrence_;
  const Team& team_;
  IndexWriter code_;
  CellWriter writer_;
  std::vector<OwnCell> cells_;
};

}  // namespace

GeneratedKernel generate_recurrence_kernel(const Site& site, const Team& team) {
  return RecurrenceWriter(site, team).write();
}

}  // namespace propfan::cuda
