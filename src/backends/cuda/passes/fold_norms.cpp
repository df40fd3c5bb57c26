// Finds the Norms that lie between products, and computes their readers' new weights.
#include "backends/cuda/passes/fold_norms.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

#include "backends/cuda/passes/absorb_norms.h"
#include "core/types.h"
#include "core/workers.h"
#include "passes/match.h"

namespace propfan::cuda {
namespace {

using ir::Expr;
using ir::Node;
using ir::Op;
using std::int64_t;
using std::size_t;
using Floats = std::vector<float>;

/// Beyond these a norm is a small part of the time, and the copy of the weights slows each load.
constexpr int64_t most_depth = 1536;
constexpr int64_t most_weights = 1 << 24;

/// Of a Constant, or `absent` for each element of a null one.
Floats floats_of(Expr x, int64_t count, float absent) {
  Floats values(static_cast<size_t>(count), absent);
  if (x) convert(passes::tensor_of(x)->data(), x.element(), values.data(), DataType::float32, count);
  return values;
}

/// Empty unless all are within float16's range.
std::optional<Tensor> narrowed(const Floats& values, DataType type) {
  if (!std::ranges::all_of(values, [](float value) { return std::abs(value) < 65504; })) return std::nullopt;
  Tensor tensor(type, {std::ssize(values)});
  convert(values.data(), DataType::float32, tensor.data(), type, tensor.size());
  return tensor;
}

/// What a product that reads a Norm gets instead.
struct Change {
  NormChain chain;
  size_t input = 0;
  std::optional<Tensor> factors = {};  // its weights, or the gain of its residual
  std::optional<Tensor> bias = {};
  bool is_bounded = false;
};

/// Gives [depth, width] weights the gain and the centring.
class Folder {
 public:
  Folder(const Tensor& weights, const NormChain& chain)
      : weights_(weights),
        folded_(weights.type(), weights.shape()),
        gain_(floats_of(chain.gain, weights.shape()[0], 1)),
        shift_(floats_of(chain.norm->input(2), weights.shape()[0], 0)),
        squares_(static_cast<size_t>(weights.shape()[1])),
        centres_(chain.norm->attributes.flag("centre")) {}

  /// Adds the shift's product to `bias`. Empty if float16's range would cost the weights accuracy.
  std::optional<Tensor> fold(Floats& bias) {
    constexpr size_t band = 256;
    std::atomic<bool> is_safe = true;
    on_all_cores((bias.size() + band - 1) / band, [&](size_t i) {
      const std::span<float> own = std::span(bias).subspan(i * band, std::min(band, bias.size() - (i * band)));
      const std::optional<Floats> means = survey(i * band, own);
      if (means) write(i * band, *means);
      if (!means) is_safe = false;
    });
    return is_safe ? std::optional(folded_) : std::nullopt;
  }

  /// What no sum of a column can exceed, after `fold`: the squares of a normalised row add up to at most its length.
  [[nodiscard]] float bound(size_t column) const {
    return std::sqrt(static_cast<float>(gain_.size()) * squares_[column]);
  }

 private:
  [[nodiscard]] size_t place(size_t k, size_t column) const {
    return (k * static_cast<size_t>(weights_.shape()[1])) + column;
  }

  void load(const Tensor& from, size_t k, size_t first, Floats& row) const {
    convert(from.data<const std::uint16_t>() + place(k, first), from.type(), row.data(), DataType::float32,
            std::ssize(row));
  }

  /// What to take from each of the columns from `first` on.
  [[nodiscard]] std::optional<Floats> survey(size_t first, std::span<float> bias) {
    const auto depth = static_cast<float>(gain_.size());
    const float share = centres_ ? 1 / depth : 0;
    Floats row(bias.size());
    Floats means(bias.size());
    const std::span<float> squares = std::span(squares_).subspan(first, bias.size());
    for (size_t k = 0; k < gain_.size(); ++k) {
      load(weights_, k, first, row);
      const float gain = gain_[k];
      const float shift = shift_[k];
      for (size_t n = 0; n < row.size(); ++n) {
        const float weight = row[n];
        means[n] += weight * gain * share;
        squares[n] += weight * gain * (weight * gain);
        bias[n] += weight * shift;
      }
    }
    // A subnormal number is off by up to 2^-25.
    const auto is_safe = [&](float sum) { return sum == 0 || (sum > 0x1p-26F * depth && sum < 1e9F); };
    return std::ranges::all_of(squares, is_safe) ? std::optional(means) : std::nullopt;
  }

