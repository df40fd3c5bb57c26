// A row of the table is a column of a panel, so each of its words lies in another cache line. That is little beside the
// product, which reads all of them.
#include "backends/cpu/tied_tables.h"

#include "backends/cpu/code_panels.h"
#include "backends/cpu/panels.h"
#include "backends/cpu/weight_views.h"
#include "ir/rewrite.h"
#include "passes/fuse/fuse_weight_codes.h"

namespace propfan::cpu {

using namespace ir;

namespace {

using RowReader = std::function<void(Index row, std::byte* to)>;

RowReader read_codes(const Resources& resources, const Node& gather) {
  return [panels = CodePanels(resources, gather.input(0), QuantisedRows::read(gather.attributes))](
             Index row, std::byte* to) { panels.restore_row(row, to); };
}

RowReader read_floats(const Resources& resources, Expr table) {
  const Index rows = table.dim(0).constant();
  const Index depth = table.dim(1).constant();
  const RightOperand right{
      .batch = {}, .depth = {.size = depth, .stride = 1}, .columns = {.size = rows, .stride = depth}};
  return [right, type = table.element(), panels = pack_narrowest(resources, table, right), &simd = resources.simd](
             Index row, std::byte* to) { read_column(simd, panels, right, row, type, to); };
}

}  // namespace

GraphPtr mark_tied_gathers(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (node.op != Op::Gather || !node.input(0).is(Op::Constant) || node.attributes.integer("axis") != 0) return Expr{};
    for (const Node* reader : rewriter.uses().readers(*node.input(0).node)) {
      const bool has_codes = passes::has_weight_codes(*reader) && reader->input(1) == node.input(0);
      if (!has_codes && (reader->op != Op::View || !is_tied_view(reader->result()))) continue;
      Attributes attributes = Attributes(node.attributes).set_int("tied", 1);
      if (has_codes) attributes = QuantisedRows::read(reader->attributes).written_to(attributes);
      return rewriter.graph().add(Op::Gather, rewriter.inputs(node), attributes).result();
    }
    return Expr{};
  });
}

KernelPtr make_tied_gather(const Resources& resources, const Node& node) {
  const Expr table = node.input(0);
  const RowReader read =
      has_quantised_rows(node.attributes) ? read_codes(resources, node) : read_floats(resources, table);
  const auto plan = [&resources, &node, table, read](SymbolValues symbols) {
    const Index rows = table.dim(0).constant();
    const Index row_bytes = table.dim(1).constant() * static_cast<Index>(size_of(table.element()));
    const bool is_wide = node.input(1).element() == DataType::int64;
    const Split split(resources, element_count(shape_of(node.input(1), symbols)), static_cast<double>(row_bytes));
    return make_launch([=, &node](const Arguments& arguments) {
      split.run([&](Index begin, Index end, int /*slot*/) {
        for (Index item = begin; item < end; ++item) {
          const Index index = is_wide ? static_cast<const std::int64_t*>(arguments.inputs[1])[item]
                                      : static_cast<const std::int32_t*>(arguments.inputs[1])[item];
          read(checked_index(node, index, rows), static_cast<std::byte*>(arguments.outputs[0]) + (item * row_bytes));
        }
      });
    });
  };
  return make_packed_kernel("tied", plan, {0});
}

}  // namespace propfan::cpu
