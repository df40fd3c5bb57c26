// Guesses, from a graph alone, at what its values are like. They decide precision, so no result may depend on them.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

struct Magnitude {
  /// What inputs, sizes and positions are taken to reach.
  static constexpr double unknown = 1024;

  enum class Form : std::uint8_t {
    other,
    quadratic,  // data times data
    moment,     // many of those, summed or averaged
  };

  double typical = unknown;
  double least = 0;            // of a constant; else 0
  double mean = 0;             // of a constant
  double highest = 0;          // of a constant, with its sign
  bool is_raw = true;          // no product or norm has brought it to about 1
  bool is_positive = false;    // or zero
  bool spans_decades = false;  // as squares, exponentials and probabilities do
  Form form = Form::other;

  /// A sum of squares.
  [[nodiscard]] bool is_energy() const { return form == Form::moment && is_positive; }
};

/// By node id.
std::vector<Magnitude> guess_magnitudes(const ir::Graph& graph);

/// A constant, which may be broadcast.
bool is_weight(ir::Expr x);

/// MatMul, Conv, ConvTranspose and Attention.
bool is_product(const ir::Node& node);
/// Those of its subgraphs too.
std::vector<const ir::Node*> products_of(const ir::Graph& graph);

/// Whether it is a MatMul of each row with itself.
bool is_squared_norm(const ir::Node& node);

/// Whether a Reduce combines so many elements that none of them matters on its own.
bool is_long_reduction(const ir::Node& node);

}  // namespace propfan::passes
