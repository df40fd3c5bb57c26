// Our products on tensor cores: MatMul and Conv with constant weights.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::cuda {

/// Whether a main loop of that GPU takes this MatMul or Conv.
bool suits_product_kernel(const ir::Node& node, Precision precision, const Gpu& gpu);
/// Whether it is a Conv with groups of so few channels that the depthwise kernel takes it.
bool suits_depthwise_kernel(const ir::Node& node);

void offer_hopper_product(const Site& site, Tactics& tactics);
void offer_mma_product(const Site& site, Tactics& tactics);

/// Those of every main loop. All pack a MatMul's 16-bit weights as kernels/tile_packing.cuh says.
inline void offer_tiled_products(const Site& site, Tactics& tactics) {
  offer_hopper_product(site, tactics);
  offer_mma_product(site, tactics);
}

}  // namespace propfan::cuda
