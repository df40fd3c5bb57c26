// The product writes into the node's result, and the rest works on that in place. If the result has another size or
// type, as after a gate, the product writes into the workspace.
#include "backends/cpu/rest.h"

#include "backends/cpu/float_mode.h"
#include "backends/cpu/region.h"
#include "ir/body.h"
#include "passes/match.h"

namespace propfan::cpu {
namespace {

constexpr Index line_bytes = line_floats * float_bytes;

class BandedFunctionLaunch final : public BandedLaunch {
 public:
  BandedFunctionLaunch(BandedFunction function, Index bytes) : function_(std::move(function)), bytes_(bytes) {}

  void run_bands(const Arguments& arguments, const Finish& finish) const override { function_(arguments, finish); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return bytes_; }

 private:
  BandedFunction function_;
  Index bytes_;
};

/// A region with the node's inputs, and after them one for the product with its terms.
ir::GraphPtr cut_rest(const ir::Node& node) {
  const ir::Graph& body = *node.graphs[0];
  const ir::Expr finished = ir::Product(node).finished;
  auto rest = std::make_shared<ir::Graph>();
  rest->reserve_symbols(body.symbol_count());
  ir::Exprs inputs;
  for (const ir::Port& port : body.inputs()) inputs.push_back(rest->add_input("", port.value.type()));
  const ir::Expr sums = rest->add_input("", finished.type());
  const auto given = [&](const ir::Node& inner) {
    if (inner.op == ir::Op::Input) return inputs[input_index(inner)];
    return &inner == finished.node ? sums : ir::Expr{};
  };
  rest->add_output("", copy_body(body, *rest, given));
  return rest;
}

class RestLaunch final : public runtime::Launch {
 public:
  RestLaunch(const Resources& resources, const ir::Node& node, const ir::Graph& rest, SymbolValues symbols,
             LaunchPtr product, bool keeps_denormals)
      : product_(std::move(product)),
        banded_(dynamic_cast<const BandedLaunch*>(product_.get())),
        region_(resources, node, rest, symbols),
        keeps_denormals_(keeps_denormals),
        sum_count_(element_count(shape_before_rest(node, symbols))),
        sums_for_each_(sum_count_ / std::max<Index>(region_.last_pass().count, 1)),
        is_in_place_(sums_for_each_ == 1 && node.type().element == DataType::float32 &&
                     passes::without_reshapes(rest.outputs()[0].value).is(ir::Op::Map)),
        slots_(banded_ != nullptr ? resources.threads : 0),
        slot_bytes_(line_bytes + region_.last_pass().scratch_bytes),
        slots_offset_(round_up(region_.workspace_bytes(), line_bytes)),
        sums_offset_(slots_offset_ + (slots_ * slot_bytes_)),
        product_offset_(sums_offset_ + (is_in_place_ ? 0 : round_up(sum_count_ * float_bytes, line_bytes))) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return product_offset_ + product_->workspace_bytes(); }

  void run(runtime::Queue& queue, const Arguments& arguments) const override {
    if (sum_count_ == 0) return;
    auto* workspace = static_cast<std::byte*>(arguments.workspace);
    const std::array<void*, 1> sums = {is_in_place_ ? arguments.outputs[0] : workspace + sums_offset_};
    const Arguments of_product{.inputs = arguments.inputs, .outputs = sums, .workspace = workspace + product_offset_};
    std::vector<void*> inputs(arguments.inputs.size() + 1, sums[0]);
    std::ranges::copy(arguments.inputs, inputs.begin());
    const Arguments of_rest{.inputs = inputs, .outputs = arguments.outputs, .workspace = workspace};
    if (banded_ == nullptr) {
      product_->run(queue, of_product);
      const FloatMode mode(keeps_denormals_);
      region_.run(of_rest);
      return;
    }
    prepare(of_rest);
    banded_->run_bands(of_product, [this, &of_rest](const float* results, Index count, int slot) {
      finish(of_rest, results - static_cast<const float*>(of_rest.inputs.back()), count, slot);
    });
  }

 private:
  /// A slot's first cache line says whether its scratch memory, which follows, has been set up in this run.
  [[nodiscard]] std::byte* memory_of(const Arguments& arguments, Index slot) const {
    return static_cast<std::byte*>(arguments.workspace) + slots_offset_ + (slot * slot_bytes_);
  }

  void prepare(const Arguments& arguments) const {
    const FloatMode mode(keeps_denormals_);
    region_.run_earlier_passes(arguments);
    for (Index slot = 0; slot < slots_; ++slot) *memory_of(arguments, slot) = std::byte{0};
  }

  void finish(const Arguments& arguments, Index first, Index count, int slot) const {
    const FloatMode mode(keeps_denormals_);
    std::byte* memory = memory_of(arguments, slot);
    const Pass& pass = region_.last_pass();
    if (std::exchange(*memory, std::byte{1}) == std::byte{0}) region_.set_up(pass, arguments, memory + line_bytes);
    region_.sweep(pass, arguments, memory + line_bytes, first / sums_for_each_, (first + count) / sums_for_each_);
  }

  LaunchPtr product_;
  const BandedLaunch* banded_;  // the same, or null
  Region region_;
  bool keeps_denormals_;
  Index sum_count_;
  Index sums_for_each_;  // result: 2 in a gate
  bool is_in_place_;
  Index slots_;
  Index slot_bytes_;
  // The workspace holds the region's own, the slots, the sums, and the product's own.
  Index slots_offset_;
  Index sums_offset_;
  Index product_offset_;
};

}  // namespace

LaunchPtr make_product_launch(BandedFunction function, Index workspace_bytes, bool has_bands) {
  if (has_bands) return std::make_unique<BandedFunctionLaunch>(std::move(function), workspace_bytes);
  return make_launch([function = std::move(function)](const Arguments& arguments) { function(arguments, {}); },
                     workspace_bytes);
}

Shape shape_before_rest(const ir::Node& node, SymbolValues symbols) {
  return shape_of(node.op == ir::Op::Product ? core_of(node)->result() : node.result(), symbols);
}

KernelPtr add_rest(const Resources& resources, const ir::Node& node, KernelPtr product, bool keeps_denormals) {
  const std::shared_ptr<const runtime::Kernel> kernel = std::move(product);
  std::vector<std::size_t> packed;
  for (std::size_t input = 0; input < node.inputs.size(); ++input) {
    if (!kernel->reads_input(input)) packed.push_back(input);
  }
  const auto plan = [&resources, &node, kernel, keeps_denormals, rest = cut_rest(node)](SymbolValues symbols) {
    return std::make_unique<RestLaunch>(resources, node, *rest, symbols, kernel->plan(symbols), keeps_denormals);
  };
  return make_packed_kernel(kernel->tactic(), plan, std::move(packed));
}

}  // namespace propfan::cpu
