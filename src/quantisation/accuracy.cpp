// Compares an engine with FP32 at values that it stores anyway, and searches for the nodes to widen.
#include "propfan/accuracy.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/guard.h"
#include "core/types.h"
#include "passes/precision/precision.h"
#include "passes/quantise/quantised.h"
#include "quantisation/taps.h"

namespace propfan {
namespace {

using Samples = std::span<const std::map<std::string, Value>>;
using Pins = std::map<std::string, Precision>;
using Names = std::vector<std::string>;

/// The relative L2 distance over any number of runs.
class Distance {
 public:
  void add(const Tensor& actual, const Tensor& expected) {
    if (actual.shape() != expected.shape()) {
      error_ = HUGE_VAL;
      return;
    }
    const Tensor a = actual.converted(DataType::float32);
    const Tensor b = expected.converted(DataType::float32);
    for (std::int64_t i = 0; i < b.size(); ++i) {
      const double right = b.data<float>()[i];
      if (!std::isfinite(right)) continue;
      const double difference = a.data<float>()[i] - right;
      error_ += difference * difference;
      size_ += right * right;
    }
  }

  [[nodiscard]] double value() const {
    return error_ == 0 ? 0 : std::isnan(error_) ? HUGE_VAL : std::sqrt(error_ / size_);
  }

 private:
  double error_ = 0;
  double size_ = 0;
};

bool is_float_tensor(ir::Expr x) { return x.type().is_tensor() && is_float(x.element()); }

ir::Exprs float_outputs(const ir::Graph& graph) {
  ir::Exprs values;
  for (const ir::Port& port : graph.outputs()) {
    if (is_float_tensor(port.value)) values.push_back(port.value);
  }
  return values;
}

/// The earliest value with each name. Later ones have its elements in another order or type.
std::map<std::string, ir::Expr> values_by_name(const ir::Graph& graph) {
  std::map<std::string, ir::Expr> values;
  for (const ir::Node* node : graph.nodes()) {
    for (const ir::Expr x : node->results()) {
      if (!node->names[x.index].empty() && is_float_tensor(x)) values.try_emplace(node->names[x.index], x);
    }
  }
  return values;
}

/// The name of what a product or a norm reads, seen through the arithmetic of precision. Empty for other nodes.
std::string stored_operand(const ir::Node& node) {
  const bool has_weights = node.op == ir::Op::Conv || node.op == ir::Op::ConvTranspose ||
                           (node.op == ir::Op::MatMul && node.input(1).rank() == 2);
  if (!has_weights && node.op != ir::Op::Norm) return {};
  ir::Expr x = node.input(0);
  while (x.is(ir::Op::Reshape) || x.is(ir::Op::Transpose) || (x.is(ir::Op::Map) && x->names[0].empty()))
    x = x->input(0);
  return x.is(ir::Op::Input) || x.is(ir::Op::Constant) ? "" : x->names[x.index];
}

struct Stretch {
  LayerError layer;
  std::vector<const ir::Node*> nodes;
  std::vector<std::size_t> starts = {};  // the stretches that it reads
};

/// An engine's graph, cut into stretches and measured against FP32.
class Comparison {
 public:
  Comparison(const quantisation::ModelSource& model, const BuildOptions& options, Samples samples)
      : durable_(model.build(options)) {
    const formats::Durable exact = model.build(quantisation::in_fp32(options));
    const ir::Exprs exact_taps = choose_taps(*exact.graph);
    for (std::size_t i = 0; i < taps_.size(); ++i) trace(i);

    quantisation::TappedEngine engine(durable_, taps_, options);
    quantisation::TappedEngine oracle(exact, exact_taps, options);
    std::vector<Distance> distances(taps_.size());
    for (std::size_t done = 0; done < samples.size(); ++done) {
      if (options.progress) options.progress("comparing layers", done, samples.size());
      const std::vector<Tensor> actual = engine.run(samples[done]);
      const std::vector<Tensor> expected = oracle.run(samples[done]);
      for (std::size_t i = 0; i < taps_.size(); ++i) distances[i].add(actual[i], expected[i]);
    }
    for (std::size_t i = 0; i < taps_.size(); ++i) {
      double before = 0;
      for (const std::size_t start : stretches[i].starts) before = std::max(before, distances[start].value());
      const double error = stretches[i].layer.error = distances[i].value();
      stretches[i].layer.added = error > before ? std::sqrt(error * error - before * before) : 0;
    }
    std::ranges::stable_sort(stretches, std::greater{}, [](const Stretch& stretch) { return stretch.layer.added; });
  }

