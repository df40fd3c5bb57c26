// A product with quantised weights, in one of three ways. With the left operand rounded to int8, all sums within a
// block are of integers. Else a row or two meet each weight as it is widened in a register, and more rows share a
// stretch of a panel that each task widens into the cache.
#include "backends/cpu/code_product.h"

#include "backends/cpu/code_panels.h"
#include "backends/cpu/product.h"
#include "eval/dequantise.h"

namespace propfan::cpu {
namespace {

constexpr Index most_streamed_rows = 2;
/// A band of rounded rows stays in the second cache level while the panels pass.
constexpr Index band_rows = 64;
/// The integer sums of a longer block could overflow.
constexpr Index longest_rounded_block = 1 << 15;

struct Problem {
  const Resources& resources;
  const CodePanels& panels;
  Index rows;
  Index depth;
  Index columns;
  Activation activation;

  /// Shares out each band of rows times each panel, where a row and a line of the panel take that long.
  [[nodiscard]] Split split(double nanoseconds) const {
    constexpr Index rows_like_reading = 7;  // from memory
    const auto units = static_cast<double>((std::min(rows, band_rows) + rows_like_reading) * panels[0].lines());
    return {resources, divide_up(rows, band_rows) * panels.count(), units * nanoseconds};
  }

  /// Calls `multiply(panel, first row, result)` for each item of a `split`.
  template <class Multiply>
  void run(const Split& items, const Arguments& arguments, const Multiply& multiply) const {
    const Destination to = destination(arguments, activation);
    const Index width = panels.routines().panel_width;
    const Index count = panels.count();
    items.run([&](Index begin, Index end, int /*slot*/) {
      for (Index item = begin; item < end; ++item) {
        const Index row = item / count * band_rows;
        const Index column = item % count * width;
        multiply(panels[item % count], row,
                 CodeResult{.to = to.at(row * columns, column),
                            .stride = columns,
                            .rows = std::min(band_rows, rows - row),
                            .columns = std::min(width, columns - column)});
      }
    });
  }
};

LaunchPtr plan_rounded(const Problem& problem) {
  const CodePanel form = problem.panels[0];
  const Index stride = form.padded_depth();
  const Index block_count = form.blocks();
  const Split rounding(problem.resources, problem.rows, static_cast<double>(problem.depth) / 3);
  const Split items = problem.split(0.6);
  const auto run = [=](const Arguments& arguments) {
    const WeightCodeRoutines& routines = problem.panels.routines();
    auto* codes = static_cast<std::int8_t*>(arguments.workspace);
    auto* blocks = reinterpret_cast<LeftBlock*>(codes + (problem.rows * stride));
    rounding.run([&](Index begin, Index end, int /*slot*/) {
      for (Index row = begin; row < end; ++row) {
        routines.round_left(form, floats(arguments, 0) + (row * problem.depth), problem.depth, codes + (row * stride),
                            blocks + (row * block_count));
      }
    });
    problem.run(items, arguments, [&](const CodePanel& panel, Index row, const CodeResult& result) {
      routines.multiply_bytes(panel, codes + (row * stride), blocks + (row * block_count), result);
    });
  };
  return make_launch(run, problem.rows * (stride + (block_count * Index{sizeof(LeftBlock)})));
}

LaunchPtr plan_streamed(const Problem& problem) {
  const Index stride = problem.panels[0].padded_depth();
  const Split items = problem.split(0.8);
  const auto run = [=](const Arguments& arguments) {
    float* left = workspace_floats(arguments);
    for (Index row = 0; row < problem.rows; ++row) {
      float* end = std::copy_n(floats(arguments, 0) + (row * problem.depth), problem.depth, left + (row * stride));
      std::fill_n(end, stride - problem.depth, 0.0F);
    }
    problem.run(items, arguments, [&](const CodePanel& panel, Index row, const CodeResult& result) {
      problem.panels.routines().multiply_floats(panel, left + (row * stride), result);
    });
  };
  return make_launch(run, problem.rows * stride * float_bytes);
}

LaunchPtr plan_widened(const Problem& problem) {
  const auto widen = [problem](Index first, Index depth, Index column, Index columns, float* to) {
    const WeightCodeRoutines& routines = problem.panels.routines();
    const Index stride = round_up(columns, problem.resources.simd.lanes);
    for (Index at = 0; at < stride; at += routines.panel_width) {
      routines.widen(problem.panels[(column + at) / routines.panel_width], first, depth,
                     std::min(routines.panel_width, stride - at), to + at, stride);
    }
  };
  const Product product(problem.resources,
                        {.left_batch = {},
                         .left_rows = {{.size = problem.rows, .stride = problem.depth}},
                         .left_runs = {{.offset = 0, .length = problem.depth}},
                         .right = {.batch = {}, .depth = {.size = problem.depth}, .columns = {.size = problem.columns}},
                         .result_row_stride = problem.columns,
                         .make_panel = widen},
                        {});
  const auto run = [=](const Arguments& arguments, const Finish& finish) {
    product.run(floats(arguments, 0), nullptr, destination(arguments, problem.activation), workspace_floats(arguments),
                finish);
  };
  return make_product_launch(run, product.workspace_floats() * float_bytes, product.has_bands());
}

}  // namespace

KernelPtr make_code_product(const Resources& resources, const ir::Node& node, bool may_round) {
  const auto layout = ir::QuantisedRows::read(node.attributes);
  const auto panels = std::make_shared<const CodePanels>(resources, node.input(1), layout);
  const bool rounds = may_round && node.attributes.has("accuracy_level") &&
                      node.attributes.integer("accuracy_level") == 4 &&
                      layout.bits <= panels->routines().most_integer_bits && layout.block <= longest_rounded_block;
  const auto plan = [&resources, &node, panels, layout, rounds](SymbolValues symbols) {
    const Shape shape = shape_before_rest(node, symbols);
    const Problem problem{.resources = resources,
                          .panels = *panels,
                          .rows = count_of(shape, 0, shape.size() - 1),
                          .depth = layout.columns,
                          .columns = shape.back(),
                          .activation = find_activation(resources.simd, node)};
    if (rounds) return plan_rounded(problem);
    return problem.rows <= most_streamed_rows ? plan_streamed(problem) : plan_widened(problem);
  };
  return make_kernel(rounds ? "codes by int8" : "codes by floats", plan, true);
}

KernelPtr make_dequantise(const Resources& resources, const ir::Node& node) {
  return make_kernel("rows", [&resources, &node](SymbolValues symbols) {
    const auto layout = ir::QuantisedRows::read(node.attributes);
    const DataType type = node.type().element;
    const Index result_bytes = layout.columns * static_cast<Index>(size_of(type));
    const Split split(resources, element_count(shape_of(node.result(), symbols)) / layout.columns,
                      static_cast<double>(layout.columns));
    return make_launch([=](const Arguments& arguments) {
      split.run([&](Index begin, Index end, int /*slot*/) {
        eval::dequantise_rows(layout, static_cast<const std::byte*>(arguments.inputs[0]) + (begin * layout.row_bytes()),
                              static_cast<std::byte*>(arguments.outputs[0]) + (begin * result_bytes), type,
                              end - begin);
      });
    });
  });
}

}  // namespace propfan::cpu
