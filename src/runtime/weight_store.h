// The one owner of an engine's weights: their plain copies on the host, and their copies in each form on the device.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "ir/constant_reads.h"
#include "ir/graph.h"

namespace propfan::runtime {

/// A weight is known by the address and size of its plain copy. That gives up its pages once a form exists from which
/// it can be made again, and has them back for as long as anything needs it. So whoever reads the constants of an
/// adopted graph does that within a Reading, or through `whole` or `keep`. Thread-safe.
class WeightStore {
  class Weight;

 public:
  using Memory = std::shared_ptr<void>;
  using Unpack = std::function<void(const void* packed, void* plain)>;
  using Restore = std::function<void(const Tensor& derived, void* plain)>;

  /// While it lives, each constant that this thread gets from `Attributes::tensor` has its content.
  class Reading {
   public:
    explicit Reading(WeightStore& store);

   private:
    std::map<const Weight*, std::shared_ptr<void>> holds_;
    ir::ReadObserver observer_;
  };

  /// It `may_release` plain copies if nothing outside the engine refers to their memory.
  explicit WeightStore(bool may_release = false) : may_release_(may_release) {}

  /// The same graph. The store owns its constants, and those of its subgraphs, while the result lives.
  [[nodiscard]] ir::GraphPtr adopt(ir::GraphPtr graph);
  /// Adopts a graph that nothing else has seen. Its large constants first get the memory of equal ones in the store, so
  /// that weights which the passes of several programs have rearranged alike are one weight.
  [[nodiscard]] ir::GraphPtr merge(ir::GraphPtr graph);

  /// The weight in a form, which `pack` makes from the plain copy unless someone holds it already. The form's name
  /// says all that its content depends on, besides the weight. Without `unpack`, the plain copy stays for good.
  Memory get(const Tensor& plain, const std::string& form, const std::function<Memory()>& pack, Unpack unpack = {});
  /// As `get`, for a form that is a weight itself: a constant in new memory, which can be packed and go in its turn.
  /// Nothing unless `plain` is a large weight of the store.
  [[nodiscard]] std::optional<Tensor> derive(const Tensor& plain, const std::string& form,
                                             const std::function<Tensor()>& make, Restore restore);

  /// The same graph. All its constants have their content while the result lives, which may outlive the store.
  [[nodiscard]] ir::GraphPtr whole(ir::GraphPtr graph);
  /// The same tensor, which has its content from now on.
  const Tensor& keep(const Tensor& plain);

 private:
  [[nodiscard]] std::shared_ptr<Weight> find(const Tensor& plain);
  [[nodiscard]] std::shared_ptr<Weight> find_or_add(const Tensor& plain);

  bool may_release_;
  std::mutex mutex_;  // never held while a weight's own is taken
  std::map<std::pair<const void*, std::size_t>, std::weak_ptr<Weight>> weights_;
  std::multimap<std::uint64_t, std::weak_ptr<Weight>> by_fingerprint_;  // the large ones
  std::size_t sweep_at_ = 1024;
};

}  // namespace propfan::runtime
