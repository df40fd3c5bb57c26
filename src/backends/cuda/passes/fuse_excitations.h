// Squeeze-and-excitation: a mean over space, two small dense layers, and element-wise work that spreads their result
// over space again. As four or more kernels, most of its time would be their launches.
//
// It becomes a Fused node of the form "excitation", for kernels/excitation.cuh. Its layers are written as sums, so it
// has no core. Its attributes "activation" and "gate" name their activations, if they have any.
#pragma once

#include "ir/graph.h"

namespace propfan::cuda {

/// The node's first inputs. Weights are [hidden][channels], and biases are float32.
struct ExcitationInput {
  static constexpr std::size_t squeezed = 0;
  static constexpr std::size_t first_weights = 1;
  static constexpr std::size_t first_bias = 2;
  static constexpr std::size_t second_weights = 3;
  static constexpr std::size_t second_bias = 4;
};

inline bool is_excitation(const ir::Node& node) {
  return node.op == ir::Op::Fused && node.attributes.text("form") == "excitation";
}

/// In its body, the second layer's result.
ir::Expr gates_of(const ir::Node& excitation);

/// For a graph whose regions are fused.
ir::GraphPtr fuse_excitations(const ir::Graph& graph);

}  // namespace propfan::cuda
