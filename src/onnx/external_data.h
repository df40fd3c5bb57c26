// Reading weights from the files beside a model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "propfan/tensor.h"

namespace propfan::onnx {

/// `length` bytes as a uint8 tensor. The file must be inside `folder`; a symbolic link may leave it only for the
/// `blobs` of the Hugging Face cache entry that `folder` is in.
Tensor read_external_data(const std::string& folder, const std::string& location, std::uint64_t offset,
                          std::uint64_t length);

struct ExternalRead {
  std::string location;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  std::string digest = {};  // of the bytes
};

/// While it lives, it lists what this thread reads with `read_external_data`.
class ExternalReadRecorder {
 public:
  ExternalReadRecorder();
  ExternalReadRecorder(const ExternalReadRecorder&) = delete;
  ExternalReadRecorder& operator=(const ExternalReadRecorder&) = delete;
  ~ExternalReadRecorder();

  std::vector<ExternalRead> reads;

 private:
  ExternalReadRecorder* outer_;
};

}  // namespace propfan::onnx
