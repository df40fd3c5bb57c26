// Pieces of the attention operators. Their tensors have the axes [batch, sequence, head, feature].
#pragma once

#include "onnx/ops/operands.h"

namespace propfan::onnx {

/// From [batch, sequence, heads * features].
Expr split_heads(const Call& call, Expr x, std::int64_t heads);
Expr merge_heads(Expr x);
/// To or from [batch, head, sequence, feature].
Expr swap_heads(Expr x);
/// Puts `x` after a cache [batch, head, sequence, feature], which may be null.
Expr append_to_cache(const Call& call, Expr cache, Expr x, std::string_view name);

/// A float32 mask for the scores: 0 where `allowed`, else `blocked`.
Expr additive_mask(Expr allowed, double blocked);
/// Either may be null.
Expr add_masks(Expr a, Expr b);

/// Turns the first features of `x` in pairs. `cosines` and `sines` are [batch or 1, sequence, pair]. The two features
/// of a pair are neighbours if `interleaved`, else half of the turned features apart.
Expr rotate(const Call& call, Expr x, Expr cosines, Expr sines, bool interleaved);

struct AttentionOperands {
  Expr q, k, v;
  Expr mask;  // may be null
  double scale = 1;
  double softcap = 0;  // 0 for none
  /// If there is one, query i sees the keys up to i + this offset.
  std::optional<Dim> causal_offset;
};

/// `stated` unless it is 0, else one over the root of the queries' feature count, which follows from input 0's last
/// size.
double scale_or_default(const Call& call, double stated, Expr q);

/// One Attention composite unless there is a softcap. A query that sees no key gives NaN, or 0 with `zero_empty_rows`.
Expr attend(const Call& call, AttentionOperands operands, bool zero_empty_rows = false);
/// The scores [batch, head, query, key] at each stage: scaled, capped, masked, and after the softmax.
Exprs attention_scores(const Call& call, AttentionOperands operands);

}  // namespace propfan::onnx
