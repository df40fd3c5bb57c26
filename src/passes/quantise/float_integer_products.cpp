// Computes products of 8-bit integers with the float32 kernels, which every device has tuned. The results are exact:
// the sums are taken in runs so short that no partial sum passes 2^24, and the runs are added as integers.
#include "passes/quantise/float_integer_products.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr double largest_exact_sum = 1 << 24;
/// Also exact in TF32, which a matrix kernel may round its operands to.
constexpr double largest_operand = 256;
/// Beyond these, the graph would grow more than the product gains.
constexpr std::size_t most_runs = 64;
constexpr std::int64_t most_taps = 64;

struct Range {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  [[nodiscard]] double magnitude() const { return std::max(-low, high); }
};

/// Bounds on the elements of an int32 or 8-bit value, seen through the few nodes that take off a zero point.
Range range_of(Expr x, int depth = 6) {
  const bool is_byte = x.element() == DataType::int8 || x.element() == DataType::uint8;
  if (depth == 0 || (!is_byte && x.element() != DataType::int32)) return {};
  if (const Tensor* tensor = tensor_of(x); tensor != nullptr && tensor->size() > 0) {
    const Tensor wide = tensor->converted(DataType::int32);
    const auto [low, high] = std::ranges::minmax(std::span(wide.data<const std::int32_t>(), wide.size()));
    return {static_cast<double>(low), static_cast<double>(high)};
  }
  if (is_byte) return x.element() == DataType::int8 ? Range{-128, 127} : Range{0, 255};
  if (x.is(Scalar::cast) || x.is(Op::Reshape) || x.is(Op::Transpose) || x.is(Op::Broadcast) || x.is(Op::Slice)) {
    return range_of(x->inputs[0], depth - 1);
  }
  if (!x.is(Scalar::sub)) return {};
  const Range a = range_of(x->inputs[0], depth - 1);
  const Range b = range_of(x->inputs[1], depth - 1);
  return {a.low - b.high, a.high - b.low};
}

struct Factors {
  double left = 0;   // the largest magnitude of the activations
  double right = 0;  // and of the weights
  std::int64_t depth = 0;
  /// Constant weights allow longer runs. Weight k of column n is at k * row_stride + n * column_stride.
  const Tensor* weights = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
};

/// Where each run of the inner axis ends; nothing if a single step is too long. The default step always fits, and keeps
/// each run's rows aligned.
Ints run_ends(const Factors& factors, std::int64_t step = 16) {
  const std::int64_t columns = factors.weights != nullptr ? factors.weights->size() / factors.depth : 1;
  std::vector<double> totals(columns), added(columns);
  Ints ends;
  for (std::int64_t start = 0; start < factors.depth; start += step) {
    bool fits = true;
    for (std::int64_t column = 0; column < columns; ++column) {
      added[column] = 0;
      for (std::int64_t row = start; row < std::min(start + step, factors.depth); ++row) {
        const std::int64_t place = row * factors.row_stride + column * factors.column_stride;
        added[column] +=
            factors.weights != nullptr ? std::abs(factors.weights->data<std::int32_t>()[place]) : factors.right;
      }
      if (added[column] * factors.left > largest_exact_sum) return {};
      totals[column] += added[column];
      fits = fits && totals[column] * factors.left <= largest_exact_sum;
    }
    if (fits) continue;
    ends.push_back(start);
    totals = added;
  }
  ends.push_back(factors.depth);
  return ends;
}

Expr product_in_runs(Expr a, Expr b, const Ints& ends) {
  Expr total;
  std::int64_t start = 0;
  for (const std::int64_t end : ends) {
    Expr run = matmul(slice_axis(a, -1, start, end - start), slice_axis(b, -2, start, end - start));
    if (run.is(Op::MatMul)) run = emit(a.graph(), Op::MatMul, run->inputs, Attributes().set_int("plain_sums", 1));
    total = total ? total + cast(run, DataType::int32) : cast(run, DataType::int32);
    start = end;
  }
  return total;
}

/// For each tap of a Conv's kernel, the pixels that it meets. A float Conv will not do: Winograd's method rounds.
Exprs pixels_by_tap(const Node& conv, Expr x, const Shape& kernel) {
  const Sliding sliding = Sliding::of(conv);
  const auto framed = [](auto list, std::int64_t end) {
    list.insert(list.begin(), end);
    list.push_back(end);
    return list;
  };
  x = pad(x, framed(sliding.before, 0), framed(sliding.after, 0));
  Dims shape = conv.type().shape;
  shape.back() = x.dim(-1);
  Exprs taps;
  for (std::int64_t tap = 0; tap < element_count(kernel); ++tap) {
    Dims starts(kernel.size());
    for (std::int64_t axis = std::ssize(kernel) - 1, rest = tap; axis >= 0; rest /= kernel[axis--]) {
      starts[axis] = rest % kernel[axis] * sliding.dilations[axis];
    }
    taps.push_back(slice(x, framed(starts, 0), shape, framed(sliding.strides, 1)));
  }
  return taps;
}

