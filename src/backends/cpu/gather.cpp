// Gather, as copies of bytes. Two along neighbouring axes, as in padding or resizing an image, are one copy.
#include <cstring>

#include "backends/cpu/gather_sum.h"
#include "backends/cpu/strided.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cpu {
namespace {

using ir::Expr;
using ir::Op;

/// Rows that follow one another in a Gather's table and in its result.
struct Stretch {
  Index first;
  Index count;
};

/// Writes at most `most` stretches, and returns their number, or 0 if there are more.
template <class Integer>
Index find_stretches(const ir::Node& node, std::span<const Integer> indices, Index size, Stretch* to, Index most) {
  Index count = 0;
  for (const Index index : indices) {
    const Index row = checked_index(node, index, size);
    if (count == 0 || to[count - 1].first + to[count - 1].count != row) {
      if (count == most) return 0;
      to[count++] = {row, 0};
    }
    ++to[count - 1].count;
  }
  return count;
}

template <class Integer>
LaunchPtr plan_gather(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.input(0), symbols);
  const Index axis = node.attributes.integer("axis");
  const Index size = shape[axis];
  const Index outer = count_of(shape_of(node.result(), symbols), 0, axis);
  // Of a pair: the size of the earlier axis, and how many are picked from it.
  const Index lines = node.input(2) ? shape[axis - 1] : 0;
  const Index picks = node.input(2) ? node.input(2).dim(0).evaluate(symbols) : 0;
  const Index count = element_count(shape_of(node.input(1), symbols));
  const Index row_bytes = count_of(shape, axis + 1, shape.size()) * static_cast<Index>(size_of(node.type().element));
  const Split by_row(resources, outer * count, 0.7 + 0.05 * static_cast<double>(row_bytes));
  // Indices that serve many tables, as in padding by reflection, are worth a search for stretches.
  const Index most_stretches = outer >= 8 && row_bytes < 256 ? count / 6 : 0;
  const Split by_table(resources, outer, 0.05 * static_cast<double>(count * row_bytes));

  const auto run = [=, &node](const Arguments& arguments) {
    const auto table_at = [&](Index table) {
      if (picks > 0) {
        const Index line = static_cast<const Index*>(arguments.inputs[2])[table % picks];
        table = table / picks * lines + checked_index(node, line, lines);
      }
      return static_cast<const std::byte*>(arguments.inputs[0]) + table * size * row_bytes;
    };
    const std::span indices(static_cast<const Integer*>(arguments.inputs[1]), count);
    auto* result = static_cast<std::byte*>(arguments.outputs[0]);
    auto* stretches = static_cast<Stretch*>(arguments.workspace);
    const Index found = find_stretches(node, indices, size, stretches, most_stretches);
    with_size(row_bytes, [&](auto bytes) {
      if (found > 0) {
        return by_table.run([&](Index begin, Index end, int /*slot*/) {
          std::byte* to = result + begin * count * bytes;
          for (Index table = begin; table < end; ++table) {
            const std::byte* start = table_at(table);
            for (const Stretch stretch : std::span(stretches, found)) {
              const std::byte* from = start + stretch.first * bytes;
              stretch.count == 1 ? std::memcpy(to, from, bytes) : std::memcpy(to, from, stretch.count * bytes);
              to += stretch.count * bytes;
            }
          }
        });
      }
      by_row.run([&](Index begin, Index end, int /*slot*/) {
        std::byte* to = result + begin * bytes;
        for (Index table = begin / count, rows = size; table * count < end; ++table) {
          const std::byte* from = table_at(table);
          const Index first = std::max<Index>(begin - table * count, 0);
          for (const Index index : indices.subspan(first, std::min(count, end - table * count) - first)) {
            std::memcpy(std::exchange(to, to + bytes), from + checked_index(node, index, rows) * bytes, bytes);
          }
        }
      });
    });
  };
  return make_launch(run, most_stretches * Index{sizeof(Stretch)});
}

/// The Fused node's inputs are the table and the indices for the later axis, as a Gather's, and those for the earlier.
Expr fuse(ir::Rewriter& rewriter, const ir::Node& node) {
  const auto suits = [](Expr x) {
    return x.is(Op::Gather) && x->input(1).rank() == 1 && x->input(1).element() == DataType::int64 &&
           x.element() != DataType::string;
  };
  const Expr first = node.input(0);
  if (!suits(node.result()) || !suits(first) || !rewriter.uses().has_one_reader(first)) return {};
  const Index axis = std::max(node.attributes.integer("axis"), first->attributes.integer("axis"));
  const Index earlier = std::min(node.attributes.integer("axis"), first->attributes.integer("axis"));
  if (earlier != axis - 1) return {};
  ir::Exprs inputs = {rewriter[first->input(0)], rewriter[node.input(1)], rewriter[first->input(1)]};
  if (node.attributes.integer("axis") == earlier) std::swap(inputs[1], inputs[2]);
  const auto body = std::make_shared<ir::Graph>();
  body->reserve_symbols(rewriter.graph().symbol_count());
  ir::Exprs inner;
  for (const Expr input : inputs) inner.push_back(body->add_input("", input.type()));
  body->add_output("", gather(gather(inner[0], inner[2], earlier), inner[1], axis));
  const ir::Attributes attributes = ir::Attributes().set_text("form", "gathers").set_int("axis", axis);
  return rewriter.graph().add_typed(Op::Fused, inputs, attributes, node.types, {body}).result();
}

}  // namespace

ir::GraphPtr fuse_gather_pairs(const ir::Graph& graph) { return rewrite_values(graph, fuse); }

bool is_gather_pair(const ir::Node& node) { return node.op == Op::Fused && node.attributes.text("form") == "gathers"; }

KernelPtr make_gather(const Resources& resources, const ir::Node& node) {
  auto* plan = node.input(1).element() == DataType::int32 ? plan_gather<std::int32_t> : plan_gather<std::int64_t>;
  return make_kernel("copy", [&, plan](SymbolValues symbols) { return plan(resources, node, symbols); });
}

}  // namespace propfan::cpu
