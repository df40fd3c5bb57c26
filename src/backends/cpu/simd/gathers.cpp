// Weighted sums of rows that indices pick from a table, as in interpolation.
#include <algorithm>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/gathers.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

/// Negative if it is out of range.
HWY_INLINE Index wrapped(Index index, Index size) {
  const Index row = index < 0 ? index + size : index;
  return row < size ? row : -1;
}

/// The start of a row that is needed soon. Its index is not checked yet.
HWY_INLINE void prefetch_row(const float* table, Index row, Index columns) {
  const auto start = reinterpret_cast<std::uintptr_t>(table) +
                     (static_cast<std::uintptr_t>(row) * static_cast<std::uintptr_t>(columns) * sizeof(float));
  for (Index at = 0; at < std::min(columns, 4 * line_floats); at += line_floats)
    __builtin_prefetch(reinterpret_cast<const void*>(start + (at * sizeof(float))));
}

/// For rows of one number. Two plain terms are summed at once, and others a term at a time.
bool sum_elements(std::span<const GatherTerm> terms, const float* table, Index size, Index first, Index end, float* y) {
  if (terms.size() == 2 && terms[0].used == nullptr && terms[1].used == nullptr) {  // a linear Resize
    const GatherTerm low = terms[0], high = terms[1];
    for (Index point = first; point < end; ++point) {
      Index a = low.rows[point], b = high.rows[point];
      if (std::max<std::uint64_t>(a, b) >= static_cast<std::uint64_t>(size)) [[unlikely]] {
        a = wrapped(a, size), b = wrapped(b, size);
        if (a < 0 || b < 0) return false;
      }
      y[point - first] = table[a] * low.weights[point] + table[b] * high.weights[point];
    }
    return true;
  }
  std::fill_n(y, end - first, -0.0F);
  for (const GatherTerm term : terms) {
    for (Index point = first; point < end; ++point) {
      const Index row = wrapped(term.rows[point], size);
      if (row < 0) return false;
      const float product = table[row] * term.weights[point];
      y[point - first] += term.used == nullptr || term.used[point] != 0 ? product : 0;
    }
  }
  return true;
}

/// For rows of at most four numbers, such as colours. A term at a time goes over some points: so short a loop keeps
/// many loads in flight, and the next term finds its neighbouring rows in the cache.
bool sum_short_rows(std::span<const GatherTerm> terms, const float* table, Index size, Index columns, Index first,
                    Index end, float* y) {
  constexpr Index most_points = 128;
  const hn::FixedTag<float, 4> tag;
  // Parts of vectors are slow to load and store, so whole ones are used where the table or the result goes on.
  const auto whole_rows = static_cast<std::uint64_t>(std::max<Index>(size - (3 / columns), 0));
  for (; first < end; first += most_points) {
    const Index count = std::min(most_points, end - first);
    hn::Vec<decltype(tag)> sums[most_points];
    std::fill_n(sums, count, hn::Set(tag, -0.0F));
    for (const GatherTerm term : terms) {
      for (Index at = 0; at < count; ++at) {
        const Index point = first + at;
        const bool is_whole = static_cast<std::uint64_t>(term.rows[point]) < whole_rows;
        const Index row = is_whole ? term.rows[point] : wrapped(term.rows[point], size);
        if (row < 0) return false;
        const float* from = table + (row * columns);
        const auto numbers = is_whole ? hn::LoadU(tag, from) : hn::LoadN(tag, from, columns);
        const auto product = hn::Mul(numbers, hn::Set(tag, term.weights[point]));
        const std::int32_t keep = term.used == nullptr || term.used[point] != 0 ? -1 : 0;
        const auto mask = hn::BitCast(tag, hn::Set(hn::RebindToSigned<decltype(tag)>(), keep));
        sums[at] = hn::Add(sums[at], hn::And(product, mask));
      }
    }
    for (Index at = 0; at < count; ++at, y += columns)
      (end - first - at) * columns >= 4 ? hn::StoreU(sums[at], tag, y) : hn::StoreN(sums[at], tag, y, columns);
  }
  return true;
}

bool sum_gathers(std::span<const GatherTerm> terms, const float* table, Index size, Index columns, Index first,
                 Index end, float* y) {
  if (columns == 1) return sum_elements(terms, table, size, first, end, y);
  if (columns <= 4) return sum_short_rows(terms, table, size, columns, first, end, y);
  const float* rows[most_gather_terms];
  float weights[most_gather_terms];
  for (Index point = first; point < end; ++point, y += columns) {
    Index used = 0;
    for (const GatherTerm& term : terms) {
      const Index row = wrapped(term.rows[point], size);
      if (row < 0) return false;
      prefetch_row(table, term.rows[std::min(point + 4, end - 1)], columns);
      rows[used] = table + row * columns;
      weights[used] = term.weights[point];
      used += term.used == nullptr || term.used[point] != 0 ? 1 : 0;
    }
    const Vector start = splat(used == std::ssize(terms) ? -0.0F : 0.0F);
    for_each_vector(columns, [&](Index at, Index count) PROPFAN_INLINED {
      Vector sum = start;
      for (Index i = 0; i < used; ++i) sum = hn::MulAdd(load(rows[i] + at, count), splat(weights[i]), sum);
      store(sum, y + at, count);
    });
  }
  return true;
}

}  // namespace

void add_gathers(Routines& routines) { routines.sum_gathers = sum_gathers; }

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_gather_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_gathers)(routines);
}
#endif
