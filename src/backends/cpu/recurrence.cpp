// A Recurrence. Either each thread takes some rows of a chain through many steps by itself, or all share each product
// by its columns, so that each keeps a part of the weights in its own cache. The sums are the same both ways.
#include "backends/cpu/cell_program.h"
#include "backends/cpu/panels.h"

namespace propfan::cpu {
namespace {

using std::size_t;

constexpr Index most_task_rows = 48;
constexpr double cache_bytes = 1 << 20;
constexpr double meeting_nanoseconds = 1200;
/// Between checks of the time limit.
constexpr double longest_nanoseconds = 5e6;

/// A panel holds neighbouring columns of one gate.
RightOperand layout_of(const ir::Recurrence& recurrence, size_t product) {
  const Index hidden = recurrence.hidden;
  return {{{recurrence.gates(product), hidden}}, {hidden, recurrence.gates(product) * hidden}, {hidden, 1}};
}

/// What does not depend on the sizes.
struct Prepared {
  Prepared(const Resources& resources, const ir::Node& node) : recurrence(node) {
    for (const ir::Node* product : recurrence.products) {
      first_gates.push_back(gates);
      gates += recurrence.gates(programs.size());
      programs.emplace_back(resources.simd, recurrence, ir::Exprs{product->inputs[0]});
    }
    programs.emplace_back(resources.simd, recurrence, recurrence.outputs());
    for (size_t chain = 0; chain < recurrence.chains; ++chain) {
      for (size_t product = 0; product < recurrence.products.size(); ++product) {
        const ir::Expr right = recurrence.weights_of(chain, product);
        const bool is_constant = right.is(ir::Op::Constant);
        weights.push_back(is_constant ? pack_right(resources, right, layout_of(recurrence, product)) : nullptr);
        if (is_constant) packed_inputs.push_back(recurrence.input(chain, recurrence.weights(product)));
      }
    }
  }

  ir::Recurrence recurrence;
  std::vector<CellProgram> programs;  // for each product's left operand, then for the outputs
  std::vector<Index> first_gates;     // by product
  Index gates = 0;
  std::vector<Packed> weights;  // by chain and product; null for those that are packed in each run
  std::vector<size_t> packed_inputs;
};

class RecurrenceLaunch final : public runtime::Launch {
 public:
  RecurrenceLaunch(const Resources& resources, const Prepared& prepared, SymbolValues symbols)
      : resources_(resources),
        prepared_(prepared),
        recurrence_(prepared.recurrence),
        chains_(static_cast<Index>(recurrence_.chains)),
        products_(std::ssize(recurrence_.products)),
        steps_(recurrence_.steps.evaluate(symbols)),
        batch_(recurrence_.batch.evaluate(symbols)),
        hidden_(recurrence_.hidden),
        padded_(round_up(hidden_, resources.simd.lanes)),
        panels_(divide_up(hidden_, resources.simd.panel_width)) {
    for (const ir::Expr input : recurrence_.node.inputs) {
      axes_.push_back(make_axes(shape_of(input, symbols), strides_of(input, symbols), input.rank()));
    }
    choose_tasks();
    for (const CellProgram& program : prepared.programs) {
      slot_floats_ = std::max(slot_floats_, program.scratch_floats());
    }
    const auto take = [&](Index count) { return std::exchange(floats_, round_up(floats_ + count, line_floats)); };
    take(threads_ * slot_floats_);
    lefts_ = take(chains_ * products_ * 2 * batch_ * padded_);
    sums_ = take(chains_ * batch_ * prepared.gates * padded_);
    for (size_t i = 0; i < prepared.weights.size(); ++i) {
      packed_.push_back(take(prepared.weights[i] ? 0 : recurrence_.gates(i % products_) * hidden_ * padded_));
    }
  }

  [[nodiscard]] size_t workspace_bytes() const override { return floats_ * float_bytes; }

  void run(runtime::Queue& queue, const Arguments& arguments) const override {
    set_up(arguments);
    const Index stages = steps_ * products_;
    const auto advance = [&](Index begin, Index end) {
      parallel_for(threads_, chains_ * row_parts_ * column_parts_, [&](Index number, int slot) {
        const Task task = find_task(number, arguments, slot);
        for (Index stage = begin; stage < end; ++stage) take_stage(task, stage);
      });
    };
    if (stages > 0) advance(-1, 0);
    for (Index stage = 0; stage < stages; stage += stages_at_once_) {
      queue.stopper.check();
      advance(stage, std::min(stage + stages_at_once_, stages));
    }
  }

