// One GPU: what it is, its context and its memory.
#pragma once

#include <memory>
#include <string>

#include "backends/cuda/driver/libraries.h"
#include "propfan/allocator.h"

namespace propfan::cuda {

struct Gpu {
  int index = 0;
  std::string name;
  int architecture = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block may have
  int cache_bytes = 0;
  std::size_t memory_bytes = 0;
  int driver_version = 0;
  /// The primary context, which the CUDA runtime and so the caller use too. Null for a dry run.
  CUcontext context = nullptr;
  bool in_race_mode = false;  // $PROPFAN_CUDA_RACE: kernels store late, and scratch memory is poisoned

  /// Whether a kernel may start before its predecessor has ended.
  [[nodiscard]] bool launches_early() const { return architecture >= 90; }
};

/// Whether there is a driver, and nothing in this process has started it yet.
bool is_driver_asleep();
/// Throws ErrorCode::device if a parent of this process had started the driver before it forked.
void check_not_forked();
/// 0 on a machine with no driver or no GPU.
int gpu_count();
/// Starts no context.
Gpu describe_gpu(int index);
/// Throws ErrorCode::device if the GPU or its driver is too old.
void check_usable(const Gpu& gpu);
/// With its context, which stays for the life of the process: making one takes 0.1 s.
Gpu open_gpu(int index);
/// $PROPFAN_CUDA_DRY_RUN, such as "sm_90", stands in for a GPU: engines compile for it, but are not tuned and cannot
/// run.
bool is_dry_run();

/// Makes a context current until the end of the scope, then restores the caller's. It also lets this thread allocate
/// and load while the caller captures a stream.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) noexcept;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

std::shared_ptr<void> allocate(const Gpu& gpu, std::size_t bytes, const std::shared_ptr<Allocator>& allocator = {});
/// Between any two of host and device memory; finished on return. It follows the work on the legacy default stream.
void copy_now(const Gpu& gpu, void* to, const void* from, std::size_t bytes);

Owned<CUstream> make_stream(unsigned flags);

}  // namespace propfan::cuda
