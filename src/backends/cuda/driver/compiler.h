// Turns CUDA source into loaded kernels with NVRTC, through the engine's store.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cuda/driver/gpu.h"
#include "runtime/backend.h"

namespace propfan::cuda {

class Compiler;

/// One kernel, compiled and loaded when first needed. Thread-safe.
class Function {
 public:
  Function(const Compiler& compiler, std::string name, std::string source);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  /// Does now what `handle` would do; in a dry run it only compiles.
  void prepare() const;
  [[nodiscard]] CUfunction handle() const;
  /// Throws ErrorCode::internal if a block of it may not have so much dynamic shared memory.
  void check_shared_bytes(unsigned bytes) const;

 private:
  const Compiler& compiler_;
  std::string name_;
  std::string source_;
  mutable std::mutex mutex_;
  mutable bool prepared_ = false;
  mutable Owned<CUmodule> module_;
  mutable CUfunction handle_ = nullptr;
};

class Compiler {
 public:
  /// Throws ErrorCode::device if NVRTC is missing.
  Compiler(const Gpu& gpu, runtime::Store& store);

  /// The kernel `name` in `source`, which can include the embedded files. Equal sources share one Function, which lives
  /// as long as the compiler.
  const Function& function(const std::string& name, const std::string& source);
  /// The kernel `name` of a file in kernels/, which is compiled with the macro KERNEL_`name` and with `definitions`.
  const Function& from_file(std::string_view file, const std::string& name, const std::string& definitions = "");

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  /// Stands for the architecture, the compiler's version and the embedded files.
  [[nodiscard]] const std::string& tag() const { return tag_; }
  [[nodiscard]] std::string binary(const std::string& name, const std::string& source) const;

 private:
  const Gpu& gpu_;
  runtime::Store& store_;
  std::string tag_;
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<Function>> functions_;
};

/// Such as "13.0". Throws ErrorCode::device if NVRTC is missing.
std::string compiler_version();

}  // namespace propfan::cuda
