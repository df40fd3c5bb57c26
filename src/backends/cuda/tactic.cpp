// What tactics have in common.
#include "backends/cuda/tactic.h"

#include "core/types.h"
#include "passes/quantise/float_integer_products.h"

namespace propfan::cuda {
namespace {

using Planner = std::function<std::unique_ptr<runtime::Launch>(SymbolValues)>;

class PlannedTactic final : public Tactic {
 public:
  PlannedTactic(std::string name, std::vector<const Function*> functions, Planner plan)
      : Tactic(std::move(name)), functions_(std::move(functions)), plan_(std::move(plan)) {}

  [[nodiscard]] std::vector<const Function*> functions() const override { return functions_; }
  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override { return plan_(symbols); }

 private:
  std::vector<const Function*> functions_;
  Planner plan_;
};

/// The one stride that steps through the first `count` axes together.
std::optional<Dim> common_stride(const Dims& shape, const Dims& strides, std::size_t count) {
  std::optional<Dim> stride;
  Dim covered = 1;
  for (std::size_t axis = count; axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (!stride) stride = strides[axis];
    if (strides[axis] != *stride * covered) return std::nullopt;
    covered = covered * shape[axis];
  }
  return stride.value_or(product(std::span(shape).subspan(count)));
}

}  // namespace

WrappedTactic::WrappedTactic(std::string_view step, const Function& function, std::unique_ptr<Tactic> inner)
    : Tactic(text("{}, {}", inner->name(), step)), function_(function), inner_(std::move(inner)) {}

std::vector<const Function*> WrappedTactic::functions() const {
  std::vector<const Function*> all = inner_->functions();
  all.push_back(&function_);
  return all;
}

std::unique_ptr<Tactic> make_tactic(std::string name, std::vector<const Function*> functions, Planner plan) {
  return std::make_unique<PlannedTactic>(std::move(name), std::move(functions), std::move(plan));
}

bool uses_tensor_cores(const ir::Node& node, Precision precision) {
  const DataType type = node.inputs[0].element();
  const bool takes_tf32 = precision == Precision::tf32 || passes::has_plain_sums(node);
  return is_half(type) || is_8_bit_product(node) || (type == DataType::float32 && takes_tf32);
}

std::string input_definition(const ir::Node& node) {
  unsigned computed = 0;  // a bit for each input
  // The first is never read early, so kernels need not differ by it.
  for (std::size_t i = 1; i < node.inputs.size(); ++i) {
    if (node.inputs[i] && !node.inputs[i].is(ir::Op::Constant)) computed |= 1U << i;
  }
  return text("template <int Number, class T>\nusing Input = InputOf<({} >> Number & 1) == 0, T>;\n", computed | 1U);
}

Dims strides_of(ir::Expr input) {
  return input.is(ir::Op::View) ? input->attributes.dims("strides") : dense_strides(input.shape());
}

std::optional<MatrixLayout> matrix_layout(const ir::Node& node, std::size_t input, const Dims& strides) {
  const Dims& shape = node.inputs[input].shape();
  const std::size_t rank = shape.size();
  const bool folds_rows = input == 0 && node.inputs[1].rank() == 2;
  const std::optional<Dim> outer = common_stride(shape, strides, folds_rows ? rank - 1 : rank - 2);
  if (!outer) return std::nullopt;
  if (folds_rows) return MatrixLayout{0, *outer, strides[rank - 1]};
  return MatrixLayout{*outer, strides[rank - 2], strides[rank - 1]};
}

}  // namespace propfan::cuda
