// The list of the functions that offer tactics.
#include "backends/cuda/tuning/subject.h"

#include <algorithm>
#include <ranges>

#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/passes/join_in_place.h"
#include "backends/cuda/tactics/cached_attention.h"
#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/row_moments.h"
#include "backends/cuda/tactics/streaming_product.h"
#include "core/files.h"
#include "ir/joined_part.h"

namespace propfan::cuda {
namespace {

using std::size_t;

constexpr std::array offers = {offer_tiled_products, offer_depthwise,        offer_cublas,     offer_exact_product,
                               offer_cudnn,          offer_hopper_attention, offer_attention,  offer_cached_attention,
                               offer_scans,          offer_sorting,          offer_recurrence, offer_excitation,
                               offer_generated};

/// What hand-written kernels see of a node with generated work, on the node's own operands: a Product as far as its
/// terms go, or the attention in a Fused node. Any other node is itself.
std::shared_ptr<const ir::Node> core_in_place(const ir::Node& node) {
  if (node.op == ir::Op::Product && ir::Product(node).has_rest) {
    const auto head = std::make_shared<ir::Node>(*ir::Product(node).finished.node);
    head->op = node.op;
    head->attributes = node.attributes;
    head->graphs = node.graphs;
    head->inputs.assign(node.inputs.begin(), node.inputs.begin() + ir::ProductInput::extras);
    return head;
  }
  const ir::Node* inner = node.op == ir::Op::Fused ? core_of(node) : nullptr;
  if (inner == nullptr) return {std::shared_ptr<void>(), &node};
  const auto core = std::make_shared<ir::Node>(*inner);
  for (size_t i = 0; i < core->inputs.size(); ++i) {
    if (node.inputs[i]) core->inputs[i] = node.inputs[i];
  }
  return core;
}

void offer_all(const Site& site, Tactics& tactics) {
  if (is_matmul(site.node) && ir::has_quantised_rows(site.node.attributes)) {
    offer_dequantising(site, tactics);
    offer_generated(site, tactics);
    return;
  }
  if (has_gaps(site.node)) {
    offer_tiled_products(site, tactics);
    offer_generated(site, tactics);
    return;
  }
  for (const auto offer : offers) offer(site, tactics);
}

void keep_wanted(Tactics& tactics) {
  const std::string wanted = environment("PROPFAN_CUDA_TACTIC");
  const auto is_wanted = [&](const std::unique_ptr<Tactic>& tactic) {
    return std::ranges::any_of(std::views::split(wanted, '|'), [&](const auto& start) {
      return tactic->name().starts_with(std::string_view(start.begin(), start.end()));
    });
  };
  if (std::ranges::any_of(tactics, is_wanted)) std::erase_if(tactics, std::not_fn(is_wanted));
}

}  // namespace

Subject::Subject(const ir::Node& node)
    : stores_moments(node.op == ir::Op::Product && node.types.size() > 1),
      single(stores_moments ? without_moments(node) : std::shared_ptr<const ir::Node>(std::shared_ptr<void>(), &node)),
      prologue(NormPrologue::of(*single)),
      whole(prologue ? prologue->product() : single),
      core(core_in_place(*whole)) {}

Tactics Subject::tactics(Session& session, SymbolValues sizes) const {
  Site site{session, *core, sizes, core != whole ? whole.get() : nullptr};
  const bool norms_operand = prologue && prologue->input == 0;
  Tactics all;
  offer_streaming(site, norms_operand ? &*prologue : nullptr, all);
  const size_t with_norm = norms_operand ? all.size() : 0;
  site.norm = prologue && single->input(moments_input) ? &*prologue : nullptr;
  site.stores_moments = stores_moments;
  offer_all(site, all);
  for (size_t i = 0; i < all.size(); ++i) {
    const bool uses_moments = all[i]->uses_moments();
    if (prologue && i >= with_norm && !(uses_moments && site.norm != nullptr))
      all[i] = after_norm(site, *prologue, std::move(all[i]));
    if (stores_moments && !uses_moments) all[i] = then_moments(site, std::move(all[i]));
  }
  keep_wanted(all);
  return all;
}

}  // namespace propfan::cuda
