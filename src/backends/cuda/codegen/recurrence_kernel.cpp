// Writes the loop over the steps, in which each thread holds the states of a few cells.
#include "backends/cuda/codegen/recurrence_kernel.h"

#include <algorithm>

#include "core/types.h"

namespace propfan::cuda {
namespace {

using ir::Recurrence;
using std::size_t;

class RecurrenceWriter {
 public:
  RecurrenceWriter(const Site& site, const Team& team)
      : recurrence_(site.node),
        team_(team),
        code_(site.node.graph->symbol_count()),
        writer_(site.session, code_, site.node) {}

  GeneratedKernel write() {
    find_cells();
    make_products();
    for (Cell& cell : cells_) {
      for (size_t i = 0; i < recurrence_.states; ++i) {
        cell.inputs[i] = code_.declare("float", load(i, {cell.row, cell.unit}, 1));
      }
    }
    const Dim step = code_.open_loop("0", recurrence_.steps, "1", 1);
    write_step(step);
    code_.close();
    for (const Cell& cell : cells_) {
      for (size_t i = 0; i < recurrence_.states; ++i) store(i, cell, 0, cell.inputs[i]);
    }
    code_.line("meet_team();");
    GeneratedKernel kernel = finish_kernel(code_, "recurrence", Team::threads, team_.blocks);
    kernel.source = definitions() + kernel.source;
    return kernel;
  }

 private:
  struct Cell {
    std::string number;
    Dim is_busy;  // the same in a whole warp
    Dim is_real;  // else its row or unit is the last one, again
    Dim row;
    Dim unit;
    Names inputs;  // the graph's
  };

  [[nodiscard]] std::string definitions() const {
    const DataType type = recurrence_.products[0]->type().element;
    const char* instruction = type == DataType::float16    ? "m16n8k16.row.col.f32.f16.f16"
                              : type == DataType::bfloat16 ? "m16n8k16.row.col.f32.bf16.bf16"
                                                           : "m16n8k8.row.col.f32.tf32.tf32";
    return text(
        "#include \"common.cuh\"\nusing Index = int64;\nusing Unsigned = uint64;\nusing Weight = {};\n"
        "#define INSTRUCTION \"{}\"\nconstexpr bool tensor_cores = {}, in_cluster = {};\n"
        "constexpr int hidden = {}, units = {}, team = {}, most_rows = {};\n#include \"recurrence.cuh\"\n",
        type_name(type), instruction, team_.tensor_cores, team_.kind == Team::Kind::cluster, recurrence_.hidden,
        team_.units, team_.blocks, team_.most_rows);
  }

  void find_cells() {
    code_.request("int", "rows", 0);
    code_.request("int", "first_job", 0);
    const std::string job = code_.define("unsigned", "first_job + blockIdx.x / team", true);
    const auto chains = static_cast<std::int64_t>(recurrence_.chains);
    chain_ = chains == 1 ? Dim(0) : code_.variable(text("{} % 2", job), 2, true);
    const std::string batch = code_.index(recurrence_.batch);
    for (std::int64_t index = 0; index < team_.cells; ++index) {
      const std::string number = code_.define("int", text("{} * threads + kept(threadIdx.x) % threads", index));
      const std::string row = code_.define("Index", text("Index({} / {}) * rows + {} / units", job, chains, number));
      const std::string unit = code_.define("int", text("member() * units + {} % units", number));
      cells_.push_back({
          number,
          code_.variable(text("{} / 32 * 32 < rows * units", number), 2, false),
          code_.variable(text("{} < rows * units && {} < {} && {} < hidden", number, row, batch, unit), 2, false),
          code_.variable(text("scalar::min<Index>({}, {} - 1)", row, batch), recurrence_.batch, false),
          code_.variable(text("min({}, hidden - 1)", unit), recurrence_.hidden, false),
          Names(recurrence_.step.inputs().size()),
      });
    }
  }

  /// That one of the two.
  std::string for_chain(const std::string& first, const std::string& last) {
    return first == last ? first : code_.define("auto", text("{} ? {} : {}", code_.index(chain_), last, first), true);
  }

  std::string input(size_t index) {
    const auto of = [&](size_t chain) {
      const size_t place = recurrence_.input(chain, index);
      return code_.request(text("const {}::Stored*", type_name(recurrence_.node.inputs[place].element())),
                           text("in{}", place), Parameter::input(place));
    };
    const std::string first = of(0);
    return for_chain(first, of(recurrence_.chains - 1));
  }

  std::string load(size_t index, const Dims& position, const Dim& guard) {
    const ir::Exprs& inputs = recurrence_.node.inputs;
    Dims strides = strides_of(inputs[index]);
    const Dims others = strides_of(inputs[recurrence_.input(recurrence_.chains - 1, index)]);
    for (size_t axis = 0; axis < strides.size(); ++axis) strides[axis] = select(chain_, others[axis], strides[axis]);
    return writer_.load(input(index), inputs[index].element(), {join_position(position, strides)}, {guard}, false)[0];
  }

