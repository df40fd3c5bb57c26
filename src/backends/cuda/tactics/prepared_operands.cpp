// A kernel that makes an operand, and another tactic that reads it.
#include "backends/cuda/tactics/prepared_operands.h"

#include "backends/cuda/driver/replaced_input.h"
#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/tactics/product.h"
#include "core/types.h"
#include "ir/body.h"
#include "passes/fuse/absorb_regions.h"
#include "passes/match.h"

namespace propfan::cuda {
namespace {

using std::int64_t;
using std::size_t;

bool is_cast_or_reshape(ir::Expr x) { return x.is(ir::Scalar::cast) || x.is(ir::Op::Reshape); }

/// One launch of the kernel that makes an operand.
struct Preparation {
  KernelCall call;
  int64_t bytes = 0;  // at the start of the workspace
};

class PreparedLaunch final : public runtime::Launch {
 public:
  PreparedLaunch(const Preparation& preparation, size_t input, std::unique_ptr<Launch> product)
      : prepare_(make_launch({preparation.call})),
        bytes_(static_cast<size_t>(round_up(preparation.bytes, runtime::memory_alignment))),
        input_(input),
        product_(std::move(product)) {}

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    prepare_->run(queue, arguments);
    void* const rest = static_cast<char*>(arguments.workspace) + bytes_;
    run_with_input(*product_, queue, {arguments.inputs, arguments.outputs, rest}, input_, arguments.workspace);
  }

  [[nodiscard]] size_t workspace_bytes() const override { return bytes_ + product_->workspace_bytes(); }

 private:
  std::unique_ptr<Launch> prepare_;
  size_t bytes_;
  size_t input_;
  std::unique_ptr<Launch> product_;
};

class PreparedTactic final : public WrappedTactic {
 public:
  using Planner = std::function<Preparation(SymbolValues)>;

  /// `planner` also keeps alive whatever `product` refers to.
  PreparedTactic(const char* step, const Function& function, Planner planner, size_t input,
                 std::unique_ptr<Tactic> product)
      : WrappedTactic(text("after {}", step), function, std::move(product)),
        planner_(std::move(planner)),
        input_(input) {}

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    std::unique_ptr<runtime::Launch> launch = inner().plan(symbols);
    return launch ? std::make_unique<PreparedLaunch>(planner_(symbols), input_, std::move(launch)) : nullptr;
  }

  [[nodiscard]] size_t packed_bytes() const override { return input_ == 1 ? 0 : inner().packed_bytes(); }

 private:
  Planner planner_;
  size_t input_;
};

/// A MatMul with quantised weights, as if another kernel had widened them to [width][depth].
struct WidenedProduct {
  explicit WidenedProduct(const ir::Node& product) : node(product) {
    const Dim depth = product.inputs[0].dim(-1);
    const Dim width = product.type().shape.back();
    const ir::Expr rows = operands.add_input("", {product.inputs[0].element(), {width, depth}});
    ir::Attributes view;
    view.set_dims("shape", {depth, width}).set_dims("strides", {1, depth}).set_dim("offset", 0);
    node.inputs[1] = operands.add(ir::Op::View, {rows}, view).result();
    ir::Exprs inputs;
    for (const ir::Expr x : node.inputs) inputs.push_back(x ? operands.add_input("", x.type()) : x);
    const ir::Attributes attributes = ir::Attributes().set_int("prepared_weights", 1);
    const ir::Expr like = make_product(ir::Op::MatMul, inputs[0], inputs[1], attributes, terms_of(product).on(inputs));
    node.op = like->op;
    node.attributes = attributes;
    node.graphs = like->graphs;
  }

  ir::Graph operands;
  ir::Node node;
};

}  // namespace

std::optional<NormPrologue> NormPrologue::of(const ir::Node& node) {
  if (node.op != ir::Op::Product) return std::nullopt;
  const ir::Product product(node);
  if (product.norm == nullptr) return std::nullopt;
  return NormPrologue{.region = &node, .norm = product.norm, .input = product.normalised_input()};
}

std::shared_ptr<const ir::Node> NormPrologue::product() const {
  const ir::Graph& whole = *region->graphs[0];
  ir::Expr rows = norm->result();
  for (const ir::Uses uses(whole); is_cast_or_reshape(passes::only_reader(uses, rows));)
    rows = passes::only_reader(uses, rows);
  // The copy keeps the region's names, by which an overflow is reported.
  const auto copy = std::make_shared<ir::Node>(*region);
  copy->inputs.resize(copy->inputs.size() - 2);
  copy->inputs[input] = rows;
  copy->inputs[moments_input] = {};
  const auto body = std::make_shared<ir::Graph>();
  body->reserve_symbols(whole.symbol_count());
  for (size_t i = 0; i < copy->inputs.size(); ++i)
    body->add_input("", (i == input ? rows : whole.inputs()[i].value).type());
  // The inputs come first in the graph, and then the prologue.
  const auto given = [&](const ir::Node& node) {
    if (node.id > rows->id) return ir::Expr{};
    return body->inputs()[std::cmp_less(node.id, body->inputs().size()) ? node.id : input].value;
  };
  body->add_output("", copy_body(whole, *body, given));
  copy->graphs = {body};
  return copy;
}

