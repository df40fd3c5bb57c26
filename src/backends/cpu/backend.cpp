// The CPU as a device: its memory, its queue, and a kernel for each node.
#include "backends/cpu/backend.h"

#include <optional>

#include "backends/cpu/attention_masks.h"
#include "backends/cpu/code_product.h"
#include "backends/cpu/codes.h"
#include "backends/cpu/conv.h"
#include "backends/cpu/denormals.h"
#include "backends/cpu/few_queries.h"
#include "backends/cpu/gather_elements.h"
#include "backends/cpu/gather_sum.h"
#include "backends/cpu/lower.h"
#include "backends/cpu/machine.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/moments.h"
#include "backends/cpu/rest.h"
#include "backends/cpu/tied_tables.h"
#include "backends/cpu/true_positions.h"
#include "backends/cpu/tuner.h"
#include "backends/cpu/weights.h"
#include "passes/fuse/fuse_weight_codes.h"

namespace propfan::cpu {
namespace {

using ir::Op;

/// Work is done by the time that a launch returns.
class CpuQueue final : public runtime::Queue {
 public:
  void begin(std::optional<Stream> /*stream*/) override { scope_.emplace(); }
  void end() noexcept override { scope_.reset(); }

 private:
  std::optional<RunScope> scope_;
};

class CpuBackend final : public runtime::Backend {
 public:
  explicit CpuBackend(const runtime::BackendOptions& options)
      : options_(options),
        weights_(*options.weights, options.load.allocator),
        resources_{choose_routines(),
                   std::min(options.load.threads > 0 ? options.load.threads : usable_cpus(), max_threads), weights_,
                   options.workspace_bytes} {}

  [[nodiscard]] Device device() const override { return Device::cpu(); }
  [[nodiscard]] ir::GraphPtr lower(const ir::Graph& graph) const override {
    return cpu::lower(resources_.simd, graph, options_);
  }

  std::vector<KernelPtr> compile(std::span<const ir::Node* const> nodes, SymbolValues typical) override {
    const runtime::WeightStore::Reading reading(*options_.weights);
    Tuner tuner(resources_, options_, nodes, typical);
    std::vector<KernelPtr> kernels;
    kernels.reserve(nodes.size());
    const DenormalKeepers keepers = nodes.empty() ? DenormalKeepers() : find_denormal_keepers(*nodes[0]->graph);
    for (const ir::Node* node : nodes) {
      const runtime::WeightStore::Reading for_node(*options_.weights);  // so that plain copies go one by one
      KernelPtr kernel = compile_node(*node, typical, tuner);
      if (node->op == Op::Product && ir::Product(*node).has_rest)
        kernel = add_rest(resources_, *node, std::move(kernel), keepers.rests[node->id]);
      kernels.push_back(kernel && keepers.kernels[node->id] ? keep_denormals(std::move(kernel)) : std::move(kernel));
      if (options_.load.progress) options_.load.progress("tuning", kernels.size(), nodes.size());
    }
    return kernels;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return allocate_memory(bytes, options_.load.allocator); }
  std::shared_ptr<void> upload(const Tensor& tensor) override {
    return {std::make_shared<Tensor>(tensor), tensor.data()};
  }
  std::unique_ptr<runtime::Queue> make_queue() override { return std::make_unique<CpuQueue>(); }

 private:
  KernelPtr compile_node(const ir::Node& node, SymbolValues typical, Tuner& tuner) const {
    if (is_gather_sum(node)) return make_gather_sum(resources_, node);
    if (passes::has_weight_codes(node))
      return make_code_product(resources_, node, options_.precision != Precision::fp32);
    if (node.op == Op::Dequantise) return make_dequantise(resources_, node);
    if (has_byte_kernel(resources_.simd, node)) return make_byte_product(resources_, node, typical);
    if (is_element_gather(node)) return make_element_gather(resources_, node);
    if (is_interpolation(node)) return make_interpolation(resources_, node);
    if (is_tied_gather(node)) return make_tied_gather(resources_, node);
    if (node.op == Op::Gather || is_gather_pair(node)) return make_gather(resources_, node);
    if (can_compute_mask(node)) return make_attention(resources_, node);
    if (sweeps_booleans(node)) return make_boolean_sweep(node);
    if (is_range(node)) return make_range(resources_, node);
    if (is_moments(node)) return make_moments(resources_, node);
    if (is_table(node)) return make_table(resources_, node);
    if (node.op == Op::Fused) return make_region(resources_, node);
    if (pools_bytes(node)) return make_window(resources_, node);
    if (node.op == Op::CachedAttention) return make_cached_attention(resources_, node);
    if (node.op == Op::Recurrence) return make_recurrence(resources_, node);
    if (node.op == Op::Concat) return make_concat(resources_, node);
    if (node.op == Op::Pad) return make_pad(resources_, node);
    if (node.op == Op::Sort) return make_sort(resources_, node);
    if (node.op == Op::Dims) return make_dims(node);
    if (KernelPtr kernel = node.op == Op::Scatter ? make_scatter(resources_, node) : nullptr) return kernel;
    if (KernelPtr kernel = node.op == Op::Iota ? make_iota(resources_, node) : nullptr) return kernel;
    if (works_along_axis(resources_.simd, node)) return make_along_axis(resources_, node);
    if (has_float_kernel(node)) {
      if (is_matmul(node)) return make_matmul(resources_, node);
      if (is_conv(node)) {
        KernelPtr kernel = tuner.choose(node, conv_tactics(resources_.simd, node, typical));
        return has_filler_taps(node) ? skip_filler_taps(resources_, node, std::move(kernel)) : std::move(kernel);
      }
      if (node.op == Op::Attention) return make_attention(resources_, node);
      if (node.op == Op::Norm) return make_norm(resources_, node);
      if (node.op == Op::Softmax) return make_softmax(resources_, node);
      if (node.op == Op::Reduce) return make_reduce(resources_, node);
      if (node.op == Op::Window) return make_window(resources_, node);
    }
    return make_kernel("evaluator", [&node](SymbolValues symbols) { return plan_evaluated(node, symbols); });
  }

  const runtime::BackendOptions& options_;
  WeightPacker weights_;
  Resources resources_;
};

}  // namespace

std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options) {
  return std::make_unique<CpuBackend>(options);
}

DeviceInfo device_info() {
  const Routines& simd = choose_routines();
  return {Device::cpu(),
          processor_name(),
          text("{}{}, {} threads, {}", simd.name, simd.bytes.left_bytes == 1 ? " with VNNI" : "", usable_cpus(),
               onednn_version()),
          memory_bytes(),
          {}};
}

}  // namespace propfan::cpu
