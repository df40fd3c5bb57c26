// The loop structures of generated kernels.
#pragma once

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"

namespace propfan::cuda {

struct GeneratedKernel {
  std::string name;
  std::string source;
  std::vector<Request> requests;
  RangeProof proof;
  unsigned threads = 256;
  Dim blocks;
  unsigned slices = 1;  // the grid's y
  Dim condition = 1;    // it is left out at sizes that make this 0
};

/// Kernels that run in order.
struct Generated {
  std::vector<GeneratedKernel> kernels;
  Dim workspace_bytes = 0;
};

GeneratedKernel finish_kernel(const IndexWriter& code, std::string name, unsigned threads, const Dim& blocks);
/// What must come before a kernel's source, for indices of 64 bits or of 32.
std::string prelude(bool wide);
/// The whole source, with 32-bit indices if they are proven to do at these sizes.
std::string source_for(const GeneratedKernel& kernel, SymbolValues symbols);
/// `function` is the kernel, compiled.
KernelCall call_of(const GeneratedKernel& kernel, const Function& function, Parameter backwards, SymbolValues symbols);

/// How many consecutive elements, of `count`, one thread should take: a power of two that divides it.
int vector_width(const Site& site, const Dim& count);
/// The `width` consecutive elements from position `first` of a dense tensor.
Lanes consecutive_lanes(const Index& first, int width, const Dims& shape, const Condition& guard = {});

/// A grid with a thread for each `width` elements of the result, and what one thread has of it.
struct ElementThreads {
  ElementThreads(const Site& site, IndexWriter& code, int width);

  unsigned threads;
  Dim blocks;
  Index first;
  Lanes lanes;
};

/// A region's Reduce nodes, each after those that it reads.
std::vector<const ir::Node*> reductions_of(const ir::Node& node);
/// A region's norm over space; null if it has none.
const ir::Node* norm_of(const ir::Node& node);
/// Turns a wide total of `count` elements into a Reduce's value.
std::string finish_reduction(IndexWriter& code, const ir::Node& reduction, const std::string& total, const Dim& count);

/// Whether it is a Fused node, or a MatMul or Conv, which get plain loops.
bool can_generate(const ir::Node& node);
Generated generate(const Site& site);
std::unique_ptr<Tactic> make_generated_tactic(const Site& site, Generated generated);
/// A thread for each vector of the result.
Generated generate_element_kernel(const Site& site);
/// A block for each tile of the result; empty unless it is a region that transposes a large operand's last axis.
std::optional<Generated> generate_tile_kernel(const Site& site);
/// A group of threads for each row, which stays in registers if its length is fixed and modest.
Generated generate_row_kernel(const Site& site);
/// One Reduce over any axes. A long one with few results is cut into slices, which a second kernel combines.
Generated generate_reduce_kernel(const Site& site);
/// One to three kernels that read the operand of a norm over space twice at most.
Generated generate_norm_kernels(const Site& site);

}  // namespace propfan::cuda
