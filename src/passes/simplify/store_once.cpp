// Joins rows without a second copy of them all, and finds weights that are equal or each other's transpose.
#include "passes/simplify/store_once.h"

#include <malloc.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "core/hash.h"
#include "eval/evaluate.h"
#include "ir/constant_reads.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// A smaller constant is not worth the trouble.
constexpr std::size_t least_bytes = std::size_t{64} << 10U;
/// More parts could be one small constant over and over, which is for constant folding to judge.
constexpr std::size_t most_parts = 16;

/// A Concat of bytes that has yet to be computed.
struct Join {
  Tensor whole;
  std::vector<Tensor> parts;
  std::size_t lines;  // the product of the sizes before the axis

  void run() const {
    auto* to = whole.data<std::byte>();
    for (std::size_t line = 0; line < lines; ++line) {
      for (const Tensor& part : parts) {
        const std::size_t width = part.bytes() / lines;
        to = std::copy_n(part.data<const std::byte>() + (line * width), width, to);
      }
    }
  }
};

bool joins_rows(const Node& node, const Uses& uses) {
  if (node.op != Op::Concat || node.type().element != DataType::uint8 || product(node.type().shape) == 0) return false;
  const auto is_freed = [&](Expr part) {
    return tensor_of(part) && (tensor_of(part)->bytes() < least_bytes || only_reader(uses, part));
  };
  const auto reads_rows = [](const Node* reader) { return reader->op == Op::Dequantise || reader->op == Op::Gather; };
  return node.inputs.size() <= most_parts && std::ranges::all_of(node.inputs, is_freed) &&
         std::ranges::any_of(uses.readers(node), reads_rows);
}

/// The large constants of the result have no content until `joins` have run, and so take no memory yet.
GraphPtr plan_joins(const Graph& graph, std::vector<Join>& joins) {
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    if (!joins_rows(node, rewriter.uses())) return Exprs{};
    const Shape shape = evaluate(node.type().shape, {});
    const Shape before(shape.begin(), shape.begin() + node.attributes.integer("axis"));
    Join join{.whole = Tensor(DataType::uint8, shape), .parts = {}, .lines = std::size_t(element_count(before))};
    for (const Expr part : node.inputs) join.parts.push_back(*tensor_of(part));
    join.whole.bytes() < least_bytes ? join.run() : joins.push_back(join);
    return Exprs{constant(rewriter.graph(), join.whole)};
  };
  return rewrite(graph, {.rule = rule, .subgraph = [&](const Graph& inner) { return plan_joins(inner, joins); }});
}

bool is_large_constant(Expr x) {
  return x.is(Op::Constant) && x.element() != DataType::string && peek_value(x->attributes).bytes() >= least_bytes;
}

const Tensor* large_tensor(Expr x) { return is_large_constant(x) ? tensor_of(x) : nullptr; }

/// By the hash of their first bytes.
using Known = std::multimap<std::uint64_t, Tensor>;

GraphPtr share_equal(const Graph& graph, Known& known) {
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    const Tensor* own = node.op == Op::Constant ? large_tensor(node.result()) : nullptr;
    if (own == nullptr) return Exprs{};
    const std::uint64_t hash = hash_bytes({own->data<const std::byte>(), least_bytes}, own->bytes());
    for (auto [item, end] = known.equal_range(hash); item != end; ++item) {
      const Tensor& other = item->second;
      if (other.type() != own->type() || other.shape() != own->shape()) continue;
      if (other.data() == own->data() || std::memcmp(other.data(), own->data(), own->bytes()) == 0) {
        return Exprs{constant(rewriter.graph(), other)};
      }
    }
    known.emplace(hash, *own);
    return Exprs{};
  };
  return rewrite(graph, {.rule = rule, .subgraph = [&](const Graph& inner) { return share_equal(inner, known); }});
}

template <class Element>
bool has_transposed_elements(const Tensor& a, const Tensor& b) {
  constexpr std::int64_t band = 32;
  const std::int64_t rows = a.shape()[0];
  const std::int64_t columns = a.shape()[1];
  for (std::int64_t top = 0; top < rows; top += band) {
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t row = top; row < std::min(top + band, rows); ++row) {
        const auto* first = a.data<const Element>() + (row * columns) + column;
        if (std::memcmp(first, b.data<const Element>() + (column * rows) + row, sizeof(Element)) != 0) return false;
      }
    }
  }
  return true;
}

bool is_transpose(const Tensor& a, const Tensor& b) {
  if (a.type() != b.type() || b.shape() != Shape{a.shape()[1], a.shape()[0]}) return false;
  if (size_of(a.type()) == 2) return has_transposed_elements<std::uint16_t>(a, b);
  return size_of(a.type()) == 4 && has_transposed_elements<std::uint32_t>(a, b);
}

bool gathers_rows(const Node* node) {
  return node->op == Op::Gather && node->attributes.integer("axis") == 0 && node->input(0).rank() == 2 &&
         is_arithmetic_float(node->type().element) && is_large_constant(node->input(0));
}

/// Not in subgraphs: a GPU would transpose the table for each branch of an If, and hold it twice.
GraphPtr tie_weights(const Graph& graph) {
  std::vector<const Tensor*> tables;
  for (const Node* node : graph.nodes()) {
    const Tensor* table = gathers_rows(node) ? tensor_of(node->input(0)) : nullptr;
    if (table != nullptr && std::ranges::count(tables, table) == 0) tables.push_back(table);
  }
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    const Tensor* weights = node.op == Op::MatMul ? large_tensor(node.input(1)) : nullptr;
    if (weights == nullptr || !only_reader(rewriter.uses(), node.input(1))) return {};
    const auto tied = std::ranges::find_if(tables, [&](const Tensor* table) { return is_transpose(*table, *weights); });
    if (tied == tables.end()) return {};
    return rebuild(node, {rewriter[node.input(0)], transpose(constant(rewriter.graph(), **tied), {1, 0})});
  });
}

}  // namespace

GraphPtr join_rows(GraphPtr graph) {
  constexpr std::size_t most_untrimmed = std::size_t{16} << 20U;
  std::vector<Join> joins;
  graph = plan_joins(*graph, joins);
  for (std::size_t freed = 0; !joins.empty();) {
    joins.back().run();
    freed += joins.back().whole.bytes();
    joins.pop_back();
    // The allocator would keep the parts' pages, for which there is no other use.
    if (freed < most_untrimmed) continue;
    malloc_trim(0);
    freed = 0;
  }
  return graph;
}

GraphPtr share_weights(const Graph& graph) {
  Known known;
  return tie_weights(*share_equal(graph, known));
}

bool is_tied_transpose(const Node& node, const Uses& uses) {
  if (node.op != Op::Transpose || !node.input(0).is(Op::Constant) || uses.is_output(node)) return false;
  const auto multiplies = [&](const Node* reader) {
    return reader->op == Op::MatMul && reader->input(0).node != &node;
  };
  return std::ranges::any_of(uses.readers(*node.input(0).node), gathers_rows) && node.result().rank() == 2 &&
         std::ranges::all_of(uses.readers(node), multiplies);
}

GraphPtr untie_weights(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (!is_tied_transpose(node, rewriter.uses())) return Expr{};
    return constant(rewriter.graph(), eval::evaluate(node, {}, std::span(tensor_of(node.input(0)), 1))[0]);
  });
}

}  // namespace propfan::passes
