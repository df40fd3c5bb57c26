// Finds the terms of ir/product.h among the readers of a product, whatever its number format.
#pragma once

#include <functional>

#include "ir/product.h"
#include "ir/rewrite.h"

namespace propfan::passes {

/// In the old graph.
struct Epilogue {
  const ir::Node* product = nullptr;
  ir::ProductTerms terms = {};
  ir::Expr end = {};  // the last value that it stands for
};

/// What differs between number formats. Each function is asked about the `value` so far, or its only reader `next`.
struct EpilogueRules {
  /// Takes in `next`, if it scales or shifts by column.
  std::function<bool(Epilogue&, ir::Expr value, ir::Expr next)> take_by_column;
  /// The residual that a term of a sum gives; null if it cannot be one.
  std::function<ir::Expr(const Epilogue&, ir::Expr term)> as_residual = {};
  /// Takes in the rounding of `value` to codes, and returns those; null if there is none.
  std::function<ir::Expr(Epilogue&, ir::Expr value, const ir::Uses&)> take_encoding = {};
  bool takes_activation = true;
  bool passes_casts = false;  // between float16 and float32
};

/// Go through a graph backwards, so that of two products with a common sum the later takes the earlier as its residual.
class EpilogueFinder {
 public:
  explicit EpilogueFinder(const ir::Graph& graph) : uses_(graph), claimed_(graph.nodes().size()) {}

  /// Follows the readers for as long as each is the only one, and no other product's.
  [[nodiscard]] Epilogue follow(const ir::Node& product, const EpilogueRules& rules) const;
  /// The same from the end of what was found before.
  [[nodiscard]] Epilogue extend(Epilogue epilogue, const EpilogueRules& rules) const;
  [[nodiscard]] const ir::Uses& uses() const { return uses_; }
  void claim(const Epilogue& epilogue);

 private:
  ir::Uses uses_;
  std::vector<bool> claimed_;
};

/// Lets the nodes that are built next stand for the product and its epilogue.
void absorb_sources(const ir::Rewriter& rewriter, const Epilogue& epilogue);

}  // namespace propfan::passes
