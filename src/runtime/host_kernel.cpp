// Computing a program's node with the evaluator.
#include "runtime/host_kernel.h"

#include "eval/evaluate.h"

namespace propfan::runtime {
namespace {

class HostLaunch final : public Launch {
 public:
  HostLaunch(const ir::Node& node, SymbolValues symbols) : node_(node), symbols_(symbols.begin(), symbols.end()) {}

  void run(Queue& queue, const Arguments& arguments) const override {
    evaluate_on_host(node_, symbols_, arguments, queue.random_keys());
  }

 private:
  const ir::Node& node_;
  std::vector<std::int64_t> symbols_;
};

class HostKernel final : public Kernel {
 public:
  explicit HostKernel(const ir::Node& node) : node_(node) {}

  [[nodiscard]] std::unique_ptr<Launch> plan(SymbolValues symbols) const override {
    return std::make_unique<HostLaunch>(node_, symbols);
  }
  [[nodiscard]] std::string tactic() const override { return "reference"; }

 private:
  const ir::Node& node_;
};

}  // namespace

void evaluate_on_host(const ir::Node& node, SymbolValues symbols, const Arguments& arguments,
                      ir::RandomKeys random_keys) {
  std::vector<const void*> inputs(arguments.inputs.begin(), arguments.inputs.end());
  std::vector<Tensor> gathered;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ir::Expr input = node.inputs[i];
    if (!input || !input.is(ir::Op::View)) continue;
    const TensorView view = {arguments.inputs[i], input.element(), evaluate(input.shape(), symbols),
                             evaluate(input->attributes.dims("strides"), symbols)};
    inputs[i] = gathered.emplace_back(Tensor::copy_of(view)).data();
  }
  eval::evaluate(node, symbols, inputs, arguments.outputs, random_keys);
}

std::unique_ptr<Kernel> make_host_kernel(const ir::Node& node) { return std::make_unique<HostKernel>(node); }

}  // namespace propfan::runtime
