// Custom operators: their registry, and the Custom nodes that stand for them.
#pragma once

#include <memory>

#include "onnx/lowering.h"
#include "propfan/custom_operator.h"

namespace propfan::onnx {

/// Null if none is registered.
std::shared_ptr<const CustomOperator> find_custom(const std::string& domain, const std::string& name);
[[noreturn]] void refuse_missing_custom(const std::string& domain, const std::string& name);
/// A text that differs whenever the set of registered names does.
std::string registered_customs();

Exprs lower_custom(Call& call, const CustomOperator& custom);
/// How many nodes this thread has passed to `lower_custom`.
std::size_t lowered_customs();

/// A Custom node joined with its implementation. What that throws comes out as an Error.
class BoundOperator {
 public:
  /// Throws ErrorCode::unsupported, naming the operator, unless one is registered that can serve `device`.
  BoundOperator(const ir::Node& node, Device device);

  [[nodiscard]] bool on_gpu() const { return on_gpu_; }
  /// One for each of the node's results, with no unknown size.
  [[nodiscard]] std::vector<TensorType> shapes(const std::vector<TensorType>& inputs) const;
  void run(std::vector<TensorView> inputs, std::vector<TensorView> outputs, Stream stream) const;

 private:
  std::shared_ptr<const CustomOperator> custom_;
  OperatorAttributes attributes_;
  std::size_t output_count_;
  bool on_gpu_ = false;
};

}  // namespace propfan::onnx
