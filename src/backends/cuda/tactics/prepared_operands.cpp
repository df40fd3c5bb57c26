// A kernel that makes an operand, and another tactic that reads it.
#include "backends/cuda/tactics/prepared_operands.h"

#include "backends/cuda/driver/replaced_input.h"
#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/product_tactic.h"
#include "core/types.h"
#include "ir/body.h"
#include "passes/fuse/absorb_regions.h"
#include "passes/match.h"

namespace propfan::cuda {
namespace {

using std::int64_t;
using std::size_t;

bool is_cast_or_reshape(ir::Expr x) { return x.is(ir::Scalar::cast) || x.is(ir::Op::Reshape); }

class PreparedLaunch final : public runtime::Launch {
 public:
  /// `preparation` leaves so many bytes at the start of the workspace.
  PreparedLaunch(const KernelCall& preparation, int64_t bytes, size_t input, std::unique_ptr<Launch> product)
      : prepare_(make_launch({preparation})),
        bytes_(static_cast<size_t>(round_up(bytes, runtime::memory_alignment))),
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

/// Launches that run one after another, in one workspace.
class LaunchSequence final : public runtime::Launch {
 public:
  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    for (const auto& launch : launches) launch->run(queue, arguments);
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    size_t most = 0;
    for (const auto& launch : launches) most = std::max(most, launch->workspace_bytes());
    return most;
  }

  std::vector<std::unique_ptr<Launch>> launches;
};

/// Of the 128 threads in a block of `normalise_rows`.
int64_t threads_for_a_row(const ir::Type& rows) { return rows.shape.back().constant() <= 1024 ? 32 : 128; }

class AfterNorm final : public WrappedTactic {
 public:
  AfterNorm(const Function& function, const NormPrologue& prologue, ir::Type rows, std::unique_ptr<Tactic> product)
      : WrappedTactic("after a norm", function, std::move(product)),
        normalise_(function),
        prologue_(prologue),
        rows_(std::move(rows)) {}

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    std::unique_ptr<runtime::Launch> launch = inner().plan(symbols);
    if (!launch) return nullptr;
    const Shape shape = evaluate(rows_.shape, symbols);
    const int64_t count = element_count(shape) / shape.back();
    const KernelCall call{
        &normalise_,
        threads_for(count * threads_for_a_row(rows_), 128),
        {Parameter::input(prologue_.input), prologue_.gain(), prologue_.shift(), Parameter::workspace(), count}};
    const int64_t bytes = element_count(shape) * static_cast<int64_t>(size_of(rows_.element));
    return std::make_unique<PreparedLaunch>(call, bytes, prologue_.input, std::move(launch));
  }

 private:
  const Function& normalise_;
  NormPrologue prologue_;
  ir::Type rows_;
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

/// Our own kernels take wide weights band by band, so that those of a large vocabulary need little scratch memory.
class AfterDequantising final : public WrappedTactic {
 public:
  /// `product` is for the node of `widened`. The kernel widens `places` columns.
  AfterDequantising(const Function& function, std::shared_ptr<const WidenedProduct> widened, int64_t places,
                    std::unique_ptr<Tactic> product)
      : WrappedTactic("after dequantising", function, std::move(product)),
        dequantise_(function),
        widened_(std::move(widened)),
        places_(places) {}

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const auto* const tiled = dynamic_cast<const ProductTactic*>(&inner());
    const ir::Expr weights = widened_->node.inputs[1];
    const int64_t depth = weights.dim(0).constant();
    const size_t bytes = tiled != nullptr ? tiled->band_bytes(places_) : places_ * depth * size_of(weights.element());
    auto sequence = std::make_unique<LaunchSequence>();
    for (int64_t first = 0; first < weights.dim(1).constant(); first += places_) {
      std::unique_ptr<runtime::Launch> launch =
          tiled != nullptr ? tiled->plan_band(symbols, {first, places_}) : inner().plan(symbols);
      if (!launch) return nullptr;
      const KernelCall call{&dequantise_,
                            threads_for(8 * places_ * divide_up(depth, 256)),
                            {Parameter::input(1), Parameter::workspace(), first}};
      sequence->launches.push_back(
          std::make_unique<PreparedLaunch>(call, static_cast<int64_t>(bytes), 1, std::move(launch)));
    }
    return sequence;
  }

  [[nodiscard]] size_t packed_bytes() const override { return 0; }

 private:
  const Function& dequantise_;
  std::shared_ptr<const WidenedProduct> widened_;
  int64_t places_;
};

int64_t band_width(const ProductTactic& product) {
  constexpr int64_t wanted_bytes = 96 << 20;
  const int64_t bands = divide_up(static_cast<int64_t>(product.packed_bytes()), wanted_bytes);
  return std::min(round_up(divide_up(product.packed_width(), bands), ProductTactic::Band::step),
                  product.packed_width());
}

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
  define_norm(definitions.number("row_threads", threads_for_a_row(rows)), &prologue, rows.element);
  const Function& function = site.session.compiler.from_file("row_norm.cuh", "normalise_rows", definitions.source());
  return std::make_unique<AfterNorm>(function, prologue, rows, std::move(product));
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
  for (std::unique_ptr<Tactic>& product : products) {
    const auto* const ours = dynamic_cast<const ProductTactic*>(product.get());
    const int64_t places = ours != nullptr ? band_width(*ours) : width;
    const std::string source = Definitions(definitions).number("places", places).source();
    const Function& function = site.session.compiler.from_file("quantised_rows.cuh", "dequantise", source);
    tactics.push_back(std::make_unique<AfterDequantising>(function, widened, places, std::move(product)));
  }
}

}  // namespace propfan::cuda
