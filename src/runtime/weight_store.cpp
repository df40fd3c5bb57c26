// Counts who needs each plain copy, and finds weights by address and by content.
#include "runtime/weight_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/hash.h"
#include "core/pages.h"

namespace propfan::runtime {
namespace {

bool is_large(const Tensor& tensor) { return tensor.type() != DataType::string && tensor.bytes() >= (64U << 10U); }

/// Different weights differ in their first bytes, so only equal ones are ever read whole.
std::uint64_t fingerprint(const Tensor& large) {
  return hash_bytes({large.data<const std::byte>(), 4096}, large.bytes());
}

/// The same object, with `owned` living as long as the result does.
template <class T, class Owned>
std::shared_ptr<T> tie(std::shared_ptr<T> object, Owned owned) {
  T* const address = object.get();
  return {std::make_shared<std::pair<Owned, std::shared_ptr<T>>>(std::move(owned), std::move(object)), address};
}

struct Use {
  const Tensor* tensor;
  bool is_operand;  // else it is an attribute or lies in a region's body, where a kernel may read it at any time

  [[nodiscard]] std::uintptr_t begin() const { return reinterpret_cast<std::uintptr_t>(tensor->data()); }
  [[nodiscard]] std::uintptr_t end() const { return begin() + tensor->bytes(); }
};

void find_uses(const ir::Graph& graph, bool is_body, std::vector<Use>& uses) {
  for (const ir::Node* node : graph.nodes()) {
    for (const auto& [name, value] : node->attributes.items()) {
      const auto* tensor = std::get_if<Tensor>(&value);
      if (tensor != nullptr) uses.push_back({.tensor = tensor, .is_operand = !is_body && node->op == ir::Op::Constant});
    }
    for (const ir::GraphPtr& inner : node->graphs) find_uses(*inner, is_body || ir::has_inline_body(node->op), uses);
  }
}

/// An engine file may lay one tensor over part of another.
bool overlap_in_part(std::vector<Use> uses) {
  std::erase_if(uses, [](const Use& use) { return use.tensor->bytes() == 0; });
  std::ranges::sort(uses, {}, &Use::begin);
  const auto overlap = [](const Use& a, const Use& b) {
    return b.begin() < a.end() && (a.begin() != b.begin() || a.end() != b.end());
  };
  return std::ranges::adjacent_find(uses, overlap) != uses.end();
}

}  // namespace

class WeightStore::Weight : public std::enable_shared_from_this<Weight> {
 public:
  explicit Weight(Tensor plain) : plain_(std::move(plain)) {}

  [[nodiscard]] const Tensor& plain() const { return plain_; }

  /// The plain copy has its content while the result lives.
  [[nodiscard]] std::shared_ptr<void> hold() {
    const std::scoped_lock lock(mutex_);
    restore();
    ++holds_;
    return {nullptr, [self = shared_from_this()](void* /*nothing*/) { self->let_go(); }};
  }

  void keep() {
    const std::scoped_lock lock(mutex_);
    restore();
    is_kept_ = true;
  }

  void adopt() {
    const std::scoped_lock lock(mutex_);
    is_adopted_ = true;
  }

  Memory get(const std::string& form, const std::function<Memory()>& pack, Unpack unpack) {
    const std::scoped_lock lock(mutex_);
    if (!unpack) keep();
    Memory memory = forms_[form].lock();
    if (!memory) {
      const std::shared_ptr<void> held = hold();
      forms_[form] = memory = pack();
      if (is_adopted_ && !is_kept_ && !unpack_) {
        source_ = memory;
        unpack_ = std::move(unpack);
      }
    }
    // Holding the plain copy keeps its address from being given to other content.
    return tie(std::move(memory), shared_from_this());
  }

 private:
  void restore() {
    if (is_released_) unpack_(source_.get(), plain_.data());
    is_released_ = false;
  }

  void let_go() {
    const std::scoped_lock lock(mutex_);
    if (--holds_ > 0 || is_kept_ || !unpack_) return;
    drop_pages({plain_.data<const std::byte>(), plain_.bytes()});
    is_released_ = true;
  }

