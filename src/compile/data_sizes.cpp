// Follows a size that is read from data back to the inputs' values, or to the number of things that it counts.
#include "compile/data_sizes.h"

#include <algorithm>

#include "core/types.h"
#include "ir/build.h"
#include "ir/ports.h"
#include "ir/rewrite.h"

namespace propfan::compile {
namespace {

using ir::Expr;
using ir::Op;
using ir::Scalar;

/// Shared operands make the walk exponential in its depth.
constexpr int depth_limit = 12;

/// A number that no element of `x` exceeds, if all of them are known not to be negative.
std::optional<Dim> count_limit(Expr x, int depth = 0) {
  if (x.element() == DataType::boolean) return 1;
  if (x.element() != DataType::int64 || depth == depth_limit) return std::nullopt;
  if (const std::optional<Dims> values = ir::known_values(x)) {
    Dim most = 0;
    for (const Dim& value : *values) most = max(most, value);
    return std::ranges::all_of(*values, [](const Dim& value) { return value.lower() >= 0; }) ? std::optional(most)
                                                                                             : std::nullopt;
  }
  const bool sums = (x.is(Op::Reduce) || x.is(Op::PrefixScan)) && x->attributes.text("op") == "add";
  const bool picks = ir::is_movement(x->op) || x.is(Scalar::cast) || x.is(Scalar::max) || x.is(Scalar::min) ||
                     x.is(Scalar::select) || (x.is(Op::Reduce) && !sums && x->attributes.text("op") != "mul");
  if (!sums && !picks) return std::nullopt;
  Dim most = 0;
  for (const Expr operand : x->inputs) {
    const std::optional<Dim> limit = operand ? count_limit(operand, depth + 1) : Dim(0);
    if (!limit) return std::nullopt;
    most = max(most, *limit);
  }
  if (!sums) return most;
  if (x.is(Op::PrefixScan)) return most * x.dim(x->attributes.integer("axis"));
  for (const std::int64_t axis : x->attributes.ints("axes")) most = most * x->input(0).dim(axis);
  return most;
}

const std::string& name_of_input(const ir::Node& node) {
  return node.graph->inputs().at(node.attributes.integer("index")).name;
}

}  // namespace

ValueRanges check_value_ranges(const ir::Graph& graph, ValueRanges values) {
  constexpr ErrorCode code = ErrorCode::invalid_argument;
  for (auto& [name, range] : values) {
    const ir::Type& type = graph.inputs()[ir::find_port(graph.inputs(), name, "input", code)].value.type();
    if (!type.is_tensor() || !is_integer(type.element) || !is_static(type.shape)) {
      fail(code, "a range of values needs integers of a fixed shape, but input '{}' is {}", name, to_string(type));
    }
    if (range.min.empty()) range.min = range.opt;
    if (range.max.empty()) range.max = range.opt;
    const auto count = static_cast<std::size_t>(product(type.shape).constant());
    for (const Shape* given : {&range.min, &range.opt, &range.max}) {
      if (given->size() == count) continue;
      fail(code, "input '{}' has {} elements, but {} values were given for it", name, count, given->size());
    }
    for (std::size_t i = 0; i < count; ++i) {
      if (range.min[i] <= range.opt[i] && range.opt[i] <= range.max[i]) continue;
      fail(code, "the values of input '{}' must have min <= opt <= max, but element {} has {}:{}:{}", name, i,
           range.min[i], range.opt[i], range.max[i]);
    }
  }
  return values;
}

DataSizes::DataSizes(const ir::GraphPtr& graph, ValueRanges values) : graph_(graph), values_(std::move(values)) {
  if (values_.empty()) return;
  // The graph builder carries known values through the arithmetic that turns them into sizes.
  graph_ = ir::rewrite_values(*graph, [&](ir::Rewriter& rewriter, const ir::Node& node) -> Expr {
    if (node.op != Op::Input || !values_.contains(name_of_input(node))) return {};
    const Expr input = rewriter.graph().add_input(name_of_input(node), node.type());
    return ir::dims_tensor(rewriter.graph(), ir::read_dims(input), input.element(), evaluate(input.shape(), {}));
  });
}

Dim DataSizes::resolve(const Dim& dim, SymbolValues sizes, bool typical) const {
  return dim.transform([&](const Dim& atom) -> Dim {
    const ir::Node* definer = atom.is_symbol() ? graph_->definer(atom.symbol_number()) : nullptr;
    if (definer != nullptr && definer->op == Op::Input) return sizes[atom.symbol_number()];
    if (definer != nullptr && definer->op == Op::Host && definer->attributes.text("name") == "unique") {
      return min(atom, resolve(definer->input(0).dim(0), sizes, typical));
    }
    if (definer == nullptr || definer->op != Op::ReadDims) return atom;
    const Expr data = definer->input(0);
    const Dims& symbols = definer->attributes.dims("symbols");
    const auto place = static_cast<std::size_t>(std::ranges::find(symbols, atom) - symbols.begin());
    if (const std::optional<Dims> known = ir::known_values(data)) return resolve(known->at(place), sizes, typical);
    if (data.is(Op::Input) && values_.contains(name_of_input(*data.node))) {
      const ShapeRange& range = values_.at(name_of_input(*data.node));
      if (typical || range.min.at(place) == range.max.at(place)) return range.opt.at(place);
      return min(max(atom, range.min.at(place)), range.max.at(place));
    }
    const std::optional<Dim> limit = count_limit(data);
    return limit ? min(max(atom, 0), resolve(*limit, sizes, typical)) : atom;
  });
}

std::optional<std::int64_t> DataSizes::upper_bound(const Dim& dim, SymbolValues sizes) const {
  const std::int64_t bound = resolve(dim, sizes, false).upper();
  // Beyond this it only reflects the limit that Dim assumes for every symbol.
  constexpr std::int64_t largest = std::int64_t{1} << 32;
  return bound >= 0 && bound <= largest ? std::optional(bound) : std::nullopt;
}

std::vector<int> DataSizes::fill_typical(std::span<std::int64_t> sizes) const {
  std::vector<int> filled;
  for (const ir::Node* node : graph_->nodes()) {
    if (values_.empty() || node->op != Op::ReadDims) continue;
    for (const Dim& symbol : node->attributes.dims("symbols")) {
      const Dim value = resolve(symbol, sizes, true);
      if (!value.is_constant() || symbol.symbol_number() >= std::ssize(sizes)) continue;
      sizes[symbol.symbol_number()] = value.constant();
      filled.push_back(symbol.symbol_number());
    }
  }
  return filled;
}

}  // namespace propfan::compile
