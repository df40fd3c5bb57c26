// The kernel between the products, and the launches of all steps.
#include "backends/cuda/tactics/stepwise.h"

#include <algorithm>
#include <mutex>

#include "backends/cuda/codegen/cell_writer.h"
#include "backends/cuda/tuning/selection.h"
#include "ir/build.h"

namespace propfan::cuda {
namespace {

using ir::Recurrence;
using std::int64_t;
using std::size_t;

/// Where each chain's left operand and sums of each product lie in the workspace.
class Places {
 public:
  explicit Places(const Recurrence& recurrence) {
    for (const ir::Node* product : recurrence.products) {
      for (const ir::Expr matrix : {product->inputs[0], product->result()}) {
        starts_.push_back(chain_bytes_);
        const Dim bytes = propfan::product(matrix.shape()) * static_cast<int64_t>(size_of(matrix.element()));
        chain_bytes_ = chain_bytes_ + ceil_div(bytes, runtime::memory_alignment) * runtime::memory_alignment;
      }
    }
  }

  [[nodiscard]] Index left(const Index& chain, size_t product) const {
    return chain * chain_bytes_ + starts_[2 * product];
  }
  [[nodiscard]] Index sums(const Index& chain, size_t product) const {
    return chain * chain_bytes_ + starts_[2 * product + 1];
  }

 private:
  Dims starts_;
  Dim chain_bytes_;
};

/// It computes the left operand of the product `stage` in the step `step`, its first two requests. For product 0 it
/// first finishes the step before.
GeneratedKernel generate_cell_kernel(const Site& site) {
  const Recurrence recurrence(site.node);
  const Places places(recurrence);
  IndexWriter code;
  code.request("Index", "step", 0);
  code.request("int", "stage", 0);
  const std::string workspace = code.request_pointer("char", "workspace", Parameter::workspace());
  CellWriter writer(site, code, "blockIdx.y");
  const Dim count = recurrence.batch * recurrence.hidden;
  const Index block = code.block(ceil_div(count, 256));
  const Index place = code.return_unless_below(block * 256 + code.thread(256), count);
  const Index step = code.variable("step", recurrence.steps + 1, true);
  const Indices position = split_position(place, {recurrence.batch, recurrence.hidden});
  Cell cell{position[0], position[1]};

  const auto type_of = [&](size_t product) { return recurrence.products[product]->type().element; };
  const auto pointer = [&](size_t product, const Index& offset) {
    return text("reinterpret_cast<{}::Stored*>({} + {})", type_name(type_of(product)), workspace, code.index(offset));
  };
  const CellWriter::Sums sums = [&](const Recurrence::Gate& gate) {
    const Index column = (cell.row * recurrence.gates(gate.product) + gate.number) * recurrence.hidden + cell.unit;
    return writer.load(pointer(gate.product, places.sums(writer.chain(), gate.product)), type_of(gate.product), column);
  };
  code.open("if (stage == 0 && step == 0)");
  writer.load_first_states(cell);
  writer.store_states(cell);
  code.close();
  writer.load_states(cell);
  code.open("if (stage == 0 && step > 0)");
  writer.load_streams(cell, step - 1);
  writer.finish_step(cell, sums, step - 1);
  writer.store_states(cell);
  code.close();
  for (size_t product = 0; product < recurrence.products.size(); ++product) {
    code.open(text("if (stage == {} && step < {})", product, code.index(recurrence.steps)));
    writer.load_streams(cell, step);
    const std::string left = writer.left_operand(cell, sums, product);
    code.line(text("{}[thread_index()] = {}::encode({});", pointer(product, places.left(writer.chain(), product)),
                   type_name(type_of(product)), left));
    code.close();
  }
  return finish_cell_kernel(code, "cells", ceil_div(count, 256));
}

class StepwiseLaunch final : public runtime::Launch {
 public:
  struct Product {
    std::unique_ptr<Launch> launch;
    size_t stage;
    size_t weights;  // among the inputs
    int64_t left;    // in the workspace
    int64_t sums;
  };

  /// The products' own workspace starts at `scratch`.
  StepwiseLaunch(KernelCall cells, std::vector<Product> products, int64_t steps, int64_t scratch)
      : cells_(std::move(cells)), products_(std::move(products)), steps_(steps), scratch_(scratch) {
    cells_.function->prepare();
  }

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    auto* workspace = static_cast<std::byte*>(arguments.workspace);
    KernelCall cells = cells_;
    const auto run_cells = [&](int64_t step, size_t stage) {
      cells.parameters[1] = step;
      cells.parameters[2] = static_cast<int64_t>(stage);
      cells.run(Queue::of(queue), arguments);
    };
    for (int64_t step = 0; step < steps_; ++step) {
      size_t stages = 0;
      for (const Product& product : products_) {
        if (product.stage == stages) run_cells(step, stages++);
        const std::array<void*, 2> inputs = {workspace + product.left, arguments.inputs[product.weights]};
        const std::array<void*, 1> outputs = {workspace + product.sums};
        product.launch->run(queue, {inputs, outputs, workspace + scratch_});
      }
    }
    run_cells(steps_, 0);
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    size_t most = 0;
    for (const Product& product : products_) most = std::max(most, product.launch->workspace_bytes());
    return scratch_ + most;
  }

