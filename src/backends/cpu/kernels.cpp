// What all kernels share.
#include "backends/cpu/kernels.h"

#include "eval/evaluate.h"
#include "ir/build.h"

namespace propfan::cpu {
namespace {

class FunctionKernel final : public runtime::Kernel {
 public:
  FunctionKernel(std::string tactic, std::function<LaunchPtr(SymbolValues)> plan, std::vector<std::size_t> packed)
      : tactic_(std::move(tactic)), plan_(std::move(plan)), packed_(std::move(packed)) {}

  [[nodiscard]] LaunchPtr plan(SymbolValues symbols) const override { return plan_(symbols); }
  [[nodiscard]] std::string tactic() const override { return tactic_; }
  [[nodiscard]] bool reads_input(std::size_t index) const override { return std::ranges::count(packed_, index) == 0; }

 private:
  std::string tactic_;
  std::function<LaunchPtr(SymbolValues)> plan_;
  std::vector<std::size_t> packed_;
};

class EvaluatedLaunch final : public runtime::Launch {
 public:
  EvaluatedLaunch(const ir::Node& node, SymbolValues symbols) : node_(node), symbols_(symbols.begin(), symbols.end()) {}

  void run(runtime::Queue& queue, const Arguments& arguments) const override {
    eval::evaluate(node_, symbols_, arguments.inputs, arguments.outputs, queue.random_keys(),
                   [&] { queue.stopper.check(); });
  }

 private:
  const ir::Node& node_;
  std::vector<Index> symbols_;
};

}  // namespace

KernelPtr make_kernel(std::string tactic, std::function<LaunchPtr(SymbolValues)> plan, bool packed) {
  return make_packed_kernel(std::move(tactic), std::move(plan), std::vector<std::size_t>(packed ? 1 : 0, 1));
}

KernelPtr make_packed_kernel(std::string tactic, std::function<LaunchPtr(SymbolValues)> plan,
                             std::vector<std::size_t> packed) {
  return std::make_unique<FunctionKernel>(std::move(tactic), std::move(plan), std::move(packed));
}

LaunchPtr plan_evaluated(const ir::Node& node, SymbolValues symbols) {
  return std::make_unique<EvaluatedLaunch>(node, symbols);
}

Shape strides_of(ir::Expr x, SymbolValues symbols) {
  if (x.is(ir::Op::View)) return evaluate(x->attributes.dims("strides"), symbols);
  Shape strides = shape_of(x, symbols);
  Index extent = 1;
  for (std::size_t axis = strides.size(); axis-- > 0;) extent *= std::exchange(strides[axis], extent);
  return strides;
}

Index count_of(const Shape& shape, std::size_t begin, std::size_t end) {
  Index count = 1;
  for (std::size_t axis = begin; axis < end; ++axis) count *= shape[axis];
  return count;
}

const float* constant_floats(ir::Expr x) {
  return x.is(ir::Op::Constant) ? x->attributes.tensor("value").data<float>() : nullptr;
}

void fail_index(const ir::Node& node, Index index, Index size) {
  fail(ErrorCode::invalid_input, "{}: index {} is out of range for an axis of size {}", describe(node), index, size);
}

Activation find_activation(const Routines& simd, const ir::Node& node) {
  const std::optional<ir::Scalar> op = terms_of(node).activation;
  if (!op) return {};
  if (op == ir::Scalar::relu) return {Activation::Clamp::relu};
  if (op == ir::Scalar::relu6) return {Activation::Clamp::relu6};
  const ActivationFunction function = simd.find_activation(*op);
  PROPFAN_ASSERT(function != nullptr);
  return {.function = function};
}

}  // namespace propfan::cpu
