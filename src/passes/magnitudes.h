// Guesses, from a graph alone, at what its values are like. They decide precision, so no result may depend on them.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

struct Magnitude {
  /// What inputs, sizes and positions are taken to reach.
  static constexpr double unknown = 1024;

  double typical = unknown;
  double least = 0;            // of a constant; else 0
  bool is_raw = true;          // no product or norm has brought it to about 1
  bool is_positive = false;    // or zero
  bool spans_decades = false;  // as squares, exponentials and probabilities do
  bool is_energy = false;      // a long sum of squares
};

/// By node id.
std::vector<Magnitude> guess_magnitudes(const ir::Graph& graph);

/// MatMul, Conv, ConvTranspose and Attention.
bool is_product(const ir::Node& node);

/// Whether a Reduce combines so many elements that none of them matters on its own.
bool is_long_reduction(const ir::Node& node);

}  // namespace propfan::passes
