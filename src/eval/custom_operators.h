// Custom operators: their registry, and running the Custom nodes that stand for them.
#pragma once

#include <memory>

#include "ir/graph.h"
#include "propfan/custom_operator.h"

namespace propfan::eval {

// On a Custom node, each ONNX attribute has one of these before its name. A list that the graph has no kind of
// attribute for is stored as a tensor.
constexpr std::string_view kPlain = "attribute:";
constexpr std::string_view kList = "list:";

/// Null if none is registered.
std::shared_ptr<const CustomOperator> find_custom(const std::string& domain, const std::string& name);
[[noreturn]] void refuse_missing_custom(const std::string& domain, const std::string& name);
/// A text that differs whenever the set of registered names does.
std::string registered_customs();

OperatorAttributes load_attributes(const ir::Attributes& stored);
/// The operator's shape rule, which must give `count` outputs. Its faults have that code.
std::vector<TensorType> apply_rule(const CustomOperator& custom, const std::vector<TensorType>& inputs,
                                   const OperatorAttributes& attributes, std::size_t count, ErrorCode code);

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

}  // namespace propfan::eval
