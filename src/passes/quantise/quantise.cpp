// Writes int8 or fp8 into a graph, as quantisation and dequantisation before each product with constant weights.
//
// A value that one such product makes and only others read is quantised once, for all its readers, so that a device
// never stores it wide. Any other operand is quantised for its product alone.
#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <unordered_set>

#include "core/log.h"
#include "core/types.h"
#include "passes/match.h"
#include "passes/precision/precision.h"
#include "passes/quantise/quantised.h"
#include "passes/quantise/weight_codes.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// With fewer input channels in a group, 8-bit kernels gain nothing and the rounding costs most.
constexpr std::int64_t fewest_channels = 8;
/// By how much SmoothQuant must lower the variance of the error where it costs nothing, and where it costs a kernel.
constexpr double free_gain = 1.2;
constexpr double costly_gain = 2;

/// Nor do they with one output channel. A detector turns distributions into box sizes with such a convolution.
bool is_narrow(const Node& node) {
  return node.op == Op::Conv && (node.input(1).dim(-1).constant() < fewest_channels || node.input(1).dim(0) == 1);
}

bool is_quantised_already(const Node& node) { return match_decoded(node.input(0)) && !tensor_of(node.input(1)); }

bool keeps_range(Expr x) { return (commutes_with_encoding(x) && !x.is(Op::Slice)) || is_float_cast(x); }

/// The result of a ReLU, perhaps pooled.
bool is_rectified(Expr x) {
  while (keeps_range(x) || (x.is(Op::Reduce) && x->attributes.text("op") == "mean")) x = x->input(0);
  return x.is(Scalar::relu);
}

class Quantiser {
 public:
  Quantiser(const Graph& graph, const PrecisionPlan& plan)
      : graph_(graph),
        plan_(plan),
        uses_(graph),
        type_(plan.precision == Precision::int8 ? DataType::int8 : DataType::float8e4m3fn) {
    choose_products();
    for (const Node* node : graph.nodes()) {
      if (products_.contains(node)) choose_smooth_quant(*node);
    }
    for (const Node* node : graph.nodes()) choose_shared(*node);
  }

  GraphPtr run() {
    return rewrite_values(graph_, [&](Rewriter& rewriter, const Node& node) {
      Expr value = products_.contains(&node) ? build_product(rewriter, node) : Expr{};
      if (!shared_.contains(&node)) return value;
      if (!value) value = rewriter.copy(node, rewriter.inputs(node))[0];
      return round_trip(value, node.result());
    });
  }

 private:
  struct Product {
    std::optional<SmoothQuant> smoothing = {};
    bool reads_codes = false;  // its operand is quantised already: shared, an 8-bit input, or by the model
  };

  [[nodiscard]] std::optional<double> scale_of(Expr x) const {
    const TensorRange* range = plan_.range_of(x);
    const double scale = range ? std::max(-range->low, range->high) / largest_code(type_) : 0;
    return scale >= std::numeric_limits<float>::min() ? std::optional(scale) : std::nullopt;
  }

  /// What float16 is too coarse for, 8 bits are too. A range beyond it is no matter, since codes have a scale.
  [[nodiscard]] bool needs_float32(const Node& node) const {
    const auto is_large = [&](Expr x) { return scale_of(x).value_or(0) * largest_code(type_) > largest_measured; };
    return node.type().element == DataType::float32 && !is_large(node.input(0)) && !is_large(node.result());
  }

  void choose_products() {
    std::vector<const Node*> open;
    std::size_t given = 0;
    for (const Node* node : graph_.nodes()) {
      if (!is_plain_product(*node) || plan_.of(*node) != plan_.precision) continue;
      if (is_quantised_already(*node)) {
        ++given;
      } else if (tensor_of(node->input(1)) && !needs_float32(*node)) {
        open.push_back(node);
      }
    }
    if (!std::ranges::all_of(open, [](const Node* node) { return is_narrow(*node); }) || given > 0) {
      std::erase_if(open, [](const Node* node) { return is_narrow(*node); });
    }
    std::vector<std::string> lacking;
    for (const Node* node : open) {
      const std::optional<Decoded> codes = match_decoded(node->input(0));
      const bool has_codes = codes && signed_code_type(codes->encoding.type) == type_;
      if (has_codes || scale_of(node->input(0))) {
        products_[node] = {.reads_codes = has_codes};
      } else {
        const std::string& name = node->input(0)->names[node->input(0).index];
        lacking.push_back(name.empty() ? "the input of " + describe(*node) : text("'{}'", name));
      }
    }
    if (lacking.empty()) return;
    constexpr std::size_t most_names = 8;
    const std::size_t count = lacking.size();
    if (count > most_names) lacking.resize(most_names);
    log_at(Severity::notice, "{} of {} products stay in floating point, as there is no scale for {}{}", count,
           open.size() + given, join(lacking), count > most_names ? " and more" : "");
  }

  /// The chosen product whose epilogue can end in `x`, else null. Of two, the later.
  [[nodiscard]] const Node* producer(Expr x, int sums = 2, bool may_activate = true) const {
    while (x.is(Op::Reshape) || is_float_cast(x)) x = x->input(0);
    if (products_.contains(x.node)) return x.node;
    if (x.is(Op::Map) && x->inputs.size() == 1 && may_activate) return producer(x->input(0), sums, false);
    if (!x.is(Scalar::add) || sums == 0) return nullptr;
    const Node* a = producer(x->input(0), sums - 1, false);
    const Node* b = producer(x->input(1), sums - 1, false);
    return !a || (b && b->id > a->id) ? b : a;
  }