  [[nodiscard]] const ir::Graph& graph() const { return *durable_.graph; }

  std::vector<Stretch> stretches;  // the most added error first

 private:
  ir::Exprs choose_taps(const ir::Graph& exact) {
    const auto own = values_by_name(graph());
    const auto others = values_by_name(exact);
    ir::Exprs exact_taps;
    const auto add = [&](const std::string& name, ir::Expr value, ir::Expr other) {
      if (value.shape() != other.shape() || std::ranges::count(taps_, value) > 0) return;
      taps_.push_back(value);
      exact_taps.push_back(other);
      stretches.push_back({{name, {}}, {}});
    };
    for (const ir::Node* node : graph().nodes()) {
      const std::string name = stored_operand(*node);
      if (own.contains(name) && others.contains(name)) add(name, own.at(name), others.at(name));
    }
    for (std::size_t i = 0; i < graph().outputs().size(); ++i) {
      const ir::Port& port = graph().outputs()[i];
      if (is_float_tensor(port.value)) add(port.name, port.value, exact.outputs()[i].value);
    }
    return exact_taps;
  }

  void trace(std::size_t tap) {
    Stretch& stretch = stretches[tap];
    std::set<int> ids = {taps_[tap]->id};
    for (ir::Exprs open = {taps_[tap]}; !open.empty();) {
      const ir::Expr x = open.back();
      open.pop_back();
      for (const ir::Expr input : x->inputs) {
        // Integers and booleans are sizes and masks, which many stretches share, or else codes.
        if (!input || !(is_float(input.element()) || passes::is_code_type(input.element()))) continue;
        if (const auto start = std::ranges::find(taps_, input); start != taps_.end()) {
          stretch.starts.push_back(start - taps_.begin());
        } else if (ids.insert(input->id).second) {
          open.push_back(input);
        }
      }
    }
    for (const int id : ids) {
      const ir::Node* node = graph().nodes()[id];
      // Equal constants are one node, whose sources are those of its first reader.
      if (node->inputs.empty() || node->op == ir::Op::Broadcast) continue;
      stretch.nodes.push_back(node);
      for (const std::string& source : node->sources) {
        if (std::ranges::count(stretch.layer.sources, source) == 0) stretch.layer.sources.push_back(source);
      }
    }
  }

  formats::Durable durable_;
  ir::Exprs taps_;
};

/// What can be widened to `wider` on its own, the most promising first.
std::vector<Names> candidates(const Comparison& comparison, const BuildOptions& options, Precision wider) {
  const passes::PrecisionPlan plan{options.precision, options.node_precisions};
  std::vector<Names> groups;
  const auto add = [&](const Names& group) {
    if (!group.empty() && std::ranges::count(groups, group) == 0) groups.push_back(group);
  };
  for (const Stretch& stretch : comparison.stretches) {
    if (wider == Precision::fp32) {
      add(stretch.layer.sources);
      continue;
    }
    // A stretch can end in the quantisation that the next products ask for.
    for (const ir::Node* node : comparison.graph().nodes()) {
      const bool is_near = std::ranges::count(stretch.nodes, node) > 0 || stored_operand(*node) == stretch.layer.tensor;
      if (is_near && passes::match_quantised_product(*node) && plan.of(*node) == plan.precision) add(node->sources);
    }
  }
  return groups;
}

class Search {
 public:
  Search(const std::string& path, const BuildOptions& options, Samples samples, double max_error)
      : model_(path, options), options_(options), samples_(samples), max_error_(max_error) {
    const formats::Durable exact = model_.build(quantisation::in_fp32(options));
    quantisation::TappedEngine oracle(exact, float_outputs(*exact.graph), options);
    for (const auto& sample : samples) expected_.push_back(oracle.run(sample));
    // The CPU computes these in float32, which would hide what the engine loses on a GPU.
    if (is_16_bit() && oracle.device().kind == Device::Kind::cpu) options_.device = Device{Device::Kind::reference};
  }

