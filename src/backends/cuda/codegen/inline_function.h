// Generated code inside a hand-written kernel: a product's epilogue, and attention's mask and operands.
#pragma once

#include "backends/cuda/codegen/index_writer.h"
#include "backends/cuda/tactic.h"

namespace propfan::cuda {

class InlineFunction {
 public:
  /// `epilogue(row, group, first, second, results)` gives eight adjacent results of a product's region, from the
  /// column 8 * `group` on. It takes the product there, and for a gate also that in its second half.
  static InlineFunction epilogue(const Site& site);
  /// `excited(row, group, first, results)` does so for an excitation, from its gates.
  static InlineFunction excited(const Site& site);
  /// `mask_at(batch, head, query, eight, pair)` gives what an Attention adds to the scores of the key 8 `eight` + 2
  /// `pair`, which must exist, and of the next.
  static InlineFunction mask(const Site& site);
  /// `new_rows(operand, batch, query, head, piece, results)` gives eight adjacent elements of a CachedAttention's q, k
  /// or v, from element 8 * `piece` on.
  static InlineFunction new_rows(const Site& site);

  /// Index, and the macros of IndexWriter::inline_source. They differ between sizes only by the width of Index.
  [[nodiscard]] std::string definitions(SymbolValues symbols) const;
  [[nodiscard]] bool fits_32_bits(SymbolValues symbols) const { return proof_.fits_32_bits(symbols); }
  /// Appends the values of GENERATED_PARAMETERS.
  void add_parameters(KernelCall& call, SymbolValues symbols) const;

 private:
  InlineFunction(const IndexWriter& code, std::string_view name, std::string_view parameters);

  std::string source_;
  std::vector<Request> requests_;
  RangeProof proof_;
};

}  // namespace propfan::cuda
