// The writer of element-wise kernels, on positions that a hand-written kernel supplies.
#include "backends/cuda/codegen/inline_function.h"

#include "backends/cuda/codegen/generated.h"
#include "backends/cuda/passes/fuse_excitations.h"
#include "passes/fuse/absorb_regions.h"

namespace propfan::cuda {
namespace {

Names elements_of(const char* array) {
  Names names;
  for (int i = 0; i < 8; ++i) names.push_back(text("{}[{}]", array, i));
  return names;
}

/// For the parameters `row` and `group`, in as many rows of `width` as `shape` has.
void write_eight_results(IndexWriter& code, ValueWriter& writer, const Dims& shape, std::int64_t width) {
  const Index row = code.variable("row", product(std::span(shape).first(shape.size() - 1)), false);
  const Index start = row * width + code.variable("group", width / 8, false) * 8;
  const Names results = writer.values(writer.result(), consecutive_lanes(start, 8, writer.result().shape()));
  for (std::size_t i = 0; i < results.size(); ++i) code.line(text("results[{}] = {};", i, results[i]));
}

}  // namespace

InlineFunction::InlineFunction(const IndexWriter& code, std::string_view name, std::string_view parameters)
    : source_(code.inline_source(name, parameters)), requests_(code.requests()), proof_(code.proof()) {}

InlineFunction InlineFunction::epilogue(const Site& site) {
  IndexWriter code;
  if (site.region != nullptr) {
    ValueWriter writer(site.session, code, *site.region);
    const ir::Expr sums = ir::Product(*site.region).finished;
    const Dims& shape = sums.shape();
    const std::int64_t width = shape.back().constant() / (passes::is_gate(*site.region) ? 2 : 1);
    if (passes::is_gate(*site.region)) {
      for (const ir::Node* half : passes::halves_of(sums)) {
        writer.fix(half->result(), elements_of(half->attributes.dims("starts").back() == 0 ? "first" : "second"));
      }
    } else {
      writer.fix(sums, elements_of("first"));
    }
    write_eight_results(code, writer, shape, width);
  }
  return {code, "epilogue", "int row, int group, const float* first, const float* second, float* results"};
}

InlineFunction InlineFunction::excited(const Site& site) {
  IndexWriter code;
  ValueWriter writer(site.session, code, site.node);
  writer.fix(gates_of(site.node), elements_of("first"));
  write_eight_results(code, writer, site.node.type().shape, site.node.type().shape.back().constant());
  return {code, "excited", "Index row, int group, const float* first, float* results"};
}

InlineFunction InlineFunction::mask(const Site& site) {
  IndexWriter code;
  Names values = {"0", "0"};
  if (const ir::Expr mask = site.region != nullptr ? core_of(*site.region)->input(3) : site.node.input(3)) {
    ValueWriter writer(site.session, code, site.whole().node);
    const Indices row = {code.variable("batch", mask.dim(0), false), code.variable("head", mask.dim(1), false),
                         code.variable("query", mask.dim(2), false)};
    const Index key = mask.dim(3) == 1 ? Index()
                                       : code.variable("eight", ceil_div(mask.dim(3), 8), false) * 8 +
                                             code.variable("pair", 4, false) * 2;
    Lanes lanes = {{row}, {row}};
    lanes[0].position.push_back(key);
    lanes[1].position.push_back(mask.dim(3) == 1 ? key : key + 1);
    if (mask.dim(3) != 1 && mask.dim(3).known_divisor() % 2 != 0) lanes[1].guard = is_below(key + 1, mask.dim(3));
    writer.discard_unless(lanes[1].guard);
    values = writer.values(mask, lanes);
  }
  code.line(text("return float2{{float({}), float({})}};", values[0], values[1]));
  return {code, "mask_at", "int batch, int head, int query, int eight, int pair"};
}

InlineFunction InlineFunction::new_rows(const Site& site) {
  IndexWriter code;
  ValueWriter writer(site.session, code, site.whole().node);
  for (std::size_t operand = 0; operand < 3; ++operand) {
    const ir::Expr x = (site.region != nullptr ? *core_of(*site.region) : site.node).inputs[operand];
    code.open(text("if (operand == {})", operand));
    const Indices row = {code.variable("batch", x.dim(0), false), code.variable("query", x.dim(1), false),
                         code.variable("head", x.dim(2), false)};
    const Index start = code.variable("piece", x.dim(3).constant() / 8, false) * 8;
    Lanes lanes(8, {row});
    for (std::int64_t i = 0; i < 8; ++i) lanes[static_cast<std::size_t>(i)].position.push_back(start + i);
    const Names results = writer.values(x, lanes);
    for (std::size_t i = 0; i < results.size(); ++i) code.line(text("results[{}] = {};", i, results[i]));
    code.close();
  }
  return {code, "new_rows", "int operand, int batch, int query, int head, int piece, float* results"};
}

std::string InlineFunction::definitions(SymbolValues symbols) const {
  return prelude(!fits_32_bits(symbols)) + source_;
}

void InlineFunction::add_parameters(KernelCall& call, SymbolValues symbols) const {
  for (const Request& request : requests_) {
    call.parameters.push_back(request.at(symbols));
  }
}

}  // namespace propfan::cuda
