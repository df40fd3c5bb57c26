// A stand-in for the CUDA module that needs no GPU. It has the GPU's passes and its generated kernels, which run on the
// host with checks; products take their generated loops, and the evaluator does the work of the hand-written kernels.
#include <algorithm>

#include "backends/cuda/codegen/generated.h"
#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tactics/cached_attention.h"
#include "backends/cuda/tuning/selection.h"
#include "backends/reference/backend.h"
#include "cached_attention.h"
#include "engine/devices.h"
#include "host_compiler.h"
#include "operands.h"

namespace propfan::emulator {
namespace {

Source source_of(const cuda::GeneratedKernel& kernel, SymbolValues symbols) {
  return {kernel.name, source_for(kernel, symbols)};
}

class Launch final : public runtime::Launch {
 public:
  Launch(const cuda::Site& site, const cuda::Generated& generated, SymbolValues symbols)
      : site_(site), generated_(generated), symbols_(symbols.begin(), symbols.end()) {
    for (const cuda::GeneratedKernel& kernel : generated.kernels) {
      threads_.push_back(compile_for_host({source_of(kernel, symbols)})[0]);
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return generated_.workspace_bytes.evaluate(symbols_); }

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    const std::vector<Extent> extents = extents_of(site_.node, symbols_, arguments, workspace_bytes());
    for (const Extent& extent : extents) {
      if (extent.is_writable) spoil(extent, extent.begin == arguments.outputs[0]);
    }
    const ir::RandomKeys random_keys = queue.random_keys();
    cuda::Reports reports;
    for (std::size_t i = 0; i < threads_.size(); ++i) {
      const cuda::GeneratedKernel& kernel = generated_.kernels[i];
      if (kernel.condition.evaluate(symbols_) == 0) continue;
      std::vector<long long> words = {site_.node.id % 2};  // whether it walks backwards
      for (const cuda::Request& request : kernel.requests) {
        words.push_back(request.at(symbols_).resolve(arguments, &reports, &random_keys));
      }
      const Block launch{.threads = {kernel.threads, 1},
                         .blocks = {cuda::blocks(kernel.blocks.evaluate(symbols_)).grid[0], kernel.slices},
                         .extents = extents.data(),
                         .extents_end = extents.data() + extents.size(),
                         .parameters = words.data()};
      if (const char* fault = run_grid(threads_[i], launch)) {
        fail(ErrorCode::internal, "{} in the kernel of {}:\n{}", fault, describe(site_.node), kernel.source);
      }
    }
    site_.session.deliver(reports, queue);
  }

 private:
  /// NaN shows what a kernel leaves out. The gaps of a result are not its own.
  void spoil(const Extent& extent, bool is_result) const {
    const std::optional<ir::JoinedPart> part = is_result ? ir::JoinedPart::of(site_.node) : std::nullopt;
    const auto size = static_cast<std::ptrdiff_t>(size_of(site_.node.type().element));
    const std::ptrdiff_t all = extent.end - extent.begin;
    const std::ptrdiff_t width = part ? site_.node.type().shape.back().constant() * size : all;
    for (std::ptrdiff_t row = 0; row < all; row += part ? part->pitch * size : all)
      std::fill_n(const_cast<char*>(extent.begin) + row, width, '\xff');
  }

  const cuda::Site& site_;
  const cuda::Generated& generated_;
  std::vector<std::int64_t> symbols_;
  std::vector<Thread> threads_;
};

class Kernel final : public runtime::Kernel {
 public:
  explicit Kernel(const cuda::Site& site) : site_{site.session, site.node, {}}, generated_(cuda::generate(site)) {}

  void add_sources(std::vector<Source>& sources, SymbolValues symbols) const {
    for (const cuda::GeneratedKernel& kernel : generated_.kernels) sources.push_back(source_of(kernel, symbols));
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    return std::make_unique<Launch>(site_, generated_, symbols);
  }
  [[nodiscard]] std::string tactic() const override { return "emulated " + generated_.kernels[0].name; }

 private:
  cuda::Site site_;
  cuda::Generated generated_;
};

class Backend final : public runtime::Backend {
 public:
  explicit Backend(const runtime::BackendOptions& options)
      : session_(options), host_(reference::make_backend(options)) {}

  [[nodiscard]] Device device() const override { return Device::cuda(); }
  [[nodiscard]] ir::GraphPtr lower(const ir::Graph& graph) const override {
    return cuda::lower(graph, session_.options.precision, session_.gpu);
  }

  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes,
                                                        SymbolValues typical) override {
    std::vector<std::unique_ptr<runtime::Kernel>> kernels = host_->compile(nodes, typical);
    std::vector<Source> sources;
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      if (cuda::has_cached_kernel(ir::core_of(*nodes[i]) != nullptr ? *ir::core_of(*nodes[i]) : *nodes[i])) {
        cuda::select_kernels(session_, nodes.subspan(i, 1), typical);  // the GPU's own kernel must compile
        kernels[i] = make_cached_attention(session_, *nodes[i]);
      }
      if (!cuda::can_generate(*nodes[i])) continue;
      auto kernel = std::make_unique<Kernel>(cuda::Site{session_, *nodes[i], typical});
      kernel->add_sources(sources, typical);
      kernels[i] = std::move(kernel);
    }
    compile_for_host(sources);
    return kernels;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return host_->allocate(bytes); }
  std::shared_ptr<void> upload(const Tensor& tensor) override { return host_->upload(tensor); }
  std::unique_ptr<runtime::Queue> make_queue() override { return host_->make_queue(); }

 private:
  cuda::Session session_;
  std::unique_ptr<runtime::Backend> host_;
};

class Module final : public runtime::DeviceModule {
 public:
  std::vector<DeviceInfo> devices() override { return {{.device = Device::cuda(), .name = "Emulated GPU"}}; }

  std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options) override {
    return std::make_unique<Backend>(options);
  }

  Tensor transfer(const Tensor& /*tensor*/, Device /*device*/) override {
    fail(ErrorCode::device, "the emulated GPU has no memory of its own");
  }
};

}  // namespace
}  // namespace propfan::emulator

/// Makes it the device "cuda", or ends that. $PROPFAN_CUDA_DRY_RUN must name the generation that it stands for.
extern "C" void propfan_emulate_gpu(bool emulates) {
  static propfan::emulator::Module module;
  propfan::engine::replace_device_module(emulates ? &module : nullptr);
}
