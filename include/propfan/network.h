// Describing a model in code, for a host that has no ONNX file.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "propfan/custom_operator.h"

namespace propfan {

/// Nodes are ONNX operators, and tensors are known by name. Build it with `Engine::build(network.to_onnx())`.
class Network {
 public:
  /// `opset` is the version of ONNX's operators that the nodes follow.
  explicit Network(int opset = 21);
  Network(Network&&) noexcept;
  Network& operator=(Network&&) noexcept;
  ~Network();

  /// -1 is a dynamic size, which `dim_names` can name. These two return `name`.
  std::string add_input(const std::string& name, DataType type, const Shape& shape,
                        const std::vector<std::string>& dim_names = {});
  /// Copies a tensor on the host.
  std::string add_constant(const std::string& name, const TensorView& value);
  /// `op` is such as "Conv", or "my.domain::Quantile". An empty name leaves an optional input or output out.
  void add_node(const std::string& op, const std::vector<std::string>& inputs, const std::vector<std::string>& outputs,
                const OperatorAttributes& attributes = {});
  void mark_output(const std::string& name);

  [[nodiscard]] std::vector<std::byte> to_onnx() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace propfan
