// Watches every named floating-point tensor of a model as it runs in FP32.
#include <algorithm>

#include "api/guard.h"
#include "api/histogram.h"
#include "api/taps.h"
#include "core/types.h"
#include "passes/quantised.h"

namespace propfan {
namespace {

struct Watched {
  std::string name;
  std::size_t channels = 0;
  api::Histogram histogram = {};
};

/// A MatMul reads it as its left operand, so that its channels can be smoothed.
bool has_channels(ir::Expr x, const ir::Uses& uses) {
  return std::ranges::any_of(uses.readers(*x.node), [&](const ir::Node* reader) {
    return reader->op == ir::Op::MatMul && passes::is_plain_product(*reader) && reader->input(0) == x &&
           x.dim(-1).is_constant();
  });
}

/// One value for each name; values that share one have the same elements in another order.
ir::Exprs choose_taps(const ir::Graph& graph, std::vector<Watched>& watched) {
  const ir::Uses uses(graph);
  std::map<std::string, ir::Expr> by_name;
  for (const ir::Node* node : graph.nodes()) {
    if (node->op == ir::Op::Constant || node->op == ir::Op::Broadcast) continue;
    for (const ir::Expr x : node->results()) {
      const std::string& name = node->names[x.index];
      if (name.empty() || !x.type().is_tensor() || !is_float(x.element())) continue;
      if (!by_name.contains(name) || has_channels(x, uses)) by_name[name] = x;
    }
  }
  ir::Exprs taps;
  for (const auto& [name, x] : by_name) {
    taps.push_back(x);
    watched.push_back({name, has_channels(x, uses) ? static_cast<std::size_t>(x.dim(-1).constant()) : 0});
  }
  return taps;
}

}  // namespace

struct Calibrator::Impl {
  Impl(const formats::Durable& durable, const LoadOptions& options)
      : engine(durable, choose_taps(*durable.graph, watched), options) {}

  template <class Model>
  static std::unique_ptr<Impl> make(const Model& model, const BuildOptions& options) {
    return api::guarded(
        [&] { return std::make_unique<Impl>(api::ModelSource(model, options).build(api::in_fp32(options)), options); });
  }

  std::vector<Watched> watched;
  api::TappedEngine engine;
  bool has_sample = false;
};

CalibrationMethod parse_calibration_method(std::string_view name) {
  if (name == "minmax") return CalibrationMethod::min_max;
  if (name == "percentile") return CalibrationMethod::percentile;
  if (name == "entropy") return CalibrationMethod::entropy;
  fail(ErrorCode::invalid_argument, "'{}' is not a calibration method; the methods are minmax, percentile and entropy",
       name);
}

Calibrator::Calibrator(const std::string& onnx_path, const BuildOptions& options)
    : impl_(Impl::make(onnx_path, options)) {}

Calibrator::Calibrator(std::span<const std::byte> onnx_bytes, const BuildOptions& options)
    : impl_(Impl::make(onnx_bytes, options)) {}

Calibrator::Calibrator(Calibrator&&) noexcept = default;
Calibrator& Calibrator::operator=(Calibrator&&) noexcept = default;
Calibrator::~Calibrator() = default;

void Calibrator::add(const std::map<std::string, Value>& inputs) {
  api::guarded([&] {
    const std::vector<Tensor> values = impl_->engine.run(inputs);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Tensor numbers = values[i].converted(DataType::float32);
      Watched& watched = impl_->watched[i];
      watched.histogram.add({numbers.data<const float>(), static_cast<std::size_t>(numbers.size())}, watched.channels);
    }
    impl_->has_sample = true;
  });
}

Calibration Calibrator::ranges(CalibrationMethod method) const {
  if (!impl_->has_sample) fail(ErrorCode::invalid_argument, "calibration needs at least one sample, but got none");
  Calibration result;
  for (const Watched& watched : impl_->watched) {
    if (!watched.histogram.empty()) result[watched.name] = watched.histogram.range(method);
  }
  return result;
}

}  // namespace propfan