  Tensor plain_;
  std::recursive_mutex mutex_;  // a function that packs may read the constant
  std::map<std::string, std::weak_ptr<void>> forms_;
  Memory source_;  // the form that `unpack_` reads
  Unpack unpack_;
  int holds_ = 0;
  bool is_adopted_ = false;
  bool is_kept_ = false;
  bool is_released_ = false;
};

WeightStore::Reading::Reading(WeightStore& store)
    : observer_([this, &store](const Tensor& tensor) {
        const std::shared_ptr<Weight> weight = is_large(tensor) ? store.find(tensor) : nullptr;
        if (weight && !holds_.contains(weight.get())) holds_.emplace(weight.get(), weight->hold());
      }) {}

std::shared_ptr<WeightStore::Weight> WeightStore::find(const Tensor& plain) {
  const std::scoped_lock lock(mutex_);
  const auto found = weights_.find({plain.data(), plain.bytes()});
  return found != weights_.end() ? found->second.lock() : nullptr;
}

std::shared_ptr<WeightStore::Weight> WeightStore::find_or_add(const Tensor& plain) {
  const std::scoped_lock lock(mutex_);
  if (weights_.size() + by_fingerprint_.size() >= sweep_at_) {
    const auto is_gone = [](const auto& entry) { return entry.second.expired(); };
    std::erase_if(weights_, is_gone);
    std::erase_if(by_fingerprint_, is_gone);
    sweep_at_ += weights_.size();
  }
  std::weak_ptr<Weight>& entry = weights_[{plain.data(), plain.bytes()}];
  if (std::shared_ptr<Weight> known = entry.lock()) return known;
  auto weight = std::make_shared<Weight>(plain);
  entry = weight;
  if (is_large(plain)) by_fingerprint_.emplace(fingerprint(plain), weight);
  return weight;
}

ir::GraphPtr WeightStore::adopt(ir::GraphPtr graph) {
  std::vector<Use> uses;
  find_uses(*graph, false, uses);
  const bool may_release = may_release_ && !overlap_in_part(uses);
  std::vector<std::shared_ptr<Weight>> weights;
  for (const Use& use : uses) {
    if (!is_large(*use.tensor)) continue;
    Weight& weight = *weights.emplace_back(find_or_add(*use.tensor));
    may_release&& use.is_operand ? weight.adopt() : weight.keep();
  }
  return tie(std::move(graph), std::move(weights));
}

ir::GraphPtr WeightStore::merge(ir::GraphPtr graph) {
  std::vector<std::shared_ptr<Weight>> merged;  // their own graphs may go before this one is adopted
  for (ir::Node* node : graph->nodes()) {
    if (node->op != ir::Op::Constant) continue;
    const Tensor own = ir::peek_value(node->attributes);
    if (!is_large(own) || find(own)) continue;
    std::vector<std::shared_ptr<Weight>> similar;
    {
      const std::scoped_lock lock(mutex_);
      for (auto [entry, end] = by_fingerprint_.equal_range(fingerprint(own)); entry != end; ++entry) {
        similar.push_back(entry->second.lock());
      }
    }
    const auto equal = std::ranges::find_if(similar, [&](const std::shared_ptr<Weight>& other) {
      if (!other || other->plain().type() != own.type() || other->plain().bytes() != own.bytes()) return false;
      const std::shared_ptr<void> held = other->hold();
      return std::memcmp(other->plain().data(), own.data(), own.bytes()) == 0;
    });
    if (equal == similar.end()) continue;
    node->attributes.set_tensor("value", (*equal)->plain().reshaped(own.shape()));
    merged.push_back(*equal);
  }
  return adopt(std::move(graph));
}

WeightStore::Memory WeightStore::get(const Tensor& plain, const std::string& form, const std::function<Memory()>& pack,
                                     Unpack unpack) {
  return find_or_add(plain)->get(form, pack, std::move(unpack));
}

std::optional<Tensor> WeightStore::derive(const Tensor& plain, const std::string& form,
                                          const std::function<Tensor()>& make, Restore restore) {
  const std::shared_ptr<Weight> source = is_large(plain) ? find(plain) : nullptr;
  if (!source) return std::nullopt;
  const auto pack = [&] { return find_or_add(make()); };
  // A weight's lock is taken before those of the weights derived from it, and never after.
  const auto unpack = [restore = std::move(restore)](const void* packed, void* to) {
    Weight& derived = *static_cast<Weight*>(const_cast<void*>(packed));
    const std::shared_ptr<void> held = derived.hold();
    restore(derived.plain(), to);
  };
  const auto derived = std::static_pointer_cast<Weight>(source->get(form, pack, unpack));
  // The tensor owns its weight, which alone can bring its content back.
  const Tensor& value = derived->plain();
  return Tensor(value.type(), value.shape(), Memory(derived, value.data()));
}

ir::GraphPtr WeightStore::whole(ir::GraphPtr graph) {
  std::vector<Use> uses;
  find_uses(*graph, false, uses);
  std::vector<std::shared_ptr<void>> holds;
  for (const Use& use : uses) {
    if (const std::shared_ptr<Weight> weight = find(*use.tensor)) holds.push_back(weight->hold());
  }
  return tie(std::move(graph), std::move(holds));
}

const Tensor& WeightStore::keep(const Tensor& plain) {
  if (const std::shared_ptr<Weight> weight = is_large(plain) ? find(plain) : nullptr) weight->keep();
  return plain;  // NOLINT(bugprone-return-const-ref-from-parameter): constants outlive their readers
}

}  // namespace propfan::runtime
