// Lets the owner of a graph's weights learn which of them a piece of code reads.
#pragma once

#include <functional>

#include "ir/attributes.h"

namespace propfan::ir {

/// While it lives and is its thread's newest, `Attributes::tensor` calls `before_read` on that thread.
class ReadObserver {
 public:
  explicit ReadObserver(std::function<void(const Tensor&)> before_read);
  ReadObserver(const ReadObserver&) = delete;
  ReadObserver& operator=(const ReadObserver&) = delete;
  ~ReadObserver();

  static void notify(const Tensor& tensor);

 private:
  std::function<void(const Tensor&)> before_read_;
  const ReadObserver* outer_;
};

/// The value in a Constant's attributes, for its type, shape and address. This is no read, so the content may be gone.
const Tensor& peek_value(const Attributes& constant);

}  // namespace propfan::ir