 private:
  struct Task {
    const Arguments& arguments;
    float* scratch;
    Index chain;
    Index first_row;
    Index rows;
    Index first_panel;
    Index panels;
  };

  /// For one thread's share of a step: some rows, and that fraction of a chain's weights.
  [[nodiscard]] double nanoseconds(Index rows, double fraction) const {
    const double numbers = static_cast<double>(prepared_.gates * hidden_ * padded_) * fraction;
    const double reading = numbers * float_bytes / (numbers * float_bytes > cache_bytes ? 80 : 160);
    const double multiplying = numbers * static_cast<double>(rows) / static_cast<double>(6 * resources_.simd.lanes);
    return std::max(reading, multiplying) + static_cast<double>(rows) * (50 + fraction * static_cast<double>(hidden_));
  }

  void choose_tasks() {
    threads_ = resources_.threads_for(static_cast<double>(steps_ * chains_) * nanoseconds(batch_, 1));
    const Index per_chain = divide_up(threads_, chains_);
    const Index least_parts = divide_up(batch_, most_task_rows);
    const Index row_parts = std::min(batch_, round_up(least_parts, per_chain));
    const auto rounds = [&](Index parts) { return static_cast<double>(divide_up(chains_ * parts, threads_)); };
    const double alone = rounds(row_parts) * nanoseconds(divide_up(batch_, row_parts), 1);

    const Index column_parts = std::min(panels_, divide_up(per_chain, least_parts));
    const double fraction = static_cast<double>(divide_up(panels_, column_parts)) / static_cast<double>(panels_);
    const double shared = rounds(least_parts * column_parts) * nanoseconds(divide_up(batch_, least_parts), fraction) +
                          static_cast<double>(products_) * meeting_nanoseconds;
    row_parts_ = shared < alone ? least_parts : row_parts;
    column_parts_ = shared < alone ? column_parts : 1;
    threads_ = static_cast<int>(std::clamp<Index>(chains_ * row_parts_ * column_parts_, 1, threads_));
    if (column_parts_ == 1) stages_at_once_ = static_cast<Index>(longest_nanoseconds / alone + 1) * products_;
  }

  [[nodiscard]] Task find_task(Index number, const Arguments& arguments, int slot) const {
    const Index columns = number % column_parts_;
    const Index rows = number / column_parts_ % row_parts_;
    const Index first_row = batch_ * rows / row_parts_;
    const Index first_panel = panels_ * columns / column_parts_;
    return {arguments,
            workspace_floats(arguments) + slot * slot_floats_,
            number / column_parts_ / row_parts_,
            first_row,
            batch_ * (rows + 1) / row_parts_ - first_row,
            first_panel,
            panels_ * (columns + 1) / column_parts_ - first_panel};
  }

  /// Copies the first states to the results, where they stay, and packs the weights that are no constants.
  void set_up(const Arguments& arguments) const {
    const Routines& simd = resources_.simd;
    for (size_t chain = 0; chain < recurrence_.chains; ++chain) {
      for (size_t state = 0; state < recurrence_.states; ++state) {
        const size_t input = recurrence_.input(chain, state);
        copy_stretch(static_cast<const std::byte*>(arguments.inputs[input]), axes_[input], float_bytes, 0,
                     batch_ * hidden_, static_cast<std::byte*>(arguments.outputs[recurrence_.result(chain, state)]));
      }
    }
    for (size_t i = 0; i < packed_.size(); ++i) {
      if (prepared_.weights[i]) continue;
      const float* from = floats(arguments, recurrence_.input(i / products_, recurrence_.weights(i % products_)));
      const Index gates = recurrence_.gates(i % products_);
      for (Index item = 0; item < gates * panels_; ++item) {
        const Index gate = item / panels_;
        const Index column = item % panels_ * simd.panel_width;
        simd.pack_panel(from + gate * hidden_ + column, gates * hidden_, 1, hidden_,
                        std::min(simd.panel_width, hidden_ - column),
                        workspace_floats(arguments) + packed_[i] + (gate * padded_ + column) * hidden_);
      }
    }
  }

  /// Other tasks may still read a step's operand while the next one's is written, so there are two of each.
  [[nodiscard]] float* left_row(const Task& task, Index step, Index product, Index row) const {
    const Index matrix = (task.chain * products_ + product) * 2 + step % 2;
    return workspace_floats(task.arguments) + lefts_ + (matrix * batch_ + row) * padded_;
  }

