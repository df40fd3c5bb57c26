// Recognises the count and the list as the importer writes them, and computes them.
#include "backends/cpu/true_positions.h"

#include <cstring>

#include "ir/body.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// The boolean vector that `x` has as ones and zeros, or null.
Expr counted(Expr x) {
  const bool is_cast = x.is(Scalar::cast) && x.rank() == 1 && x.element() == DataType::int64;
  return is_cast && x->input(0).element() == DataType::boolean ? x->input(0) : Expr{};
}

Expr summed(Expr x, Op op) { return x.is(op) && x->attributes.text("op") == "add" ? counted(x->input(0)) : Expr{}; }

Expr match_count(Expr x) { return x.rank() == 1 && x.dim(0) == 1 ? summed(x, Op::Reduce) : Expr{}; }

/// The vector, if `rows` is select(mask, seen - 1, count + places - seen).
Expr match_partition(Expr rows, Expr places) {
  if (!rows.is(Scalar::select) || !rows->input(1).is(Scalar::sub) || !rows->input(2).is(Scalar::sub)) return {};
  const Expr mask = rows->input(0);
  const Expr seen = rows->input(1)->input(0);
  const Expr late = rows->input(2)->input(0);
  if (summed(seen, Op::PrefixScan) != mask || uniform_value(rows->input(1)->input(1)) != 1) return {};
  if (rows->input(2)->input(1) != seen || !late.is(Scalar::add) || late->input(1) != places) return {};
  return match_count(unbroadcast(late->input(0))) == mask ? mask : Expr{};
}

Expr match_list(Expr x) {
  if (!x.is(Op::Slice) || x.rank() != 1 || !x->input(0).is(Op::Reshape)) return {};
  if (x->attributes.dims("starts")[0] != 0 || x->attributes.ints("steps")[0] != 1) return {};
  const Expr sorted = x->input(0)->input(0);
  if (!sorted.is(Op::Scatter) || sorted->attributes.text("op") != "assign") return {};
  const Expr column = sorted->input(2);
  if (sorted->input(0) != column || !column.is(Op::Reshape) || !column->input(0).is(Op::Iota)) return {};
  return x.element() == DataType::int64 ? match_partition(sorted->input(1), column->input(0)) : Expr{};
}

Expr copy_from(Expr x, Expr mask, Expr twin) {
  if (x == mask) return twin;
  Exprs inputs;
  for (const Expr input : x->inputs) inputs.push_back(copy_from(input, mask, twin));
  return twin.graph().add(x->op, std::move(inputs), x->attributes).result();
}

Index count_true(std::span<const std::uint8_t> mask) {
  constexpr std::size_t lot = 64;  // a constant, so that the compiler takes vectors
  Index count = 0;
  for (; mask.size() >= lot; mask = mask.subspan(lot)) {
    std::uint8_t part = 0;
    for (const std::uint8_t value : mask.first<lot>()) part += value != 0 ? 1 : 0;
    count += part;
  }
  return count + std::ssize(mask) - std::ranges::count(mask, 0);
}

/// The true places and then the false ones, as far as there is room.
void list_places(std::span<const std::uint8_t> mask, std::span<Index> places) {
  constexpr std::size_t word_bytes = sizeof(std::uint64_t);
  std::size_t at = 0;
  std::size_t count = 0;
  for (; at + word_bytes <= mask.size() && count + word_bytes <= places.size(); at += word_bytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, &mask[at], word_bytes);
    if (word == 0) continue;
    for (std::size_t place = at; place < at + word_bytes; ++place, word >>= 8U) {
      places[count] = static_cast<Index>(place);
      count += (word & 255U) != 0 ? 1 : 0;
    }
  }
  for (const bool wanted : {true, false}) {
    for (; at < mask.size() && count < places.size(); ++at) {
      if ((mask[at] != 0) == wanted) places[count++] = static_cast<Index>(at);
    }
    at = 0;
  }
}

}  // namespace

GraphPtr fuse_true_positions(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    const bool counts = node.op == Op::Reduce;
    if (!counts && node.op != Op::Slice) return {};
    const Expr mask = counts ? match_count(node.result()) : match_list(node.result());
    if (!mask) return {};
    BodyBuilder body(rewriter.graph());
    const Expr result = copy_from(node.result(), mask, body.take(rewriter[mask]));
    return body.finish(Op::Fused, Attributes().set_text("form", counts ? "true count" : "true places"), {result})
        .result();
  });
}

bool sweeps_booleans(const Node& node) {
  return node.op == Op::Fused && node.attributes.text("form").starts_with("true ");
}

KernelPtr make_boolean_sweep(const Node& node) {
  const bool counts = node.attributes.text("form") == "true count";
  return make_kernel("sweep", [&node, counts](SymbolValues symbols) {
    const Index size = node.input(0).dim(0).evaluate(symbols);
    const Index room = node.result().dim(0).evaluate(symbols);
    return make_launch([=](const Arguments& arguments) {
      const std::span mask(static_cast<const std::uint8_t*>(arguments.inputs[0]), size);
      const std::span result(static_cast<Index*>(arguments.outputs[0]), room);
      if (counts) {
        result[0] = count_true(mask);
      } else {
        list_places(mask, result);
      }
    });
  });
}

}  // namespace propfan::cpu