  /// The rounded columns must sum to zero too, and with a gain of 1 all of a column's errors lean one way. So each
  /// error passes to the next weights, as far as their own precision goes.
  void write(size_t first, const Floats& means) {
    const float step = !centres_ ? 0 : weights_.type() == DataType::float16 ? 0x1p-11F : 0x1p-8F;
    Floats row(means.size());
    Floats errors(means.size());
    for (size_t k = 0; k < gain_.size(); ++k) {
      load(weights_, k, first, row);
      const float gain = gain_[k];
      for (size_t n = 0; n < row.size(); ++n) {
        const float exact = (row[n] * gain) - means[n];
        const float reach = std::abs(exact) * step;
        const float error = errors[n];
        const float capped = error < reach ? error : reach;
        row[n] = exact + (capped > -reach ? capped : -reach);
        errors[n] = error + exact;
      }
      convert(row.data(), DataType::float32, folded_.data<std::uint16_t>() + place(k, first), folded_.type(),
              std::ssize(row));
      load(folded_, k, first, row);
      std::ranges::transform(errors, row, errors.begin(), std::minus());
    }
  }

  const Tensor& weights_;
  Tensor folded_;
  Floats gain_;
  Floats shift_;
  Floats squares_;  // of each column, with the gain
  bool centres_;
};

/// False if the numbers do not allow it.
bool compute(Change& change, const Node& product) {
  const DataType type = product.type().element;
  const int64_t width = product.type().shape.back().constant();
  const Expr old_bias = terms_of(product).bias;
  const Expr shift = change.chain.norm->input(2);
  Floats bias = floats_of(old_bias, width, 0);
  if (change.input == 0) {
    Folder folder(*passes::tensor_of(product.inputs[1]), change.chain);
    change.factors = folder.fold(bias);
    // Half of float16's range leaves room for rounding. No activation of a product magnifies a large number.
    const auto fits = [&](size_t n) { return folder.bound(n) + std::abs(bias[n]) < 65504.0F / 2; };
    change.is_bounded = std::ranges::all_of(std::views::iota(size_t{0}, bias.size()), fits);
  } else {
    change.factors = narrowed(floats_of(change.chain.gain, width, 1), type);
    std::ranges::transform(bias, floats_of(shift, width, 0), bias.begin(), std::plus());
  }
  if (old_bias || shift) change.bias = narrowed(bias, type);
  return change.factors && (change.bias || !(old_bias || shift));
}

class Finder {
 public:
  Finder(const ir::Graph& graph, const passes::NodePredicate& is_tiled)
      : uses_(graph), is_tiled_(is_tiled), is_step_(is_step(graph)) {
    for (const Node* node : graph.nodes()) {
      if (is_row_norm(*node)) consider(NormChain(*node, uses_));
    }
  }

  /// One row for each sample is most often a few too, and the kernel that streams weights past them leaves no moments.
  [[nodiscard]] bool takes_moments(const NormChain& chain) const {
    const Dims& shape = chain.source.shape();
    const bool has_row_for_each = shape.size() > 2 && product(std::span(shape).subspan(1)) == shape.back();
    return !is_step_ && !has_few_rows(*chain.norm) && !has_row_for_each;
  }

  std::map<const Node*, Change> changes;  // by product

 private:
  using Found = std::map<const Node*, Change>;

  void consider(const NormChain& chain) {
    const Dim& depth = chain.source.dim(-1);
    if (!is_half(chain.end.element()) || chain.source.element() != chain.end.element() || !chain.is_modest()) return;
    if (depth.constant() % moment_columns != 0 || depth.constant() > most_depth) return;
    const Node& source = *passes::without_reshapes(chain.source).node;
    if (!is_plain_product(source) || source.type().shape.back() != depth) return;
    Found found;
    if (!find_readers(chain, chain.end, found)) return;
    if (!takes_moments(chain)) std::erase_if(found, [](const auto& one) { return one.second.input != 0; });
    if (std::ranges::all_of(found, [&](auto& one) { return complete(one.second, *one.first); })) changes.merge(found);
  }