 private:
  KernelCall cells_;
  std::vector<Product> products_;
  int64_t steps_;
  int64_t scratch_;
};

class Stepwise final : public Tactic {
 public:
  explicit Stepwise(const Site& site)
      : Tactic("recurrence stepwise"),
        session_(site.session),
        recurrence_(site.node),
        typical_(site.typical.begin(), site.typical.end()) {}

  /// Chooses the products' kernels too.
  [[nodiscard]] std::vector<const Function*> functions() const override {
    std::call_once(prepared_, [&] {
      kernel_ = generate_cell_kernel({session_, recurrence_.node, {}});
      graph_.reserve_symbols(recurrence_.node.graph->symbol_count());
      graph_.current_sources = recurrence_.node.sources;
      std::vector<const ir::Node*> nodes;
      for (size_t i = 0; i < recurrence_.products.size() * recurrence_.chains; ++i) {
        const ir::Expr weights = recurrence_.node.inputs[weights_input(i)];
        const ir::Expr left = graph_.add_input("", recurrence_.products[i / recurrence_.chains]->inputs[0].type());
        const ir::Expr right = weights.is(ir::Op::Constant) ? constant(graph_, weights->attributes.tensor("value"))
                                                            : graph_.add_input("", weights.type());
        nodes.push_back(&graph_.add(ir::Op::MatMul, {left, right}));
      }
      products_ = select_kernels(session_, nodes, typical_);
    });
    return {&session_.compiler.function(kernel_.name, kernel_.source)};
  }

  [[nodiscard]] bool reads_input(size_t index) const override {
    for (size_t i = 0; i < products_.size(); ++i) {
      if (weights_input(i) == index) return products_[i]->reads_input(1);
    }
    return true;
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const Function& function = *functions()[0];
    KernelCall cells = call_of(kernel_, function, 0, symbols);
    cells.geometry.grid[1] = static_cast<unsigned>(recurrence_.chains);
    const Places places(recurrence_);
    std::vector<StepwiseLaunch::Product> products;
    for (size_t i = 0; i < products_.size(); ++i) {
      const size_t stage = i / recurrence_.chains;
      const auto chain = static_cast<int64_t>(i % recurrence_.chains);
      products.push_back({products_[i]->plan(symbols), stage, weights_input(i),
                          places.left(chain, stage).offset().evaluate(symbols),
                          places.sums(chain, stage).offset().evaluate(symbols)});
    }
    return std::make_unique<StepwiseLaunch>(
        std::move(cells), std::move(products), recurrence_.steps.evaluate(symbols),
        places.left(static_cast<int64_t>(recurrence_.chains), 0).offset().evaluate(symbols));
  }

 private:
  /// Of that one of `products_`.
  [[nodiscard]] size_t weights_input(size_t index) const {
    return recurrence_.input(index % recurrence_.chains, recurrence_.weights(index / recurrence_.chains));
  }

  Session& session_;
  Recurrence recurrence_;
  std::vector<int64_t> typical_;
  mutable std::once_flag prepared_;
  mutable GeneratedKernel kernel_;
  mutable ir::Graph graph_;
  mutable std::vector<std::unique_ptr<runtime::Kernel>> products_;  // by product, then by chain
};

}  // namespace

std::unique_ptr<Tactic> make_stepwise(const Site& site) { return std::make_unique<Stepwise>(site); }

double estimate_stepwise_cycles(const Site& site, int64_t batch) {
  const Recurrence recurrence(site.node);
  const Gpu& gpu = site.session.gpu;
  double cycles = 0;
  for (const ir::Node* node : recurrence.products) {
    const DataType type = node->type().element;
    const auto bytes = static_cast<double>(size_of(type));
    const auto weights = static_cast<double>(product(node->inputs[1].shape()).constant());
    const bool has_tensor_cores = uses_tensor_cores(*node, site.session.options.precision) && gpu.multiplies(type);
    // Products so small reach about 44% of the peak.
    const double rate =
        0.44 * gpu.multiprocessors * (has_tensor_cores ? 2 * gpu.float16_rate / bytes : gpu.float32_rate);
    const double uncached = std::max((weights * bytes * static_cast<double>(recurrence.chains)) - gpu.cache_bytes, 0.0);
    const double fetching = std::min(uncached, weights * bytes) / std::max(gpu.memory_bytes_per_cycle, 1.0);
    const double work = std::max(weights * static_cast<double>(std::max<int64_t>(batch, 48)) / rate, fetching);
    cycles += 3000 + static_cast<double>(recurrence.chains) * (5000 + work);
  }
  return cycles;
}

}  // namespace propfan::cuda
