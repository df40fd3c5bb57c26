// One GPU: what it is, its context and its memory.
#pragma once

#include <cmath>
#include <memory>
#include <string>

#include "backends/cuda/driver/libraries.h"
#include "propfan/allocator.h"
#include "propfan/data_type.h"

namespace propfan::cuda {

/// What a generation of GPUs can do. Only gpu.cpp knows which has what.
struct Capabilities {
  bool has_async_copy = false;  // cp.async
  bool has_bf16 = false;        // on tensor cores, as are the next two
  bool has_tf32 = false;
  bool has_fp8 = false;
  bool has_early_launch = false;  // a kernel may start before its predecessor has ended
  bool has_tma = false;
  bool has_wgmma = false;
  int largest_cluster = 1;  // in blocks

  int shared_bytes = 0;           // the most that one block may have
  int reserved_shared_bytes = 0;  // what each block costs beside that which it asks for
  int resident_threads = 0;       // the most on one multiprocessor

  // Multiply-adds of one multiprocessor in a cycle.
  int float32_rate = 0;
  int float16_rate = 0;  // on tensor cores

  [[nodiscard]] bool has_clusters() const { return largest_cluster > 1; }
  /// Whether tensor cores take operands of that type; float32 stands for TF32.
  [[nodiscard]] bool multiplies(DataType type) const;
  /// The most shared memory that a block may have if so many are to fit on a multiprocessor.
  [[nodiscard]] std::int64_t shared_bytes_each(std::int64_t blocks) const {
    return ((shared_bytes + reserved_shared_bytes) / blocks) - reserved_shared_bytes;
  }
};

/// With $PROPFAN_CUDA_AS, such as "sm_86", the GPU stands in for that generation: it has that one's capabilities and
/// another name, and runs its PTX.
struct Gpu : Capabilities {
  int index = 0;
  std::string name;
  int architecture = 0;           // 90 for compute capability 9.0; for messages and the compiler
  int stand_in_architecture = 0;  // that of the GPU at hand, if it stands in
  int multiprocessors = 0;
  int cache_bytes = 0;
  std::size_t most_streamed_bytes = 0;  // the largest access policy window; 0 if there are none
  std::size_t memory_bytes = 0;
  double memory_bytes_per_cycle = 0;
  int driver_version = 0;
  /// The primary context, which the CUDA runtime and so the caller use too. Null for a dry run.
  CUcontext context = nullptr;
  bool in_race_mode = false;  // $PROPFAN_CUDA_RACE: kernels store late, and scratch memory is poisoned

  /// The time of so many blocks in that of one. A last wave that is not full counts as a full one by the share
  /// `stepped`, and otherwise for what it holds, since its blocks have more of the caches' bandwidth. A cluster lies
  /// within one group of multiprocessors, so large ones leave about one in eleven idle.
  [[nodiscard]] double waves(std::int64_t blocks, double stepped, std::int64_t cluster = 1) const {
    const double each = static_cast<double>(blocks) / (cluster >= 4 ? multiprocessors * 10 / 11 : multiprocessors);
    return (stepped * std::ceil(each)) + ((1 - stepped) * each);
  }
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
