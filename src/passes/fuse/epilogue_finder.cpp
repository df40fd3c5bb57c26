// The order in which a product's terms may come.
#include "passes/fuse/epilogue_finder.h"

#include "core/types.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

bool take(Epilogue& epilogue, Expr value, Expr next, const EpilogueRules& rules) {
  ProductTerms& terms = epilogue.terms;
  if (!next.is(Op::Map) || terms.activation) return false;
  if (rules.take_by_column(epilogue, value, next)) return true;
  if (!is_float(value.element())) return false;
  if (rules.takes_activation && is_product_activation(next)) {
    terms.activation = next->scalar;
    return true;
  }
  if (!next.is(Scalar::add) || terms.residual || !rules.as_residual) return false;
  terms.residual = rules.as_residual(epilogue, other_operand(*next.node, value));
  return static_cast<bool>(terms.residual);
}

}  // namespace

Epilogue EpilogueFinder::follow(const Node& product, const EpilogueRules& rules) const {
  return extend({.product = &product, .end = product.result()}, rules);
}

Epilogue EpilogueFinder::extend(Epilogue epilogue, const EpilogueRules& rules) const {
  Expr value = epilogue.end;
  for (Expr next; (next = only_reader(uses_, value)) && !claimed_[next->id]; value = next) {
    if (const Expr codes = rules.take_encoding ? rules.take_encoding(epilogue, value, uses_) : Expr{}) {
      epilogue.end = codes;
      break;
    }
    const bool keeps_value = is_float_cast(next) && rules.passes_casts &&
                             (next.element() == DataType::float16 || next.element() == DataType::float32);
    if (keeps_value || next.is(Op::Reshape)) continue;
    if (!take(epilogue, value, next, rules)) break;
    epilogue.end = next;
  }
  return epilogue;
}

void EpilogueFinder::claim(const Epilogue& epilogue) {
  for (Expr value = epilogue.product->result(); value != epilogue.end;) {
    value = only_reader(uses_, value);
    claimed_[value->id] = true;
  }
}

void absorb_sources(const Rewriter& rewriter, const Epilogue& epilogue) {
  for (Expr step = epilogue.product->result(); step != epilogue.end; step = only_reader(rewriter.uses(), step)) {
    absorb_sources(rewriter.graph(), step);
  }
}

}  // namespace propfan::passes
