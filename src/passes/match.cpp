// Questions that several rewrites ask about a value.
#include "passes/match.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>

#include "core/types.h"
#include "core/workers.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Magnitudes are in the order of their bits, in which the compiler compares many at once.
template <class Real, class Bits, DataType Type>
double largest_as(const std::byte* from, DataType type, std::size_t count) {
  std::array<Bits, 1024> numbers{};
  Bits largest = 0;
  for (std::size_t start = 0; start < count; start += numbers.size()) {
    const std::span block = std::span(numbers).first(std::min(numbers.size(), count - start));
    convert(from + (start * size_of(type)), type, block.data(), Type, std::ssize(block));
    for (const Bits bits : block) {
      const Bits magnitude = bits & std::numeric_limits<Bits>::max();
      const Bits finite = magnitude < std::bit_cast<Bits>(std::numeric_limits<Real>::infinity()) ? -1 : 0;
      largest = std::max(largest, magnitude & finite);
    }
  }
  return std::bit_cast<Real>(largest);
}

}  // namespace

bool is_number(Expr x, double number) { return uniform_value(x) == number; }

Expr operand_beside(Expr x, Scalar op, double number) {
  if (!x.is(op)) return {};
  if (is_number(x->input(1), number)) return x->input(0);
  return is_commutative(op) && is_number(x->input(0), number) ? x->input(1) : Expr{};
}

Expr other_operand(const Node& node, Expr operand) {
  const Expr other = node.input(node.input(0) == operand ? 1 : 0);
  return other == operand ? Expr{} : other;
}

Expr without_reshapes(Expr x) {
  while (x.is(Op::Reshape)) x = x->input(0);
  return x;
}

Expr only_reader(const Uses& uses, Expr x) {
  const auto& readers = uses.readers(*x.node);
  if (readers.size() != 1 || uses.is_output(*x.node) || readers[0]->types.size() != 1) return {};
  return readers[0]->result();
}

Expr repeated_vector(Expr x, const Dim& channels) {
  const Expr small = unbroadcast(x);
  if (product(small.shape()) != channels) return {};
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (x.dim(axis) != 1)
      return channels == 1 || (x.dim(axis) == channels && small.dim(axis) == channels) ? small : Expr{};
  }
  return small;
}

const Tensor* tensor_of(Expr x) { return x && x.is(Op::Constant) ? &x->attributes.tensor("value") : nullptr; }

bool widens_half(Expr x) {
  return x.is(Scalar::cast) && x.element() == DataType::float32 && is_half(x->input(0).element());
}

bool is_arithmetic_float(DataType type) { return is_float(type) && bit_width(type) >= 16; }

bool is_float_cast(Expr x) {
  return x.is(Scalar::cast) && is_arithmetic_float(x.element()) && is_arithmetic_float(x->input(0).element());
}

double largest_finite(const Tensor& tensor) {
  const std::size_t size = size_of(tensor.type());
  const auto largest_of = compute_type(tensor.type()) == DataType::float32
                              ? largest_as<float, std::int32_t, DataType::float32>
                              : largest_as<double, std::int64_t, DataType::float64>;
  std::mutex mutex;
  double largest = 0;
  in_pieces(tensor.bytes(), [&](std::size_t start, std::size_t bytes) {
    const double own = largest_of(tensor.data<std::byte>() + start, tensor.type(), bytes / size);
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, own);
  });
  return largest;
}

Expr rebuild(const Node& old, Exprs inputs) {
  Graph& graph = inputs.at(0).graph();
  return emit(graph, old.op, std::move(inputs), old.attributes);
}

Exprs copy_with_old_types(Rewriter& rewriter, const Node& old) {
  Exprs inputs = rewriter.inputs(old);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] && inputs[i].type().is_tensor()) inputs[i] = cast(inputs[i], old.inputs[i].element());
  }
  return rewriter.copy(old, std::move(inputs));
}

Expr restore_output(const Port& old, Expr value) {
  return value.type().is_tensor() ? cast(value, old.value.element()) : value;
}

void absorb_sources(Graph& graph, Expr old) {
  std::vector<std::string> sources = old->sources;
  std::erase_if(sources,
                [&](const std::string& source) { return std::ranges::count(graph.current_sources, source) > 0; });
  graph.current_sources.insert(graph.current_sources.begin(), sources.begin(), sources.end());
}

Expr filled(Graph& graph, DataType type, const Dims& shape, double number) {
  return broadcast_to(ir::scalar(graph, type, number), shape);
}

}  // namespace propfan::passes
