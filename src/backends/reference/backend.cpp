// The reference back end.
#include "backends/reference/backend.h"

#include <new>

#include "backends/reference/overflow.h"
#include "ir/rewrite.h"
#include "ir/scalar_ops.h"
#include "runtime/host_kernel.h"

namespace propfan::reference {
namespace {

class GuardedLaunch final : public runtime::Launch {
 public:
  GuardedLaunch(const ir::Node& node, SymbolValues symbols) : node_(node), symbols_(symbols.begin(), symbols.end()) {}

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    runtime::evaluate_on_host(node_, symbols_, arguments, queue.random_keys());
    if (has_overflowed(node_, symbols_, arguments)) queue.report_overflow(ir::Site::of(node_));
  }

 private:
  const ir::Node& node_;
  std::vector<std::int64_t> symbols_;
};

class GuardedKernel final : public runtime::Kernel {
 public:
  explicit GuardedKernel(const ir::Node& node) : node_(node) {}

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    return std::make_unique<GuardedLaunch>(node_, symbols);
  }
  [[nodiscard]] std::string tactic() const override { return "reference"; }

 private:
  const ir::Node& node_;
};

class ReferenceBackend final : public runtime::Backend {
 public:
  explicit ReferenceBackend(const runtime::BackendOptions& options)
      : options_(options), allocator_(options.load.allocator) {}

  [[nodiscard]] Device device() const override { return {Device::Kind::reference}; }

  [[nodiscard]] ir::GraphPtr lower(const ir::Graph& graph) const override { return ir::rewrite(graph, {}); }

  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes,
                                                        SymbolValues /*typical*/) override {
    std::vector<std::unique_ptr<runtime::Kernel>> kernels;
    for (const ir::Node* node : nodes) {
      const bool computes = !ir::is_movement(node->op) && !node->result().is(ir::Scalar::bitcast);
      kernels.push_back(computes && options_.guards(*node) ? std::make_unique<GuardedKernel>(*node)
                                                           : runtime::make_host_kernel(*node));
    }
    return kernels;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    constexpr auto alignment = std::align_val_t{runtime::memory_alignment};
    void* data = allocator_ ? allocator_->allocate(Device::cpu(), bytes, runtime::memory_alignment)
                            : ::operator new(bytes, alignment, std::nothrow);
    if (data == nullptr) fail(ErrorCode::out_of_memory, "cannot allocate {} bytes of host memory", bytes);
    return {data, [allocator = allocator_, bytes](void* memory) {
              if (allocator) return allocator->deallocate(Device::cpu(), memory, bytes);
              ::operator delete(memory, alignment);
            }};
  }

  std::shared_ptr<void> upload(const Tensor& tensor) override {
    return {std::make_shared<Tensor>(tensor), tensor.data()};
  }

  std::unique_ptr<runtime::Queue> make_queue() override { return std::make_unique<runtime::Queue>(); }

 private:
  const runtime::BackendOptions& options_;
  std::shared_ptr<Allocator> allocator_;
};

}  // namespace

std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options) {
  return std::make_unique<ReferenceBackend>(options);
}

}  // namespace propfan::reference
