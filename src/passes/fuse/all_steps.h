// Computes, outside a counted Loop and for all its steps at once, the values of its body that no carried value feeds.
#pragma once

#include <optional>
#include <unordered_map>

#include "ir/rewrite.h"

namespace propfan::passes {

class AllSteps {
 public:
  /// With `widen`, 16-bit floats become float32 before they are moved; else they stay narrow until after.
  AllSteps(ir::Rewriter& rewriter, const ir::Node& loop, Dim steps, bool widen);

  /// Whether the body's inputs have the sizes of the Loop's, and the body's requirements always hold. Nothing else may
  /// be asked unless they do.
  [[nodiscard]] bool is_usable() const { return is_usable_; }
  /// Sizes of the body in the symbols around the Loop.
  [[nodiscard]] Dims outer(Dims dims) const;

  /// The value in a type that holds it exactly, with a first axis for the steps if it changes with them. Null if it
  /// needs an operation that has no such form, one that could fail in a Loop that never runs, or too much memory.
  ir::Expr operator[](ir::Expr inner);

 private:
  /// A number that is `start + stride * step`.
  struct Line {
    Dim start;
    std::int64_t stride;
  };

  [[nodiscard]] Dim outer(const Dim& dim) const;
  [[nodiscard]] std::optional<Line> as_line(ir::Expr inner, int depth = 0) const;
  [[nodiscard]] bool swells(const ir::Node& node, const ir::Exprs& operands) const;
  ir::Expr build(const ir::Node& node);
  ir::Expr build_changing(const ir::Node& node, ir::Exprs operands);

  ir::Rewriter& rewriter_;
  const ir::Node& loop_;
  Dim steps_;
  bool widen_;
  bool is_usable_ = true;
  std::unordered_map<int, Dim> sizes_;  // by the body's symbol
  std::unordered_map<const ir::Node*, ir::Expr> values_;
};

}  // namespace propfan::passes
