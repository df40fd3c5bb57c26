// Writes the code that computes chosen elements of a value from loads, following its operands back to a kernel's
// inputs.
#pragma once

#include "backends/cuda/codegen/index_writer.h"
#include "ir/product.h"

namespace propfan::cuda {

/// One element that a thread wants. Where `guard` fails the position may be out of range, and nothing is loaded.
struct Lane {
  Indices position;
  Condition guard = {};
};

using Lanes = std::vector<Lane>;
/// For each lane, an expression of the value's wide type.
using Names = std::vector<std::string>;

class ValueWriter {
 public:
  /// For the kernel of `node`: a Fused node, a Product without a prologue, or one that is computed from its inputs.
  ValueWriter(Session& session, IndexWriter& code, const ir::Node& node);

  /// What the kernel stores.
  [[nodiscard]] ir::Expr result() const { return result_; }
  Names values(ir::Expr value, const Lanes& lanes);
  /// From now on `value` is `names`: one for all lanes, or one for each.
  void fix(ir::Expr value, Names names) { fixed_[value.node] = std::move(names); }
  /// From now on the kernel's MatMul or Conv is read from where a library has left it: `finished`, or still without its
  /// terms.
  void read_product(std::string pointer, bool finished) { stored_product_ = {std::move(pointer), finished}; }

  /// The elements of lanes that fail this guard will be thrown away, so a vector may load them where they exist.
  void discard_unless(const Condition& guard) { discarded_unless_ = guard; }

  Names load(const std::string& pointer, DataType type, const Indices& offsets, const std::vector<Condition>& guards,
             bool is_constant);
  /// Stores consecutive elements of the result from `offset`, which is a multiple of their count.
  void store(const Index& offset, const Names& names, const Condition& guard = {});
  /// Computes and stores each of the kernel's results at `lanes`, which are consecutive from such an offset.
  void store_results(const Index& offset, const Lanes& lanes, const Condition& guard = {});
  std::string output(std::size_t index = 0);
  /// Reports values that are about to overflow float16, if the node is guarded. Stores do this by themselves.
  void check_range(const Names& names, const Condition& guard, std::size_t result = 0);

 private:
  [[nodiscard]] bool has_region() const { return node_.op == ir::Op::Fused || node_.op == ir::Op::Product; }
  void store_with(const char* function, std::size_t index, const Index& offset, const Names& names,
                  const Condition& guard);
  Names compute(const ir::Node& node, const Lanes& lanes);
  Names load_input(std::size_t index, ir::Expr value, const Lanes& lanes);
  Names map(const ir::Node& node, const Lanes& lanes);
  std::string apply(const ir::Node& node, const Names& operands, const Condition& guard);
  std::string checked(const std::string& index, const std::string& size, const Condition& guard);
  std::string leaf(const ir::Node& node, const Lane& lane);
  Names pad(const ir::Node& node, const Lanes& lanes);
  Names concat(const ir::Node& node, const Lanes& lanes);
  Names gather(const ir::Node& node, const Lanes& lanes);
  Names gather_elements(const ir::Node& node, const Lanes& lanes);
  // These are in concat_loads.cpp. The second gives nothing unless the lanes are one vector of one part in memory.
  [[nodiscard]] bool is_dense_input(ir::Expr value) const;
  Names load_concat(const ir::Node& node, const Lanes& lanes);
  // These run a loop in the thread; they are in inner_loops.cpp.
  Names window(const ir::Node& node, const Lanes& lanes);
  /// For a few short rows in a kernel that has no threads to share them.
  Names reduce_rows(const ir::Node& node, const Lanes& lanes);
  Names product_at(const Lanes& lanes);
  Names finish_product(const Lanes& lanes, Names sums);
  Names matmul(const ir::Node& node, const Lanes& lanes);
  /// At depth `k` of the lanes' columns.
  Names quantised_weights(const ir::Node& product, const Lanes& lanes, const Index& k);
  Names conv(const ir::Node& node, const Lanes& lanes);
  Names declare_sums(const ir::Node& node, std::size_t count, const std::string& initial);

  Session& session_;
  IndexWriter& code_;
  const ir::Node& node_;
  ir::Expr result_;
  std::optional<ir::Product> product_;
  std::map<const ir::Node*, Names> fixed_;
  std::pair<std::string, bool> stored_product_;
  Condition discarded_unless_;
  int fault_ = 0;
};

/// "types::float16", as in kernels/common.cuh.
std::string type_name(DataType type);
/// The type in which a kernel computes with it.
const char* wide_name(DataType type);
/// The value that leaves others unchanged under "add", "mul", "min", "max" or "mean".
std::string identity(std::string_view op, DataType type);
/// The function that combines two wide values under one of those.
std::string combiner(std::string_view op, DataType type);
/// The function of one wide value that a product's terms end with; empty if it has none.
std::string activation_function(const ir::Node& node);

}  // namespace propfan::cuda