  Pins run() {
    if (is_enough({}, Precision::fp32)) return options_.node_precisions;
    const bool is_8_bit = options_.precision == Precision::int8 || options_.precision == Precision::fp8;
    if ((is_8_bit && widen(Precision::fp16)) || ((is_8_bit || is_16_bit()) && widen(Precision::fp32))) {
      return options_.node_precisions;
    }
    fail(ErrorCode::invalid_argument, "the error is {:.3g} with every layer widened, but at most {:g} is asked for",
         last_error_, max_error_);
  }

 private:
  /// Beyond this many, trying to do without each one takes too many builds.
  static constexpr std::size_t most_retries = 12;

  [[nodiscard]] bool is_16_bit() const {
    return options_.precision == Precision::fp16 || options_.precision == Precision::bf16;
  }

  [[nodiscard]] Pins pinned(std::span<const Names> groups, Precision wider) const {
    Pins pins = options_.node_precisions;
    for (const Names& group : groups) {
      for (const std::string& name : group) pins[name] = wider;
    }
    return pins;
  }

  bool is_enough(std::span<const Names> groups, Precision wider) {
    if (options_.progress) options_.progress("widening layers, trial", ++trials_, 0);
    BuildOptions options = options_;
    options.node_precisions = pinned(groups, wider);
    const formats::Durable durable = model_.build(options);
    const ir::Exprs outputs = float_outputs(*durable.graph);
    quantisation::TappedEngine engine(durable, outputs, options);
    std::vector<Distance> distances(outputs.size());
    for (std::size_t sample = 0; sample < samples_.size(); ++sample) {
      const std::vector<Tensor> actual = engine.run(samples_[sample]);
      for (std::size_t i = 0; i < actual.size(); ++i) distances[i].add(actual[i], expected_[sample][i]);
    }
    last_error_ = 0;
    for (const Distance& distance : distances) last_error_ = std::max(last_error_, distance.value());
    return last_error_ <= max_error_;
  }

  /// Pins the fewest candidates that do, or else all of them.
  bool widen(Precision wider) {
    std::vector<Names> groups = candidates(Comparison(model_, options_, samples_), options_, wider);
    const bool suffices = is_enough(groups, wider);
    for (std::size_t too_few = 0; suffices && too_few + 1 < groups.size();) {
      const std::size_t middle = (too_few + groups.size()) / 2;
      if (is_enough(std::span(groups).first(middle), wider)) {
        groups.resize(middle);
      } else {
        too_few = middle;
      }
    }
    // The last is known to be needed.
    for (auto i = std::ssize(groups) - 2; suffices && groups.size() <= most_retries && i >= 0; --i) {
      std::vector<Names> fewer = groups;
      fewer.erase(fewer.begin() + i);
      if (is_enough(fewer, wider)) groups = std::move(fewer);
    }
    options_.node_precisions = pinned(groups, wider);
    return suffices;
  }

  quantisation::ModelSource model_;
  BuildOptions options_;
  Samples samples_;
  double max_error_;
  std::vector<std::vector<Tensor>> expected_;  // by sample, then by output
  double last_error_ = 0;
  std::size_t trials_ = 0;
};

void need_samples(Samples samples) {
  if (samples.empty()) fail(ErrorCode::invalid_argument, "measuring errors needs at least one sample, but got none");
}

}  // namespace

std::vector<LayerError> compare_layers(const std::string& onnx_path, const BuildOptions& options, Samples samples) {
  need_samples(samples);
  return api::guarded([&] {
    Comparison comparison(quantisation::ModelSource(onnx_path, options), options, samples);
    std::vector<LayerError> layers;
    layers.reserve(comparison.stretches.size());
    for (Stretch& stretch : comparison.stretches) layers.push_back(std::move(stretch.layer));
    return layers;
  });
}

Pins choose_node_precisions(const std::string& onnx_path, const BuildOptions& options, Samples samples,
                            double max_error) {
  need_samples(samples);
  if (!(max_error > 0)) fail(ErrorCode::invalid_argument, "the largest error must be above 0, but it is {}", max_error);
  return api::guarded([&] { return Search(onnx_path, options, samples, max_error).run(); });
}

}  // namespace propfan
