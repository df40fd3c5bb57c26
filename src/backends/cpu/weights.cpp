// Packs each constant once, and keeps only the packed copy where that is enough.
#include "backends/cpu/weights.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/cpu/conv.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/tied_tables.h"
#include "core/pages.h"
#include "passes/quantise/integer_products.h"

namespace propfan::cpu {
namespace {

struct Use {
  const Tensor* tensor;
  bool as_weights;

  [[nodiscard]] std::uintptr_t begin() const { return reinterpret_cast<std::uintptr_t>(tensor->data()); }
};

/// Every read of a constant, by address.
std::vector<Use> find_uses(const ir::Graph& graph) {
  std::vector<Use> uses;
  const auto add = [&](ir::Expr x, bool as_weights) {
    if (x && x.is(ir::Op::Constant)) uses.push_back({&x->attributes.tensor("value"), as_weights});
  };
  for (const ir::Node* node : graph.nodes()) {
    const bool is_product = node->op == ir::Op::MatMul || passes::is_integer_product(*node) ||
                            (node->op == ir::Op::Conv && !has_filler_taps(*node));
    const bool is_tied = node->op == ir::Op::View && is_tied_view(node->result());
    for (std::size_t i = is_tied_gather(*node) ? 1 : 0; i < node->inputs.size(); ++i) {
      add(node->inputs[i], is_tied || (is_product && i == 1));
    }
    // An engine file stores equal tensors once, whatever holds them.
    for (const auto& [name, value] : node->attributes.items()) {
      const auto* tensor = std::get_if<Tensor>(&value);
      if (tensor != nullptr && node->op != ir::Op::Constant) uses.push_back({tensor, false});
    }
  }
  for (const ir::Port& port : graph.outputs()) add(port.value, false);
  std::ranges::sort(uses, {}, &Use::begin);
  return uses;
}

constexpr std::size_t least_bytes = std::size_t{64} << 10;

/// A subgraph, or a region's, may hold the same bytes as the graph's own constants.
bool may_hide_uses(const ir::Graph& graph) {
  const auto holds_large = [](const ir::GraphPtr& inner) {
    return std::ranges::any_of(find_uses(*inner), [](const Use& use) { return use.tensor->bytes() >= least_bytes; });
  };
  return std::ranges::any_of(graph.nodes(), [&](const ir::Node* node) {
    return ir::has_inline_body(node->op) ? std::ranges::any_of(node->graphs, holds_large) : !node->graphs.empty();
  });
}

}  // namespace

void WeightCache::Loan::drop() {
  packed = copy.lock();
  if (packed) drop_pages({tensor.data<std::byte>(), tensor.bytes()});
}

void WeightCache::Loan::repay() {
  if (packed) unpack(packed.get(), static_cast<float*>(tensor.data()));
  packed.reset();
}

/// Weights of middling size lie side by side in slabs, so that they too get huge pages. Untouched pages cost nothing.
std::shared_ptr<float> WeightCache::allocate(Index count) {
  constexpr Index slab_floats = Index{16} << 20;
  const auto fresh = [&](Index size) {
    return std::static_pointer_cast<float>(allocate_memory(size * sizeof(float), allocator_));
  };
  if (allocator_ || count < slab_floats / 1024 || count > slab_floats / 4) return fresh(count);
  if (!slab_ || slab_used_ + count > slab_floats_) {
    // Slabs grow with the weights, so that an engine reserves addresses in proportion to those.
    slab_floats_ = std::min(std::max(2 * slab_floats_, count), slab_floats);
    slab_ = fresh(slab_floats_);
    slab_used_ = 0;
  }
  // With a count of its own, so that its entry expires with its kernels: another constant may get the same address.
  float* start = slab_.get() + std::exchange(slab_used_, round_up(slab_used_ + count, 16));
  return {start, [slab = slab_](float* /*start*/) mutable { slab.reset(); }};
}

Packed WeightCache::get(const void* source, const std::string& form, Index count,
                        const std::function<void(float*)>& pack, Unpack unpack) {
  const std::lock_guard lock(mutex_);
  std::weak_ptr<const float>& entry = entries_[{source, form}];
  if (const auto loan = loans_.find(source); loan != loans_.end()) loan->second.is_asked_for = true;
  if (Packed packed = entry.lock()) return packed;
  const auto memory = allocate(count);
  auto loan = loans_.extract(source);
  if (loan) loan.mapped().repay();
  pack(memory.get());
  if (loan && unpack) {
    Loan& lent = loans_.insert(std::move(loan)).position->second;
    lent.copy = memory;
    lent.unpack = std::move(unpack);
    if (!is_restored_) lent.drop();
  }
  entry = memory;
  if (entries_.size() % 256 == 0) std::erase_if(entries_, [](const auto& item) { return item.second.expired(); });
  return memory;
}

void WeightCache::lend(const ir::Graph& graph) {
  const std::lock_guard lock(mutex_);
  if (is_restored_) return lend_again(graph);
  if (may_hide_uses(graph)) return;
  const std::vector<Use> uses = find_uses(graph);
  std::uintptr_t end = 0;
  for (std::size_t i = 0; i < uses.size(); ++i) {
    const Use& use = uses[i];
    const bool starts_alone = use.begin() >= end;
    end = std::max(end, use.begin() + use.tensor->bytes());
    const bool ends_alone = i + 1 == uses.size() || uses[i + 1].begin() >= end;
    if (use.as_weights && starts_alone && ends_alone && use.tensor->bytes() >= least_bytes) {
      loans_.emplace(use.tensor->data(), Loan{*use.tensor});
    }
  }
}

void WeightCache::lend_again(const ir::Graph& graph) {
  const bool is_unclear = may_hide_uses(graph);
  const std::vector<Use> uses = find_uses(graph);
  for (auto item = loans_.begin(); item != loans_.end();) {
    Loan& loan = item->second;
    const auto begin = reinterpret_cast<std::uintptr_t>(loan.tensor.data());
    const auto reads_content = [&](const Use& use) {
      if (use.begin() >= begin + loan.tensor.bytes() || use.begin() + use.tensor->bytes() <= begin) return false;
      return !use.as_weights || !loan.is_asked_for || use.begin() != begin;
    };
    if (is_unclear || std::ranges::any_of(uses, reads_content)) {
      loan.repay();
      item = loans_.erase(item);
    } else {
      loan.drop();
      ++item;
    }
  }
}

void WeightCache::restore() {
  const std::lock_guard lock(mutex_);
  is_restored_ = true;
  for (auto& [source, loan] : loans_) {
    loan.repay();
    loan.is_asked_for = false;
  }
}

}  // namespace propfan::cpu
