// What the attention kernels know of their mask: the keys that a query sees, and what is added to them.
//
// The includer defines InlineFunction::mask, and the constants causal, has_mask, mask_by_query, has_spans,
// cap_factor, replaces and replacing.
#pragma once

/// The keys from `first` up to `end` are the only ones that get weight. If it `is_plain`, nothing is added to them.
struct Span {
  int first;
  int end;
  bool is_plain;
};

/// `spans` is as mask_spans.cpp describes it, and starts at the row's batch.
INLINE Span span_of(const int2* spans, int row, int queries, int keys) {
  row = min(row, queries - 1);
  const int limit = causal ? max(row + 1 + keys - queries, 0) : keys;
  if constexpr (!has_spans) return {0, limit, !has_mask};
  const int2 hidden = spans[mask_by_query ? row : 0];
  // A query whose past is all hidden by finite numbers attends to it all the same.
  if (hidden.x >= limit) return {0, limit, false};
  return {hidden.x, min(limit, keys - (hidden.y >> 1)), (hidden.y & 1) == 0};
}

/// The keys that any of Rows queries sees, from a multiple of 8. A whole warp calls it.
template <int Rows>
INLINE Span keys_of_block(const int2* spans, int first_row, int queries, int keys) {
  int first = keys;
  int end = 0;
#pragma unroll
  for (int row = 0; row < Rows; row += 32) {
    const Span span = span_of(spans, first_row + (row + threadIdx.x % 32) % Rows, queries, keys);
    first = min(first, span.first);
    end = max(end, span.end);
  }
  return {warp_min(first) & ~7, warp_max(end)};
}

/// A thread's two rows, eight apart, and what holds for all the sixteen of its warp.
struct RowSpans {
  INLINE RowSpans(const int2* spans, int own_row, int queries, int keys)
      : rows{span_of(spans, own_row, queries, keys), span_of(spans, own_row + 8, queries, keys)},
        common{has_spans ? warp_max(max(rows[0].first, rows[1].first)) : 0,
               has_spans || causal ? warp_min(min(rows[0].end, rows[1].end)) : keys,
               has_spans ? __all_sync(~0U, rows[0].is_plain && rows[1].is_plain) != 0 : !has_mask} {}

  [[nodiscard]] INLINE bool sees_all(int first_key, int count) const {
    return first_key >= common.first && first_key + count <= common.end;
  }
  [[nodiscard]] INLINE bool sees(int half, int key) const {
    if constexpr (!has_spans) return key < rows[half].end;
    return static_cast<unsigned>(key - rows[half].first) < static_cast<unsigned>(rows[half].end - rows[half].first);
  }

  Span rows[2];
  Span common;
};

/// A product of a query and a key, before `scale`. A soft cap is the scale of its tanh.
INLINE float capped(float product) { return cap_factor != 0 ? quick::tanh(product * cap_factor) : product; }

INLINE float with_mask(float score, float scale, float added) {
  return replaces && added <= replacing ? added : fmaf(score, scale, added);
}