  static Expr root_of(Expr x) {
    while (keeps_range(x)) x = x->input(0);
    return x;
  }

  void choose_smooth_quant(const Node& node) {
    if (type_ != DataType::int8 || node.op != Op::MatMul || products_[&node].reads_codes) return;
    const TensorRange* range = channel_range(node.input(0));
    // Each pooled feature stands for something in the whole input, which the samples may well lack.
    if (!range || root_of(node.input(0)).is(Op::Reduce)) return;
    double least_gain = producer(root_of(node.input(0))) ? costly_gain : free_gain;
    if (is_rectified(node.input(0))) least_gain *= 4;  // it would lose half of its codes
    products_[&node].smoothing = find_smooth_quant(node, range->channels, least_gain);
  }

  [[nodiscard]] const TensorRange* channel_range(Expr x) const {
    for (;; x = x->input(0)) {
      const auto found = plan_.calibration.find(x->names[x.index]);
      if (found != plan_.calibration.end()) {
        return x.dim(-1) == std::ssize(found->second.channels) ? &found->second : nullptr;
      }
      if (!is_float_cast(x)) return nullptr;
    }
  }

  /// Whether every reader can take `x` as codes: as the operand of a product, or the residual of a convolution.
  bool is_read_as_codes(Expr x, const Node* source, std::vector<const Node*>& products) const {
    return !uses_.is_output(*x.node) && std::ranges::all_of(uses_.readers(*x.node), [&](const Node* reader) {
      if (reader->types.size() != 1) return false;
      if (keeps_range(reader->result())) return is_read_as_codes(reader->result(), source, products);
      if (const auto found = products_.find(reader); found != products_.end()) {
        products.push_back(reader);
        return !found->second.smoothing;
      }
      const Expr other = reader->result().is(Scalar::add) ? other_operand(*reader, x) : Expr{};
      const Node* sum = other ? producer(other, 1, false) : nullptr;
      return sum && sum->op == Op::Conv && sum->id > source->id;
    });
  }

  void choose_shared(const Node& node) {
    if (node.types.size() != 1 || keeps_range(node.result())) return;
    const Node* source = producer(node.result());
    std::vector<const Node*> readers;
    if (!source || !scale_of(node.result()) || !is_read_as_codes(node.result(), source, readers)) return;
    shared_.insert(&node);
    for (const Node* reader : readers) products_[reader].reads_codes = true;
  }

  /// Padding would have to be written out as the code of a zero point.
  [[nodiscard]] bool is_padded(Expr x) const {
    return std::ranges::any_of(uses_.readers(*x.node), [&](const Node* reader) {
      if (reader->types.size() == 1 && keeps_range(reader->result())) return is_padded(reader->result());
      return has_padding(*reader);
    });
  }

  /// `x` is the new value of `old`. The result of a ReLU gets all 256 codes where that costs nothing.
  [[nodiscard]] Expr round_trip(Expr x, Expr old) const {
    const bool is_unsigned = type_ == DataType::int8 && is_rectified(old) && !is_padded(old);
    const double scale = scale_of(old).value_or(1) * (is_unsigned ? 127.0 / 255 : 1);
    const double zero = is_unsigned ? -128 : 0;
    const Expr step = ir::scalar(x.graph(), DataType::float32, scale);
    return decode(encode(x, step, type_, zero), step, x.element(), zero);
  }

  /// Each channel has its own step, and the weights make up for it.
  [[nodiscard]] Expr smoothed(Expr x, const SmoothQuant& smoothing) const {
    const double scale = smoothing.range / largest_code(type_);
    std::vector<double> factors = smoothing.factors;
    for (double& factor : factors) factor *= scale;
    const Expr steps = constant(x.graph(), make_tensor(DataType::float32, {std::ssize(factors)}, factors));
    return decode(encode(x, steps, type_), ir::scalar(x.graph(), DataType::float32, scale), x.element());
  }

  Expr build_product(Rewriter& rewriter, const Node& node) const {
    const Product& product = products_.at(&node);
    const auto factors = product.smoothing ? product.smoothing->factors : std::vector<double>{};
    const std::optional<WeightCodes> weights =
        quantise_weights(*tensor_of(node.input(1)), node.op == Op::MatMul, type_, factors);
    if (!weights) return {};
    Expr x = rewriter[node.input(0)];
    if (product.smoothing) {
      x = smoothed(x, *product.smoothing);
    } else if (!product.reads_codes) {
      x = round_trip(x, node.input(0));
    }
    return rebuild(node, {x, weights->decoded(rewriter.graph(), node)});
  }

  const Graph& graph_;
  const PrecisionPlan& plan_;
  Uses uses_;
  DataType type_;
  std::unordered_map<const Node*, Product> products_;
  std::unordered_set<const Node*> shared_;
};

}  // namespace

GraphPtr quantise(const Graph& graph, const PrecisionPlan& plan) {
  if (plan.precision != Precision::int8 && plan.precision != Precision::fp8) return rewrite(graph, {});
  return Quantiser(graph, plan).run();
}

}  // namespace propfan::passes
