// Generated kernels as tactics, and the element-wise kernel.
#include "backends/cuda/codegen/generated.h"

#include <algorithm>

#include "backends/cuda/passes/fuse_excitations.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using ir::Op;

class GeneratedTactic final : public ReversibleTactic {
 public:
  GeneratedTactic(const Site& site, Generated generated)
      : ReversibleTactic("generated " + generated.kernels[0].name),
        compiler_(site.session.compiler),
        generated_(std::move(generated)) {
    for (const GeneratedKernel& kernel : generated_.kernels) {
      typical_.push_back(&function(kernel, site.typical));
      is_narrow_ = is_narrow_ && kernel.proof.fits_32_bits(site.typical);
    }
  }

  [[nodiscard]] std::vector<const Function*> functions() const override { return typical_; }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    std::vector<KernelCall> calls;
    for (std::size_t i = 0; i < typical_.size(); ++i) {
      const GeneratedKernel& kernel = generated_.kernels[i];
      if (kernel.condition.evaluate(symbols) == 0) continue;
      const bool is_as_typical = is_narrow_ && kernel.proof.fits_32_bits(symbols);
      const Function& chosen = is_as_typical ? *typical_[i] : function(kernel, symbols);
      calls.push_back(call_of(kernel, chosen, backwards(), symbols));
    }
    return make_launch(std::move(calls), generated_.workspace_bytes.evaluate(symbols));
  }

 private:
  [[nodiscard]] const Function& function(const GeneratedKernel& kernel, SymbolValues symbols) const {
    return compiler_.function(kernel.name, source_for(kernel, symbols));
  }

  Compiler& compiler_;
  Generated generated_;
  std::vector<const Function*> typical_;
  bool is_narrow_ = true;  // at the typical sizes
};

/// How many vectors a thread should take. With one narrow vector each, too few loads are in flight to keep the memory
/// busy.
int turns_for(const Site& site, int width) {
  const std::vector<ir::Node*>& body = site.node.graphs[0]->nodes();
  if (std::ranges::count(body, Op::Window, &ir::Node::op) != 0) return 1;
  const std::int64_t threads = product(site.node.type().shape).evaluate(site.typical) / width;
  const std::int64_t resident = std::int64_t{site.session.gpu.multiprocessors} * site.session.gpu.resident_threads;
  int turns = vector_width(site, 8) / width;
  while (turns > 1 && (threads < turns * resident / 2 || turns * std::ssize(body) > 256)) turns /= 2;
  return turns;
}

Generated generate_in_turns(const Site& site, int width, int turns) {
  constexpr std::int64_t threads = 256;
  IndexWriter code;
  ValueWriter writer(site.session, code, site.node);
  const Dims& shape = site.node.type().shape;
  const Dim count = floor_div(product(shape), width);
  const Dim blocks = ceil_div(count, threads * turns);
  const Index block = code.block(blocks);
  const Index start = block * (threads * turns) + code.thread(threads);
  const auto first_of = [&](int turn) { return code.clamp(start + threads * turn, count) * width; };
  // The stores come last, since the compiler moves no load above one.
  for (int turn = 0; turn < turns; ++turn) {
    for (const ir::Port& result : site.node.graphs[0]->outputs()) {
      writer.values(result.value, consecutive_lanes(first_of(turn), width, shape));
    }
  }
  for (int turn = 0; turn < turns; ++turn) {
    const Index first = first_of(turn);
    writer.store_results(first, consecutive_lanes(first, width, shape), is_below(start + threads * turn, count));
  }
  return {{finish_kernel(code, "elements", threads, blocks)}};
}

}  // namespace

bool can_generate(const ir::Node& node) {
  if (is_matmul_or_conv(node)) return ir::Product(node).norm == nullptr && node.types.size() == 1;
  return node.op == Op::Fused && core_of(node) == nullptr && !is_excitation(node);
}

