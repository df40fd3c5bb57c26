// Matrix products and attention.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "eval/copy.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

template <class T>
void add_multiple(T factor, const T* __restrict from, T* __restrict to, std::int64_t count) {
  // At -O2 the compiler vectorises only loops that need no remainder.
  const std::int64_t whole = count & ~std::int64_t{7};
  std::int64_t index = 0;
#pragma GCC unroll 4
  for (; index < whole; ++index) to[index] = scalar::add(to[index], scalar::mul(factor, from[index]));
  for (; index < count; ++index) to[index] = scalar::add(to[index], scalar::mul(factor, from[index]));
}

}  // namespace

template <class T>
void add_product(Rows<const T> a, Rows<const T> b, Rows<T> c, std::int64_t m, std::int64_t n, std::int64_t k) {
  // Each block of b stays in the cache while all rows of a pass.
  constexpr std::int64_t depth = 32;
  constexpr std::int64_t width = 512;
  for (std::int64_t left = 0; left < n; left += width) {
    for (std::int64_t top = 0; top < k; top += depth) {
      for (std::int64_t row = 0; row < m; ++row) {
        for (std::int64_t inner = top; inner < std::min(top + depth, k); ++inner) {
          add_multiple(a[row][inner], b[inner] + left, c[row] + left, std::min(width, n - left));
        }
      }
    }
  }
}

#define PROPFAN_INSTANTIATE(T) \
  template void add_product(Rows<const T>, Rows<const T>, Rows<T>, std::int64_t, std::int64_t, std::int64_t);
PROPFAN_INSTANTIATE(double)
PROPFAN_INSTANTIATE(std::int64_t)
PROPFAN_INSTANTIATE(std::uint64_t)
#undef PROPFAN_INSTANTIATE

void matmul(const Call& call) {
  const Shape shape = call.output_shape();
  const Shape b_shape = call.input_shape(1);
  const std::size_t batch_axes = b_shape.size() - 2;
  const std::int64_t batches = count_between(shape, 0, batch_axes);
  const std::int64_t m = count_between(shape, batch_axes, shape.size() - 1);
  const std::int64_t k = b_shape[batch_axes];
  const std::int64_t n = shape.back();
  with_wide_type(call.output_type(), [&]<class T>(T) {
    const std::vector<T> a = load<T>(call, 0);
    const std::vector<T> b = load<T>(call, 1);
    std::vector<T> sums(element_count(shape));
    for (std::int64_t batch = 0; batch < batches; ++batch) {
      add_product<T>({a.data() + batch * m * k, k}, {b.data() + batch * k * n, n}, {&sums[batch * m * n], n}, m, n, k);
    }
    store(call, sums);
  });
}

void attention(const Call& call) {
  const Shape shape = call.output_shape();
  const Shape key_shape = call.input_shape(1);
  const std::int64_t queries = shape[1], heads = shape[2], value_size = shape[3];
  const std::int64_t keys = key_shape[1], groups = key_shape[2], key_size = key_shape[3];
  const double scale = call.attributes().real("scale");
  const bool causal = call.attributes().flag("causal");
  const bool zero_empty_rows = call.attributes().flag("zero_empty_rows");
  const bool zero_nan_rows = call.attributes().has("zero_nan_rows");
  const double cap = call.attributes().has("cap") ? call.attributes().real("cap") : 0;
  const double replacing = call.attributes().has("replacing") ? call.attributes().real("replacing") : NAN;

  const std::vector<double> q = load<double>(call, 0);
  const std::vector<double> k = load<double>(call, 1);
  const std::vector<double> v = load<double>(call, 2);
  const std::vector<double> mask = load<double>(call, 3);
  Shape mask_strides(4, 0);
  if (!mask.empty()) {
    const Shape mask_shape = call.input_shape(3);
    mask_strides = strides_of(mask_shape);
    for (int axis = 0; axis < 4; ++axis) mask_strides[axis] *= mask_shape[axis] == 1 ? 0 : 1;
  }

  std::vector<double> result(element_count(shape));
  std::vector<double> scores(keys);
  for (std::int64_t row = 0; row * value_size < std::ssize(result); ++row) {
    const std::int64_t batch = row / heads / queries, query = row / heads % queries, head = row % heads;
    const std::int64_t first_key = batch * keys * groups + head / (heads / groups);
    const std::int64_t mask_row = batch * mask_strides[0] + head * mask_strides[1] + query * mask_strides[2];
    const double* q_row = q.data() + row * key_size;
    for (std::int64_t key = 0; key < keys; ++key) {
      const double* k_row = k.data() + (first_key + key * groups) * key_size;
      scores[key] = scale * std::inner_product(q_row, q_row + key_size, k_row, 0.0);
      if (cap != 0) scores[key] = cap * std::tanh(scores[key] / cap);
      const double term = mask.empty() ? 0 : mask[mask_row + key * mask_strides[3]];
      scores[key] = term <= replacing ? term : scores[key] + term;
      if (causal && key > query + keys - queries) scores[key] = -HUGE_VAL;
    }
    if (zero_empty_rows && std::ranges::all_of(scores, [](double score) { return score == -HUGE_VAL; })) continue;
    softmax_row(scores, false);
    if (zero_nan_rows) std::ranges::replace_if(scores, [](double weight) { return std::isnan(weight); }, 0);
    for (std::int64_t key = 0; key < keys; ++key) {
      add_multiple(scores[key], &v[(first_key + key * groups) * value_size], &result[row * value_size], value_size);
    }
  }
  store(call, result);
}

}  // namespace propfan::eval
