// Inputs and outputs of models that also take or give sequences and optionals.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "propfan/tensor.h"

namespace propfan {

/// A tensor, a sequence of tensors, or nothing (an empty optional). A full optional is just its content.
class Value {
 public:
  enum class Kind : std::uint8_t { none, tensor, sequence };

  Value() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Value(Tensor tensor) : kind_(Kind::tensor), tensor_(std::move(tensor)) {}
  Value(std::vector<Tensor> sequence) : kind_(Kind::sequence), sequence_(std::move(sequence)) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] Kind kind() const { return kind_; }
  /// These throw if the value is of another kind.
  [[nodiscard]] const Tensor& tensor() const;
  [[nodiscard]] const std::vector<Tensor>& sequence() const;

 private:
  Kind kind_ = Kind::none;
  Tensor tensor_;
  std::vector<Tensor> sequence_;
};

}  // namespace propfan
