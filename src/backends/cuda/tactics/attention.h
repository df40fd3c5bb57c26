// What the attention kernels take, and what their tactics share.
#pragma once

#include "backends/cuda/codegen/inline_function.h"

namespace propfan::cuda {

/// Whether a kernel of that GPU takes this Attention node.
bool is_fused_attention(const ir::Node& node, const Gpu& gpu);
/// Of such a node.
bool suits_tensor_cores(const ir::Node& node, const Gpu& gpu);
/// By which an Attention that stores codes multiplies its result; 1 for any other.
double output_factor(const ir::Node& node);
/// The constants that stand for the attributes of an Attention or a CachedAttention.
std::string score_definitions(const ir::Node& node);
/// What multiplies a score just before the mask is added: the soft cap if there is one.
double last_scale(const ir::Node& node);
/// Between the spans of two items of the batch.
std::int64_t spans_stride(const ir::Node& node, SymbolValues symbols);

/// One variant of a kernel, with its mask's code.
class AttentionFunction {
 public:
  /// `definitions` are those beyond what all attention kernels take.
  AttentionFunction(const Site& site, std::shared_ptr<const InlineFunction> mask, const char* file, std::int64_t warps,
                    const std::string& definitions = "");

  [[nodiscard]] const Function& typical() const { return typical_; }
  /// Gives a call its kernel for these sizes, and the parameters that follow the kernel's own.
  void complete(KernelCall& call, SymbolValues symbols) const;

 private:
  [[nodiscard]] const Function& compile(SymbolValues symbols) const;

  Compiler& compiler_;
  std::shared_ptr<const InlineFunction> mask_;
  const char* file_;
  std::string definitions_;
  bool is_narrow_;
  const Function& typical_;
};

}  // namespace propfan::cuda