  [[nodiscard]] float* sums_row(const Task& task, Index row) const {
    return workspace_floats(task.arguments) + sums_ + (task.chain * batch_ + row) * prepared_.gates * padded_;
  }

  void multiply(const Task& task, Index step, Index product) const {
    const Index width = resources_.simd.panel_width;
    const auto which = static_cast<size_t>(task.chain * products_ + product);
    const float* weights =
        prepared_.weights[which] ? prepared_.weights[which].get() : workspace_floats(task.arguments) + packed_[which];
    std::array<const float*, most_task_rows> rows;
    for (Index row = 0; row < task.rows; ++row) rows[row] = left_row(task, step, product, task.first_row + row);
    const Run run{0, hidden_};
    PanelProduct part{.rows = std::span(rows).first(task.rows), .runs = {&run, 1}, .stride = prepared_.gates * padded_};
    float* sums = sums_row(task, task.first_row) + prepared_.first_gates[product] * padded_;
    const Index gates = recurrence_.gates(product);
    // Every other step goes backwards, and so starts with the weights that are still in the cache.
    const auto nth = [&](Index n, Index count) { return step % 2 == 0 ? n : count - 1 - n; };
    for (Index gate = 0; gate < gates; ++gate) {
      for (Index panel = 0; panel < task.panels; ++panel) {
        const Index column = (task.first_panel + nth(panel, task.panels)) * width;
        const Index place = nth(gate, gates) * padded_ + column;
        part.panel = weights + place * hidden_;
        part.columns = std::min(width, padded_ - column);
        part.to.data = sums + place;
        resources_.simd.multiply(part);
      }
    }
  }

  /// Stage `step * products + product` multiplies, and goes on up to the next product's operand.
  void take_stage(const Task& task, Index stage) const {
    if (stage >= 0) multiply(task, stage / products_, stage % products_);
    const Index step = (stage + 1) / products_;
    const Index product = (stage + 1) % products_;
    const size_t first_input = recurrence_.input(task.chain, 0);
    const size_t outputs = recurrence_.step.outputs().size();
    const Index first = task.first_panel * resources_.simd.panel_width;
    Cells cells{.inputs = task.arguments.inputs.subspan(first_input),
                .axes = std::span(axes_).subspan(first_input),
                .states = task.arguments.outputs.subspan(recurrence_.result(task.chain, 0)),
                .first = first,
                .count = std::min(task.panels * resources_.simd.panel_width, hidden_ - first)};
    for (cells.row = task.first_row; cells.row < task.first_row + task.rows; ++cells.row) {
      cells.sums = sums_row(task, cells.row);
      if (product == 0 && step > 0) {
        cells.step = step - 1;
        std::array<float*, ir::Recurrence::most_outputs> results;
        for (size_t i = 0; i < outputs; ++i) {
          const Index row = (i < recurrence_.states ? 0 : cells.step * batch_) + cells.row;
          results[i] = static_cast<float*>(cells.states[i]) + row * hidden_ + first;
        }
        prepared_.programs.back().run(cells, std::span(results).first(outputs), task.scratch);
      }
      if (step == steps_) continue;
      cells.step = step;
      float* const left = left_row(task, step, product, cells.row) + first;
      prepared_.programs[product].run(cells, {&left, 1}, task.scratch);
    }
  }

  const Resources& resources_;
  const Prepared& prepared_;
  const ir::Recurrence& recurrence_;
  Index chains_;
  Index products_;
  Index steps_;
  Index batch_;
  Index hidden_;
  Index padded_;
  Index panels_;  // in one gate
  std::vector<Axes> axes_;
  int threads_ = 1;
  Index row_parts_ = 1;
  Index column_parts_ = 1;
  Index stages_at_once_ = 1;
  // The workspace, in floats: each thread's scratch memory, then these.
  Index slot_floats_ = 0;
  Index lefts_ = 0;
  Index sums_ = 0;
  std::vector<Index> packed_;
  Index floats_ = 0;
};

}  // namespace

KernelPtr make_recurrence(const Resources& resources, const ir::Node& node) {
  const auto prepared = std::make_shared<const Prepared>(resources, node);
  const auto plan = [&resources, prepared](SymbolValues symbols) -> LaunchPtr {
    return std::make_unique<RecurrenceLaunch>(resources, *prepared, symbols);
  };
  return make_packed_kernel("steps", plan, prepared->packed_inputs);
}

}  // namespace propfan::cpu
