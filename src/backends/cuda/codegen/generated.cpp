// Generated kernels as tactics, and the element-wise kernel.
#include "backends/cuda/codegen/generated.h"

#include <algorithm>

#include "core/types.h"

namespace propfan::cuda {
namespace {

using ir::Op;

/// The nodes whose tensors a kernel indexes.
std::vector<const ir::Node*> members(const ir::Node& node) {
  if (node.op == Op::Fused) return {node.graphs[0]->nodes().begin(), node.graphs[0]->nodes().end()};
  std::vector<const ir::Node*> all = {&node};
  for (const ir::Expr& input : node.inputs) {
    if (input) all.push_back(input.is(Op::View) ? input->inputs[0].node : input.node);
  }
  return all;
}

class GeneratedTactic final : public ReversibleTactic {
 public:
  GeneratedTactic(const Site& site, Generated generated)
      : ReversibleTactic("generated " + generated.kernels[0].name),
        compiler_(site.session.compiler),
        generated_(std::move(generated)) {
    for (const ir::Node* member : members(site.node)) {
      for (const ir::Type& type : member->types) extents_.push_back(product(type.shape));
    }
    for (const GeneratedKernel& kernel : generated_.kernels) {
      narrow_.push_back(&function(kernel, false));
      for (const Request& request : kernel.requests) {
        if (request.is_index && request.size) extents_.push_back(*request.size);
      }
    }
  }

  [[nodiscard]] std::vector<const Function*> functions() const override { return narrow_; }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    // Half the range, since a loop's counter and a padded position pass the end.
    const bool wide = std::ranges::any_of(extents_, [&](const Dim& extent) {
      const std::int64_t value = extent.evaluate(symbols);
      return value >= (1 << 30) || value <= -(1 << 30);
    });
    std::vector<KernelCall> calls;
    for (const GeneratedKernel& kernel : generated_.kernels) {
      calls.push_back(call_of(kernel, wide ? function(kernel, true) : *narrow_[calls.size()], backwards(), symbols));
    }
    return make_launch(std::move(calls), generated_.workspace_bytes.evaluate(symbols));
  }

 private:
  [[nodiscard]] const Function& function(const GeneratedKernel& kernel, bool wide) const {
    return compiler_.function(kernel.name, prelude(wide) + kernel.source);
  }

  Compiler& compiler_;
  Generated generated_;
  std::vector<const Function*> narrow_;
  Dims extents_;
};

Generated generate(const Site& site) {
  const std::vector<const ir::Node*> reductions = reductions_of(site.node);
  if (reductions.empty()) return generate_element_kernel(site);
  if (site.node.attributes.text("form") != "row") return generate_reduce_kernel(site);
  // Only the reduce kernel spreads one row over many blocks.
  const ir::Node& first = *reductions[0];
  const std::int64_t rows = product(first.type().shape).evaluate(site.typical);
  const bool is_long = product(first.inputs[0].shape()).evaluate(site.typical) > rows * 32768;
  const bool is_plain = reductions.size() == 1 && site.node.type().shape == first.type().shape;
  return is_plain && is_long && rows < site.session.gpu.multiprocessors ? generate_reduce_kernel(site)
                                                                        : generate_row_kernel(site);
}

}  // namespace

GeneratedKernel finish_kernel(const IndexWriter& code, std::string name, unsigned threads, const Dim& blocks) {
  std::string source = code.source(name, threads);
  return {std::move(name), std::move(source), code.requests(), threads, blocks};
}

std::string prelude(bool wide) {
  return text("#include \"common.cuh\"\nusing Index = {};\nusing Unsigned = {};\n", wide ? "int64" : "int",
              wide ? "uint64" : "unsigned");
}

KernelCall call_of(const GeneratedKernel& kernel, const Function& function, Parameter backwards, SymbolValues symbols) {
  KernelCall call{&function, blocks(kernel.blocks.evaluate(symbols), kernel.threads), {backwards}};
  call.geometry.grid[1] = kernel.slices;
  for (const Request& request : kernel.requests) {
    call.parameters.push_back(request.size ? request.size->evaluate(symbols) : request.parameter);
  }
  return call;
}

int vector_width(const Site& site, const Dim& count) {
  std::size_t narrowest = size_of(site.node.type().element);
  for (const ir::Expr& input : site.node.inputs) {
    if (input) narrowest = std::min(narrowest, size_of(input.element()));
  }
  auto width = static_cast<int>(16 / std::max<std::size_t>(narrowest, 2));
  while (count.known_divisor() % width != 0) width /= 2;
  return width;
}

Lanes consecutive_lanes(const Dim& first, int width, const Dims& shape, const Dim& guard) {
  Lanes lanes;
  for (int lane = 0; lane < width; ++lane) lanes.push_back({split_position(first + lane, shape), guard});
  return lanes;
}

std::vector<const ir::Node*> reductions_of(const ir::Node& node) {
  std::vector<const ir::Node*> all = node.op == Op::Fused ? members(node) : std::vector<const ir::Node*>{};
  std::erase_if(all, [](const ir::Node* member) { return member->op != Op::Reduce; });
  return all;
}

std::string finish_reduction(IndexWriter& code, const ir::Node& reduction, const std::string& total, const Dim& count) {
  const DataType type = reduction.type().element;
  std::string value = total;
  if (reduction.attributes.text("op") == "mean") {
    value = text("scalar::div<{}>({}, {})", wide_name(type), total, code.index(count));
  }
  if (!is_float(type)) value = text("{0}::decode({0}::encode({1}))", type_name(type), value);
  return code.define(wide_name(type), value);
}

Generated generate_element_kernel(const Site& site, bool only_finish) {
  const ir::Node& node = site.node;
  IndexWriter code(node.graph->symbol_count());
  ValueWriter writer(site.session, code, node);
  const Dims& shape = writer.result().shape();
  const bool runs_long_loop = node.op != Op::Fused && !only_finish;
  const int width = runs_long_loop ? 1 : vector_width(site, product(shape));
  const Dim count = floor_div(product(shape), width);
  const unsigned threads = count.evaluate(site.typical) < 256L * site.session.gpu.multiprocessors ? 128 : 256;

  const std::string thread =
      code.define("Index", text("Index(block_index(backwards)) * {} + threadIdx.x", threads), true);
  // The grid's first thread always goes on to the wait, which the next kernel relies on.
  code.line(text("if ({} >= {}) return;", thread, code.index(count)), true);
  const Dim first = code.variable(thread, count, true) * width;
  const Lanes lanes = consecutive_lanes(first, width, shape);
  if (only_finish) {
    Dims offsets;
    for (int lane = 0; lane < width; ++lane) offsets.push_back(first + lane);
    const Names sums = writer.load(writer.output(), node.type().element, offsets, Dims(lanes.size(), 1), false);
    writer.store(first, writer.finish_product(node, lanes, sums));
  } else {
    writer.store_results(first, lanes);
  }
  return {{finish_kernel(code, runs_long_loop ? "loops" : "elements", threads, ceil_div(count, threads))}};
}

void offer_generated(const Site& site, Tactics& tactics) {
  const Op op = site.node.op;
  if (op == Op::Fused || op == Op::MatMul || op == Op::Conv) {
    tactics.push_back(std::make_unique<GeneratedTactic>(site, generate(site)));
  }
}

std::unique_ptr<Tactic> make_finisher(const Site& site) {
  return std::make_unique<GeneratedTactic>(site, generate_element_kernel(site, true));
}

}  // namespace propfan::cuda