void define_norm(Definitions& definitions, const NormPrologue* prologue, DataType type) {
  const ir::Exprs inputs = prologue != nullptr ? prologue->region->inputs : ir::Exprs(3);
  const ir::Expr gain = inputs[inputs.size() - 2];
  const ir::Expr shift = inputs.back();
  const auto type_of = [&](ir::Expr x) { return x ? x.element() : type; };
  definitions.type("Source", type_of(inputs[prologue != nullptr ? prologue->input : 0]))
      .type("Gain", type_of(gain))
      .type("Shift", type_of(shift));
  definitions.flag("has_gain", static_cast<bool>(gain)).flag("has_shift", static_cast<bool>(shift));
  definitions.flag("centre", prologue != nullptr && prologue->norm->attributes.flag("centre"));
  definitions.real("epsilon", prologue != nullptr ? prologue->norm->attributes.real("epsilon") : 0);
  definitions.line(text("using GainInput = InputOf<{}, Gain::Stored>;", !gain || gain.is(ir::Op::Constant)));
  definitions.line(text("using ShiftInput = InputOf<{}, Shift::Stored>;", !shift || shift.is(ir::Op::Constant)));
}

void define_rows(Definitions& definitions, const ir::QuantisedRows& rows) {
  // A row's only block is as good as a longer one, and a power of two is cheap to divide by.
  definitions.type("Scale", rows.scale_type)
      .number("bits", rows.bits)
      .number("block", rows.blocks() == 1 ? 1 << 30 : rows.block);
  definitions.flag("has_zero_points", rows.has_zero_points).number("scales_offset", rows.scales_offset());
  definitions.number("zero_points_offset", rows.zero_points_offset()).number("row_bytes", rows.row_bytes());
}

std::unique_ptr<Tactic> after_norm(const Site& site, const NormPrologue& prologue, std::unique_ptr<Tactic> product) {
  const ir::Type& rows = site.node.inputs[prologue.input].type();
  Definitions definitions;
  definitions.type("Type", rows.element).number("depth", rows.shape.back().constant());
  define_norm(definitions, &prologue, rows.element);
  const Function& function = site.session.compiler.from_file("row_norm.cuh", "normalise_rows", definitions.source());
  const auto planner = [&function, prologue, rows](SymbolValues symbols) {
    const Shape shape = evaluate(rows.shape, symbols);
    return Preparation{{&function,
                        blocks(element_count(shape) / shape.back(), 128),
                        {Parameter::input(prologue.input), prologue.gain(), prologue.shift(), Parameter::workspace()}},
                       element_count(shape) * static_cast<int64_t>(size_of(rows.element))};
  };
  return std::make_unique<PreparedTactic>("a norm", function, planner, prologue.input, std::move(product));
}

void offer_dequantising(const Site& site, Tactics& tactics) {
  const DataType type = site.node.inputs[0].element();
  const ir::QuantisedRows rows = ir::QuantisedRows::read(site.node.attributes);
  const int64_t width = site.node.type().shape.back().constant();
  const auto widened = std::make_shared<const WidenedProduct>(site.node);
  const Site inner{site.session, widened->node, site.typical, site.region};
  Tactics products;
  if (is_half(type)) offer_tiled_products(inner, products);
  const bool tiled = !products.empty();
  // A region's finisher would look for the quantised rows, to compute an infinite result again.
  if (!tiled && (site.region == nullptr || !site.session.options.guards(site.node))) offer_cublas(inner, products);

  Definitions definitions;
  definitions.type("Type", type).number("depth", rows.columns).number("width", width).flag("tiled", tiled);
  define_rows(definitions.flag("gated", site.region != nullptr && passes::is_gate(*site.region)), rows);
  const Function& function = site.session.compiler.from_file("quantised_rows.cuh", "dequantise", definitions.source());
  const int64_t threads = 8 * (tiled ? round_up(width, 32) : width) * divide_up(rows.columns, 256);
  for (std::unique_ptr<Tactic>& product : products) {
    const auto bytes = static_cast<int64_t>(tiled ? product->packed_bytes() : width * rows.columns * size_of(type));
    const auto planner = [&function, widened, threads, bytes](SymbolValues /*symbols*/) {
      return Preparation{{&function, threads_for(threads), {Parameter::input(1), Parameter::workspace()}}, bytes};
    };
    tactics.push_back(std::make_unique<PreparedTactic>("dequantising", function, planner, 1, std::move(product)));
  }
}

}  // namespace propfan::cuda
