// Operators that a program or a plugin adds to those that Propfan has.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "propfan/device.h"
#include "propfan/tensor.h"

namespace propfan {

struct TensorType {
  DataType type = DataType::undefined;  // undefined for an input that the node leaves out
  Shape shape;                          // -1 for a size that is not known yet
};

using OperatorAttribute = std::variant<std::int64_t, double, std::string, std::vector<std::int64_t>,
                                       std::vector<double>, std::vector<std::string>, Tensor>;
using OperatorAttributes = std::map<std::string, OperatorAttribute>;

/// One run of a node. The tensors are dense, and valid until the work on `stream` is done.
struct OperatorCall {
  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;  // to be written in full
  const OperatorAttributes& attributes;
  Stream stream;
};

/// Each function may be called from several threads at once, and reports a failure by throwing.
struct CustomOperator {
  std::string domain;
  std::string name;
  /// The outputs' types and shapes. It is called when the model is built, where a dynamic size is -1 and it must give
  /// -1 for each size that depends on one, and before every run with the actual sizes.
  std::function<std::vector<TensorType>(const std::vector<TensorType>& inputs, const OperatorAttributes&)> shapes;
  /// Computes on host memory. A GPU engine uses it, with copies to and from the host, if there is no `cuda`.
  std::function<void(const OperatorCall&)> cpu;
  /// Starts the work on the call's stream, on memory of the current GPU.
  std::function<void(const OperatorCall&)> cuda;
};

/// For the whole process. It replaces an earlier one of that domain and name in engines made from then on, and takes
/// precedence over Propfan's own.
void register_operator(CustomOperator custom);

/// Loads a shared library for good, and calls its `extern "C" void propfan_register_operators()`.
void load_plugin(const std::string& path);

}  // namespace propfan
