// Each thread has its own chain of observers.
#include "ir/constant_reads.h"

#include <utility>

namespace propfan::ir {
namespace {

thread_local const ReadObserver* newest = nullptr;

}  // namespace

ReadObserver::ReadObserver(std::function<void(const Tensor&)> before_read)
    : before_read_(std::move(before_read)), outer_(std::exchange(newest, this)) {}

ReadObserver::~ReadObserver() { newest = outer_; }

void ReadObserver::notify(const Tensor& tensor) {
  if (newest != nullptr) newest->before_read_(tensor);
}

const Tensor& peek_value(const Attributes& constant) {
  for (const auto& [name, value] : constant.items()) {
    const auto* tensor = std::get_if<Tensor>(&value);
    if (tensor != nullptr && name == "value") return *tensor;
  }
  return constant.tensor("value");  // which throws
}

}  // namespace propfan::ir