Generated generate(const Site& site) {
  if (is_matmul_or_conv(site.node)) return generate_element_kernel(site);
  if (norm_of(site.node) != nullptr) return generate_norm_kernels(site);
  const std::vector<const ir::Node*> reductions = reductions_of(site.node);
  if (reductions.empty()) {
    std::optional<Generated> tiled = generate_tile_kernel(site);
    return tiled ? std::move(*tiled) : generate_element_kernel(site);
  }
  if (site.node.attributes.text("form") != "row") return generate_reduce_kernel(site);
  // Only the reduce kernel spreads one row over many blocks.
  const ir::Node& first = *reductions[0];
  const std::int64_t rows = product(first.type().shape).evaluate(site.typical);
  const bool is_long = product(first.inputs[0].shape()).evaluate(site.typical) > rows * 32768;
  const bool is_plain = reductions.size() == 1 && site.node.type().shape == first.type().shape;
  return is_plain && is_long && rows < site.session.gpu.multiprocessors ? generate_reduce_kernel(site)
                                                                        : generate_row_kernel(site);
}

GeneratedKernel finish_kernel(const IndexWriter& code, std::string name, unsigned threads, const Dim& blocks) {
  std::string source = code.source(name, threads);
  return {std::move(name), std::move(source), code.requests(), code.proof(), threads, blocks};
}

std::string prelude(bool wide) {
  return text("#include \"common.cuh\"\nusing Index = {};\nusing Unsigned = {};\n", wide ? "int64" : "int",
              wide ? "uint64" : "unsigned");
}

std::string source_for(const GeneratedKernel& kernel, SymbolValues symbols) {
  return prelude(!kernel.proof.fits_32_bits(symbols)) + kernel.source;
}

KernelCall call_of(const GeneratedKernel& kernel, const Function& function, Parameter backwards, SymbolValues symbols) {
  KernelCall call{&function, blocks(kernel.blocks.evaluate(symbols), kernel.threads), {backwards}};
  call.geometry.grid[1] = kernel.slices;
  for (const Request& request : kernel.requests) {
    call.parameters.push_back(request.at(symbols));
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

Lanes consecutive_lanes(const Index& first, int width, const Dims& shape, const Condition& guard) {
  Lanes lanes;
  for (int lane = 0; lane < width; ++lane) lanes.push_back({split_position(first + lane, shape), guard});
  return lanes;
}

std::vector<const ir::Node*> reductions_of(const ir::Node& node) {
  if (node.op != Op::Fused) return {};
  std::vector<const ir::Node*> all(node.graphs[0]->nodes().begin(), node.graphs[0]->nodes().end());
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

ElementThreads::ElementThreads(const Site& site, IndexWriter& code, int width) {
  const Dims& shape = site.node.type().shape;
  const Dim count = floor_div(product(shape), width);
  threads = count.evaluate(site.typical) < 256L * site.session.gpu.multiprocessors ? 128 : 256;
  blocks = ceil_div(count, threads);
  // The grid's first thread always goes on to the wait, which the next kernel relies on.
  const Index block = code.block(blocks);
  first = code.return_unless_below(block * threads + code.thread(threads), count) * width;
  lanes = consecutive_lanes(first, width, shape);
}

Generated generate_element_kernel(const Site& site) {
  IndexWriter code;
  ValueWriter writer(site.session, code, site.node);
  const bool runs_long_loop = site.node.op != Op::Fused;
  const int width = runs_long_loop ? 1 : vector_width(site, product(site.node.type().shape));
  if (const int turns = runs_long_loop ? 1 : turns_for(site, width); turns > 1) {
    return generate_in_turns(site, width, turns);
  }
  const ElementThreads own(site, code, width);
  writer.store_results(own.first, own.lanes);
  return {{finish_kernel(code, runs_long_loop ? "loops" : "elements", own.threads, own.blocks)}};
}

std::unique_ptr<Tactic> make_generated_tactic(const Site& site, Generated generated) {
  return std::make_unique<GeneratedTactic>(site, std::move(generated));
}

void offer_generated(const Site& site, Tactics& tactics) {
  const Site whole = site.whole();
  if (can_generate(whole.node)) tactics.push_back(make_generated_tactic(whole, generate(whole)));
}

}  // namespace propfan::cuda
