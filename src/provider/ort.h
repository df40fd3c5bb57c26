// ONNX Runtime's C++ interface, and the conversions of errors and tensors between it and Propfan.
#pragma once

#define ORT_API_MANUAL_INIT  // the functions come from the ONNX Runtime that loads this library
#include <onnxruntime_cxx_api.h>

#include <string>

#include "propfan/error.h"
#include "propfan/tensor.h"

namespace propfan::provider {

/// Runs the body of a function that ONNX Runtime calls, which no exception may leave.
template <class Work>
OrtStatus* to_status(const Work& work) noexcept {
  const auto status = [](OrtErrorCode code, const char* message) {
    return Ort::GetApi().CreateStatus(code, (std::string("Propfan: ") + message).c_str());
  };
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    const bool is_callers = error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::invalid_input;
    // Not ORT_EP_FAIL, on which a Python session would go over to ONNX Runtime's own kernels for good.
    return status(is_callers ? ORT_INVALID_ARGUMENT : ORT_FAIL, error.what());
  } catch (const std::exception& error) {
    return status(ORT_FAIL, error.what());
  }
}

inline void log(const Ort::Logger& logger, OrtLoggingLevel level, const std::string& message) {
  logger.LogMessage(level, "propfan", 0, "provider", message.c_str());
}

/// Whether both sides lay out tensors of this type alike. They do not for strings, nor for types narrower than a byte.
inline bool is_shared_type(ONNXTensorElementDataType type) {
  const auto number = static_cast<int>(type);
  const auto is_between = [&](DataType first, DataType last) {
    return number >= static_cast<int>(first) && number <= static_cast<int>(last);
  };
  return is_between(DataType::float32, DataType::int64) || is_between(DataType::boolean, DataType::uint64) ||
         is_between(DataType::bfloat16, DataType::float8e5m2fnuz);
}

/// Where a tensor is. ONNX Runtime gives a provider only those on the host or on the provider's own device.
inline Device device_of(const OrtValue* tensor) {
  const OrtEpApi& api = Ort::GetEpApi();
  const OrtMemoryDevice* const device = api.Value_GetMemoryDevice(tensor);
  const bool is_gpu = api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
                      api.MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_DEFAULT;
  return is_gpu ? Device::cuda(static_cast<int>(api.MemoryDevice_GetDeviceId(device))) : Device::cpu();
}

}  // namespace propfan::provider