  /// Shared weights are folded once, for the layers that also share the norm and the bias.
  bool complete(Change& change, const Node& product) {
    if (change.input != 0) return compute(change, product);
    const auto known = folded_.find(product.inputs[1].node);
    if (known == folded_.end()) {
      if (!compute(change, product)) return false;
      folded_.emplace(product.inputs[1].node, std::pair(&product, change));
      return true;
    }
    const auto terms = [](const Node& reader, const NormChain& chain) {
      return std::tuple(terms_of(reader).bias, chain.gain, chain.norm->input(2), chain.norm->attributes.flag("centre"));
    };
    const auto& [first, its] = known->second;
    if (terms(product, change.chain) != terms(*first, its.chain)) return false;
    change = {change.chain, 0, its.factors, its.bias, its.is_bounded};
    return true;
  }

  [[nodiscard]] bool is_plain_product(const Node& node) const {
    return is_matmul_or_conv(node) && is_half(node.inputs[0].element()) && is_tiled_(node) &&
           (!is_conv(node) || node.attributes.integer("groups") == 1);
  }

  /// False unless all that reads `x` can do without it.
  bool find_readers(const NormChain& chain, Expr x, Found& found) const {
    return !uses_.is_output(*x.node) && std::ranges::all_of(uses_.readers(*x.node), [&](const Node* reader) {
      if (reader->op == Op::Reshape)
        return reader->type().shape.back() == x.dim(-1) && find_readers(chain, reader->result(), found);
      if (!is_plain_product(*reader) || changes.contains(reader)) return false;
      const auto input = static_cast<size_t>(std::ranges::find(reader->inputs, x) - reader->inputs.begin());
      const Expr bias = terms_of(*reader).bias;
      const Expr weights = reader->inputs[1];
      const bool fits = input == 0 ? is_matmul(*reader) && product(weights.shape()).constant() < most_weights
                                   : input == ir::ProductInput::residual;
      return fits && (!bias || bias.is(Op::Constant)) && found.emplace(reader, Change{chain, input}).second;
    });
  }

  ir::Uses uses_;
  const passes::NodePredicate& is_tiled_;
  bool is_step_;
  std::map<const Node*, std::pair<const Node*, Change>> folded_;  // by weights: their first reader, and its change
};

Expr changed(ir::Rewriter& rewriter, const Node& product, const Change& change, bool takes_moments) {
  ir::Graph& graph = rewriter.graph();
  const NormChain& chain = change.chain;
  const Expr factors = constant(graph, change.factors.value());
  const Expr x = rewriter[chain.source];
  const std::vector<std::string> own_sources = std::exchange(graph.current_sources, chain.norm->sources);
  passes::absorb_sources(graph, chain.end);
  const Expr rows = takes_moments
                        ? chain.marked(x, change.input == 0 ? Expr{} : factors, {}, true)
                        : cast(ir::norm(cast(x, DataType::float32), {}, {}, chain.norm->attributes.real("epsilon"),
                                        chain.norm->attributes.flag("centre")),
                               x.element());
  ir::Exprs inputs = rewriter.inputs(product);
  inputs[change.input] = reshape(rows, inputs[change.input].shape());
  graph.current_sources = own_sources;
  ir::ProductTerms terms = terms_of(product).on(inputs);
  if (change.bias) terms.bias = constant(graph, *change.bias);
  ir::Attributes attributes = product.attributes;
  if (change.is_bounded) attributes.set_int("bounded", 1);
  return make_product(core_of(product)->op, inputs[0], change.input == 0 ? factors : inputs[1], attributes, terms);
}

}  // namespace

ir::GraphPtr fold_norms(const ir::Graph& graph, const passes::NodePredicate& is_tiled) {
  const Finder finder(graph, is_tiled);
  return rewrite_values(graph, [&](ir::Rewriter& rewriter, const Node& node) {
    const auto found = finder.changes.find(&node);
    if (found == finder.changes.end()) return Expr{};
    return changed(rewriter, node, found->second, finder.takes_moments(found->second.chain));
  });
}

}  // namespace propfan::cuda
