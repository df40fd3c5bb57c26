// Turns CUDA source into loaded kernels with NVRTC, through the engine's store.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "backends/cuda/driver/gpu.h"
#include "runtime/backend.h"

namespace propfan::cuda {

class Compiler;

/// One kernel, compiled and loaded when first needed. Thread-safe.
class Function {
 public:
  Function(Compiler& compiler, std::string name, std::string source);

  /// Whether it needs nothing but common.cuh, and so can share a program with others.
  [[nodiscard]] bool can_share_program() const;
  /// Compiles those that the store lacks, as one program, and leaves the GPU alone. NVRTC parses only one program at a
  /// time, and for a small kernel most of that is the headers.
  static void compile_together(std::span<const Function* const> functions);

  /// Does now what `handle` would do; in a dry run it only compiles.
  void prepare() const;
  [[nodiscard]] CUfunction handle() const;
  /// Throws ErrorCode::internal if a block of it may not have so much dynamic shared memory.
  void check_shared_bytes(unsigned bytes) const;

 private:
  [[nodiscard]] std::string key() const;
  /// The caller holds their locks.
  static void compile(std::span<const Function* const> functions);

  Compiler& compiler_;
  std::string name_;
  std::string source_;
  mutable std::mutex mutex_;
  mutable bool prepared_ = false;
  mutable CUfunction handle_ = nullptr;
};

class Compiler {
 public:
  /// Throws ErrorCode::device if NVRTC is missing.
  Compiler(const Gpu& gpu, runtime::Store& store);
  Compiler(const Compiler&) = delete;
  Compiler& operator=(const Compiler&) = delete;
  ~Compiler();

  /// The kernel `name` in `source`, which can include the embedded files. Equal sources share one Function, which lives
  /// as long as the compiler.
  const Function& function(const std::string& name, const std::string& source);
  /// The kernel `name` of a file in kernels/, which is compiled with the macro KERNEL_`name` and with `definitions`.
  const Function& from_file(std::string_view file, const std::string& name, const std::string& definitions = "");

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  /// Stands for the architecture, the compiler's version and the embedded files.
  [[nodiscard]] const std::string& tag() const { return tag_; }
  /// Which the driver compiles when a kernel is loaded.
  [[nodiscard]] bool makes_ptx() const;

 private:
  friend class Function;

  struct Module {
    std::mutex mutex;
    Owned<CUmodule> handle{[](CUmodule loaded) { driver().cuModuleUnload(loaded); }};
  };

  /// A kernel's entry in the store is its machine code, or says which program has it, and by what name.
  struct Place {
    std::string key;
    std::string symbol;
  };

  [[nodiscard]] std::optional<Place> find(const std::string& key, const std::string& name) const;
  /// Loads each program once. The caller has made the context current.
  CUfunction load(const Place& place);

  const Gpu& gpu_;
  runtime::Store& store_;
  std::string tag_;
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<Function>> functions_;
  std::map<std::string, Module> modules_;  // by key
};

/// Such as "13.0". Throws ErrorCode::device if NVRTC is missing.
std::string compiler_version();

}  // namespace propfan::cuda
