// The GPU memory of the tensors that ONNX Runtime holds: its CPU package can neither allocate nor copy any.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "provider/ort.h"

namespace propfan::provider {

/// Copies to, from or within a GPU, after the work on the legacy default stream. The copy is finished on return.
void copy_on(Device gpu, void* to, const void* from, std::size_t bytes);
void synchronize(Device gpu, Stream stream);

/// How ONNX Runtime's own CUDA provider describes a GPU's memory, so that what is bound as "cuda" needs no copy.
Ort::MemoryInfo describe_memory(Device gpu);

/// Thread-safe. Freeing GPU memory waits for the whole device, so freed blocks are kept for later tensors.
class GpuAllocator : public OrtAllocator {
 public:
  explicit GpuAllocator(Device gpu);
  GpuAllocator(const GpuAllocator&) = delete;
  GpuAllocator& operator=(const GpuAllocator&) = delete;
  ~GpuAllocator();

 private:
  void* allocate(std::size_t bytes);
  void keep(void* data);
  void free_idle_blocks();

  Device gpu_;
  Ort::MemoryInfo description_;
  std::mutex mutex_;
  std::unordered_map<void*, std::size_t> used_;
  std::multimap<std::size_t, void*> idle_;
  std::size_t used_bytes_ = 0;
  std::size_t idle_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

/// ONNX Runtime releases it.
OrtDataTransferImpl* make_data_transfer();

}  // namespace propfan::provider
