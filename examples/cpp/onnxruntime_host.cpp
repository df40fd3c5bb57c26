// An ONNX Runtime program that hands its model to Propfan. It needs neither Propfan's headers nor its library to build.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <string_view>

namespace {

/// All that a program has to add.
void use_propfan(Ort::Env& environment, Ort::SessionOptions& options, const char* library) {
  environment.RegisterExecutionProviderLibrary("propfan", library);
  for (const Ort::ConstEpDevice& device : environment.GetEpDevices()) {
    if (std::string_view(device.EpName()) != "PropfanExecutionProvider") continue;
    Ort::KeyValuePairs settings;
    settings.Add("precision", "fp32");
    options.AppendExecutionProvider_V2(environment, {device}, settings);
    std::cout << "Propfan on " << device.EpMetadata().GetValue("device") << '\n';
    return;
  }
}

/// Runs an image classifier on one grey image.
std::ptrdiff_t classify(Ort::Session& session) {
  std::vector<std::int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::ranges::replace(shape, -1, 1);
  Ort::Value image = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  std::fill_n(image.GetTensorMutableData<float>(), image.GetTensorTypeAndShapeInfo().GetElementCount(), 0.5F);

  Ort::IoBinding binding(session);
  binding.BindInput(session.GetInputNames().at(0).c_str(), image);
  binding.BindOutput(session.GetOutputNames().at(0).c_str(),
                     Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
  session.Run(Ort::RunOptions(), binding);

  const Ort::Value scores = std::move(binding.GetOutputValues().at(0));
  const auto* const first = scores.GetTensorData<float>();
  return std::max_element(first, first + scores.GetTensorTypeAndShapeInfo().GetElementCount()) - first;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: onnxruntime_host PATH/libpropfan_provider.so MODEL.onnx\n";
    return 2;
  }
  try {
    Ort::Env environment;
    Ort::SessionOptions options;
    use_propfan(environment, options, arguments[1]);
    Ort::Session session(environment, arguments[2], options);
    std::cout << "class " << classify(session) << '\n';
  } catch (const Ort::Exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  }
}
