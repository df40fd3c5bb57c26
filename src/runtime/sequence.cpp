// Sequences that share their items.
#include "runtime/sequence.h"

#include <algorithm>

namespace propfan::runtime {

Sequence::Sequence(std::vector<Tensor> items)
    : items_(std::make_shared<std::vector<Tensor>>(std::move(items))),
      size_(items_->size()),
      is_mixed_(std::ranges::adjacent_find(*items_, std::not_equal_to(), &Tensor::type) != items_->end()) {}

void Sequence::push_back(Tensor item) {
  // Another copy may own the places after this one's end.
  if (!items_ || items_->size() != size_) *this = Sequence({begin(), end()});
  is_mixed_ = !holds_only(item.type());
  items_->push_back(std::move(item));
  ++size_;
}

void Sequence::pop_back() {
  --size_;
  if (is_mixed_) *this = Sequence({begin(), end()});
}

}  // namespace propfan::runtime
