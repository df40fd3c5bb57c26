// Naming the files that are mistaken for ONNX models.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

namespace propfan::onnx {

/// What a download can leave in place of any file, as the rest of a sentence: "is a Git LFS pointer; …".
std::optional<std::string> explain_failed_download(std::span<const std::byte> bytes);

/// For bytes that are no ONNX model, the rest of a sentence about them: "is a Git LFS pointer, …".
std::string explain_not_onnx(std::span<const std::byte> bytes);

/// The same for a TensorRT plan, and empty for anything else.
std::string explain_tensorrt_plan(std::span<const std::byte> bytes);

}  // namespace propfan::onnx