Expr convolve(const Node& conv, Expr x, Expr weights, Factors factors) {
  const Shape shape = evaluate(weights.shape(), {});
  const Shape kernel(shape.begin() + 1, shape.end() - 1);
  const std::int64_t groups = conv.attributes.integer("groups");
  const bool is_depthwise = groups == shape.front() && shape.back() == 1;
  if (element_count(shape) == 0 || element_count(kernel) > most_taps || (groups > 1 && !is_depthwise)) return {};
  factors.depth = factors.column_stride = element_count(shape) / shape.front();
  factors.row_stride = 1;
  const Ints ends = run_ends(factors);
  if (ends.size() > most_runs) return {};

  const Exprs taps = pixels_by_tap(conv, x, kernel);
  const Expr matrix = transpose(reshape(weights, {shape.front(), factors.depth}), {1, 0});
  if (groups == 1) return product_in_runs(concat(taps, -1), matrix, ends);
  static_assert(most_taps * largest_operand * largest_operand <= largest_exact_sum);
  Expr total = taps[0] * slice_axis(matrix, 0, 0, 1);
  for (std::int64_t tap = 1; tap < factors.depth; ++tap) total = total + taps[tap] * slice_axis(matrix, 0, tap, 1);
  return cast(total, DataType::int32);
}

Expr in_floats(Rewriter& rewriter, const Node& node) {
  if ((node.op != Op::MatMul && node.op != Op::Conv) || node.type().element != DataType::int32) return {};
  const Expr right = node.input(1);
  Factors factors{range_of(node.input(0)).magnitude(), range_of(right).magnitude()};
  if (std::max(factors.left, factors.right) > largest_operand) return {};
  const Expr a = cast(rewriter[node.input(0)], DataType::float32);
  const Expr b = cast(rewriter[right], DataType::float32);
  if (node.op == Op::Conv) {
    factors.weights = tensor_of(right);
    return is_static(right.shape()) ? convolve(node, a, b, factors) : Expr{};
  }

  if (!right.dim(-2).is_constant() || right.dim(-2) == 0) return {};
  factors.depth = right.dim(-2).constant();
  factors.weights = right.rank() == 2 ? tensor_of(right) : nullptr;
  factors.row_stride = factors.weights != nullptr ? factors.weights->shape()[1] : 0;
  factors.column_stride = 1;
  const Ints ends = run_ends(factors);
  return ends.size() <= most_runs ? product_in_runs(a, b, ends) : Expr{};
}

/// A run is a range of taps along the first spatial axis.
Expr convolve_in_runs(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::Conv || node.type().element != DataType::int32 || node.inputs.size() != 2) return {};
  const Expr right = node.input(1);
  if (!is_static(right.shape()) || product(right.shape()) == 0) return {};
  const std::int64_t depth = product(right.shape()).constant() / right.dim(0).constant();
  const Factors factors{.left = range_of(node.input(0)).magnitude(),
                        .right = range_of(right).magnitude(),
                        .depth = depth,
                        .weights = tensor_of(right),
                        .row_stride = 1,
                        .column_stride = depth};
  const std::int64_t taps = right.dim(1).constant();
  const Ints ends = std::max(factors.left, factors.right) <= largest_operand ? run_ends(factors, depth / taps) : Ints{};
  if (ends.empty() || ends.size() > most_runs) return {};

  const Expr x = cast(rewriter[node.input(0)], DataType::float32);
  const Expr weights = cast(rewriter[right], DataType::float32);
  const auto convolve_run = [&](Expr pixels, Expr filters, const Sliding& sliding) {
    Attributes attributes = sliding.attributes();
    attributes.set_int("groups", node.attributes.integer("groups")).set_int("plain_sums", 1);
    const Expr sums = emit(x.graph(), Op::Conv, {pixels, filters}, attributes);
    return reshape(cast(sums, DataType::int32), node.type().shape);
  };
  Sliding sliding = Sliding::of(node);
  if (ends.size() == 1) return convolve_run(x, weights, sliding);
  Dims before(x.rank());
  Dims after(x.rank());
  std::swap(before[1], sliding.before[0]);
  std::swap(after[1], sliding.after[0]);
  const Expr padded = pad(x, before, after);
  Expr total;
  std::int64_t first = 0;
  for (const std::int64_t end : ends) {
    const std::int64_t count = end / (depth / taps) - first;
    const std::int64_t dilation = sliding.dilations[0];
    const Expr pixels = slice_axis(padded, 1, first * dilation, padded.dim(1) - (taps - count) * dilation);
    const Expr run = convolve_run(pixels, slice_axis(weights, 1, first, count), sliding);
    total = total ? total + run : run;
    first += count;
  }
  return total;
}

}  // namespace

GraphPtr float_integer_convolutions(const Graph& graph) { return rewrite_values(graph, convolve_in_runs); }

GraphPtr float_integer_products(const Graph& graph) { return rewrite_values(graph, in_floats); }

}  // namespace propfan::passes
