// Another tactic, and then kernels/row_moments.cuh.
#include "backends/cuda/tactics/row_moments.h"

#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/tactics/definitions.h"
#include "ir/body.h"

namespace propfan::cuda {
namespace {

const Function& moments_function(Session& session, DataType type) {
  return session.compiler.from_file("row_moments.cuh", "row_moments", Definitions().type("Type", type).source());
}

class MomentsLaunch final : public runtime::Launch {
 public:
  MomentsLaunch(std::unique_ptr<Launch> product, const KernelCall& moments)
      : product_(std::move(product)), moments_(make_launch({moments})) {}

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    product_->run(queue, arguments);
    moments_->run(queue, arguments);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return product_->workspace_bytes(); }

 private:
  std::unique_ptr<Launch> product_;
  std::unique_ptr<Launch> moments_;
};

class ThenMoments final : public WrappedTactic {
 public:
  ThenMoments(const Site& site, std::unique_ptr<Tactic> product)
      : WrappedTactic("then moments", moments_function(site.session, site.node.type().element), std::move(product)),
        session_(site.session),
        rows_(site.node.type()) {}

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    std::unique_ptr<runtime::Launch> launch = inner().plan(symbols);
    return launch ? std::make_unique<MomentsLaunch>(std::move(launch), moments_call(session_, rows_, symbols))
                  : nullptr;
  }

 private:
  Session& session_;
  ir::Type rows_;
};

}  // namespace

std::shared_ptr<const ir::Node> without_moments(const ir::Node& node) {
  const ir::Graph& whole = *node.graphs[0];
  const auto body = std::make_shared<ir::Graph>();
  body->reserve_symbols(whole.symbol_count());
  ir::Exprs inputs;
  for (const ir::Port& port : whole.inputs()) inputs.push_back(body->add_input("", port.value.type()));
  body->add_output("", copy_body(whole, inputs));
  body->prune();
  const auto copy = std::make_shared<ir::Node>(node);
  copy->types.resize(1);
  copy->graphs = {body};
  return copy;
}

KernelCall moments_call(Session& session, const ir::Type& rows, SymbolValues symbols) {
  const std::int64_t slots = rows.shape.back().constant() / moment_columns;
  const std::int64_t count = product(rows.shape).evaluate(symbols) / moment_columns;
  return {&moments_function(session, rows.element),
          threads_for(count, 128),
          {Parameter::output(0), Parameter::output(1), count / slots, slots}};
}

std::unique_ptr<Tactic> then_moments(const Site& site, std::unique_ptr<Tactic> product) {
  return std::make_unique<ThenMoments>(site, std::move(product));
}

}  // namespace propfan::cuda
