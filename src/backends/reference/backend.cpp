// The reference back end.
#include "backends/reference/backend.h"

#include <new>

#include "ir/rewrite.h"
#include "runtime/host_kernel.h"

namespace propfan::reference {
namespace {

class ReferenceBackend final : public runtime::Backend {
 public:
  explicit ReferenceBackend(std::shared_ptr<Allocator> allocator) : allocator_(std::move(allocator)) {}

  [[nodiscard]] Device device() const override { return {Device::Kind::reference}; }

  [[nodiscard]] ir::GraphPtr lower(const ir::Graph& graph) const override { return ir::rewrite(graph, {}); }

  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes,
                                                        SymbolValues /*typical*/) override {
    std::vector<std::unique_ptr<runtime::Kernel>> kernels;
    for (const ir::Node* node : nodes) kernels.push_back(runtime::make_host_kernel(*node));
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
  std::shared_ptr<Allocator> allocator_;
};

}  // namespace

std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options) {
  return std::make_unique<ReferenceBackend>(options.load.allocator);
}

}  // namespace propfan::reference