  void store(size_t index, const Cell& cell, const Dim& step, const std::string& value) {
    const std::string first = writer_.output(index);
    const std::string pointer = for_chain(first, writer_.output(recurrence_.result(recurrence_.chains - 1, index)));
    const std::string place = code_.index((step * recurrence_.batch + cell.row) * recurrence_.hidden + cell.unit);
    code_.line(text("if ({}) {}[{}] = {}::encode({});", code_.index(cell.is_real), pointer, place,
                    type_name(recurrence_.node.types[index].element), value));
  }

  void make_products() {
    const std::string board = team_.kind == Team::Kind::grid ? code_.request("uint4*", "board", Parameter::workspace())
                                                             : "static_cast<uint4*>(nullptr)";
    const size_t count = team_.products.size();
    const std::string steps = code_.index(recurrence_.steps);
    for (size_t i = 0; i < count; ++i) {
      const ProductShare& share = team_.products[i];
      const std::string start = text("{} + (Index(blockIdx.x / team) * {} * {} + {}) * rows * row_pieces", board, steps, count, i);
      code_.line(text("Product<{}, {}, {}, {}, {}, {}> product{}(rows, {}, {} * rows * row_pieces);", share.gates,
                      share.tiles, share.chunks, share.splits, share.stride, share.start, i, start, count),
                 true);
      bool is_constant = true;
      for (size_t chain = 0; chain < recurrence_.chains; ++chain) {
        is_constant = is_constant && recurrence_.node.inputs[recurrence_.input(chain, recurrence_.weights(i))].is(ir::Op::Constant);
      }
      code_.line(text("product{}.load({});", i, input(recurrence_.weights(i))), is_constant);
    }
    code_.line("meet_team();", true);
  }

  /// Calls `use` with the names of the values, in a block that only warps with work for that cell enter.
  void with_values(const Cell& cell, const ir::Exprs& values, const std::function<void(const Names&)>& use) {
    for (const ir::Node* inner : recurrence_.step.nodes()) {
      if (const std::optional<Recurrence::Gate> gate = recurrence_.gate(*inner)) {
        writer_.fix(inner->result(), {text("product{}.sum({}, {})", gate->product, cell.number, gate->number)});
      } else if (inner->op == ir::Op::Input) {
        writer_.fix(inner->result(), {cell.inputs[inner->attributes.integer("index")]});
      }
    }
    code_.open(text("if ({})", code_.index(cell.is_busy)));
    Names names;
    for (const ir::Expr value : values) names.push_back(code_.define("float", writer_.values(value, {{{0, 0}}})[0]));
    use(names);
    code_.close();
  }

  /// Whether a stream does.
  [[nodiscard]] bool feeds_first_product() const {
    std::vector<bool> is_fed;
    for (const ir::Node* inner : recurrence_.step.nodes()) {
      is_fed.push_back(inner->op == ir::Op::Input
                           ? recurrence_.role(inner->attributes.integer("index")) == Recurrence::Role::stream
                           : std::ranges::any_of(inner->inputs, [&](ir::Expr x) -> bool { return is_fed[x->id]; }));
    }
    return is_fed[recurrence_.products[0]->inputs[0]->id];
  }

  void load_streams(const Dim& step) {
    for (Cell& cell : cells_) {
      for (size_t i = 0; i < cell.inputs.size(); ++i) {
        if (recurrence_.role(i) != Recurrence::Role::stream) continue;
        cell.inputs[i] = load(i, {step, cell.row, cell.unit}, cell.is_real);
      }
    }
  }

  void write_step(const Dim& step) {
    // The streams are on their way while the team exchanges and multiplies.
    const bool loads_first = feeds_first_product();
    if (loads_first) load_streams(step);
    for (size_t i = 0; i < recurrence_.products.size(); ++i) {
      for (const Cell& cell : cells_) {
        with_values(cell, {recurrence_.products[i]->inputs[0]}, [&](const Names& left) {
          code_.line(text("product{}.publish({}, {});", i, cell.number, left[0]));
        });
      }
      if (i == 0 && !loads_first) load_streams(step);
      code_.line(text("product{}.multiply();", i));
    }
    ir::Exprs outputs;
    for (const ir::Port& port : recurrence_.step.outputs()) outputs.push_back(port.value);
    for (const Cell& cell : cells_) {
      with_values(cell, outputs, [&](const Names& names) {
        for (size_t i = 0; i < recurrence_.states; ++i) code_.line(text("{} = {};", cell.inputs[i], names[i]));
        for (size_t i = recurrence_.states; i < names.size(); ++i) store(i, cell, step, names[i]);
      });
    }
  }

  Recurrence recurrence_;
  const Team& team_;
  IndexWriter code_;
  ValueWriter writer_;
  Dim chain_;
  std::vector<Cell> cells_;
};

}  // namespace

GeneratedKernel generate_recurrence_kernel(const Site& site, const Team& team) {
  return RecurrenceWriter(site, team).write();
}

}  // namespace propfan::cuda
