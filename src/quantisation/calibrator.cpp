// Watches every named floating-point tensor of a model as it runs in FP32.
#include "core/guard.h"
#include "engine/observed_engine.h"
#include "passes/precision/observe.h"
#include "quantisation/histogram.h"
#include "quantisation/taps.h"

namespace propfan {

struct Calibrator::Impl {
  Impl(formats::Durable durable, const LoadOptions& options)
      : engine(std::move(durable), options, [this](const ir::Node& node, const Tensor& value) { note(node, value); }) {
    engine.context.executor.seed(0);  // so that scales repeat
  }

  template <class Model>
  static std::unique_ptr<Impl> make(const Model& model, const BuildOptions& options) {
    return api::guarded([&] {
      formats::Durable durable = quantisation::ModelSource(model, options).build(quantisation::in_fp32(options));
      durable.graph = passes::observe_tensors(*durable.graph);
      return std::make_unique<Impl>(std::move(durable), options);
    });
  }

  void note(const ir::Node& node, const Tensor& value) {
    const Tensor numbers = value.converted(DataType::float32);
    histograms[passes::observed_site(node).tensor].add(
        {numbers.data<const float>(), static_cast<std::size_t>(numbers.size())}, passes::observed_channels(node));
  }

  std::map<std::string, quantisation::Histogram> histograms;
  engine::ObservedEngine engine;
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
    impl_->engine.context.run_values(inputs);
    impl_->has_sample = true;
  });
}

Calibration Calibrator::ranges(CalibrationMethod method) const try {
  if (!impl_->has_sample) fail(ErrorCode::invalid_argument, "calibration needs at least one sample, but got none");
  Calibration result;
  for (const auto& [name, histogram] : impl_->histograms) {
    if (!histogram.empty()) result[name] = histogram.range(method);
  }
  return result;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

}  // namespace propfan
