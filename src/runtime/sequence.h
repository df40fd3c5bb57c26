// A sequence of tensors while a program runs.
#pragma once

#include <memory>
#include <vector>

#include "propfan/tensor.h"

namespace propfan::runtime {

/// The start of a list that its copies share, so that a Loop which carries it and appends to it pays for one item in
/// each step. A change to one copy never shows in another. All copies belong to one context.
class Sequence {
 public:
  Sequence() = default;
  explicit Sequence(std::vector<Tensor> items);

  [[nodiscard]] std::size_t size() const { return items_ ? size_ : 0; }
  [[nodiscard]] const Tensor* begin() const { return items_ ? items_->data() : nullptr; }
  [[nodiscard]] const Tensor* end() const { return begin() + size(); }
  /// Whether no item has another type.
  [[nodiscard]] bool holds_only(DataType type) const { return size() == 0 || (!is_mixed_ && begin()->type() == type); }

  void push_back(Tensor item);
  void pop_back();
  void clear() { items_.reset(); }

 private:
  std::shared_ptr<std::vector<Tensor>> items_;
  std::size_t size_ = 0;
  bool is_mixed_ = false;  // only a caller's can be, and it fits no input of a stated type
};

}  // namespace propfan::runtime
