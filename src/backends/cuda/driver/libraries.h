// NVIDIA's libraries, opened when first needed, so that the module loads on any machine and an engine pays only for
// the libraries that it calls. This header has the driver; the others are beside their only users.
#pragma once

#include <cuda.h>

#include <string>

#define PROPFAN_STRING(name) #name
// For lists of functions. NVIDIA's headers rename some to their current version, and the members follow suit.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared
#define PROPFAN_LIBRARY_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(library.symbol(PROPFAN_STRING(name)));
// NOLINTEND(bugprone-macro-parentheses)

namespace propfan::cuda {

/// Never closed. Throws ErrorCode::device, naming what is missing.
class Library {
 public:
  /// `wheel_folder` is where NVIDIA's Python packages keep it, under site-packages/nvidia.
  Library(const char* soname, const char* wheel_folder);
  [[nodiscard]] void* symbol(const char* name) const;
  /// Loads a library from this one's folder, if it is there. That is for one which this one opens by its name alone.
  void load_beside(const std::string& soname) const;

 private:
  const char* soname_;
  void* handle_;
};

// clang-format off
#define PROPFAN_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) \
  X(cuDeviceGetAttribute) X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemcpyAsync) X(cuMemsetD32Async) \
  X(cuPointerGetAttributes) X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamIsCapturing) \
  X(cuStreamWaitEvent) X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuThreadExchangeStreamCaptureMode) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize) X(cuEventElapsedTime) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuFuncGetAttribute) \
  X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) X(cuTensorMapEncodeIm2col) X(cuOccupancyMaxActiveClusters) \
  X(cuCtxGetCurrent) X(cuMemsetD8Async) X(cuDeviceGetDevResource) X(cuDevResourceGenerateDesc) X(cuGreenCtxCreate) \
  X(cuCtxFromGreenCtx) X(cuGreenCtxStreamCreate) \
  X(cuGraphCreate) X(cuGraphDestroy) X(cuGraphInstantiate) X(cuGraphExecDestroy) X(cuGraphLaunch) \
  X(cuGraphGetNodes) X(cuGraphGetRootNodes) X(cuGraphGetEdges) X(cuGraphAddDependencies) X(cuGraphNodeGetType) \
  X(cuGraphAddKernelNode) X(cuGraphKernelNodeGetParams) X(cuGraphExecKernelNodeSetParams) \
  X(cuGraphKernelNodeGetAttribute) X(cuGraphKernelNodeSetAttribute) \
  X(cuGraphAddMemsetNode) X(cuGraphMemsetNodeGetParams) X(cuGraphExecMemsetNodeSetParams) \
  X(cuGraphAddMemcpyNode) X(cuGraphMemcpyNodeGetParams) X(cuGraphExecMemcpyNodeSetParams)
// clang-format on

struct Driver {
  Library library{"libcuda.so.1", nullptr};
  PROPFAN_DRIVER_FUNCTIONS(PROPFAN_LIBRARY_FUNCTION)
};

const Driver& driver();

/// Throws ErrorCode::device or out_of_memory, saying that it could not do `action`.
void check(CUresult result, const char* action);

inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// Owns a handle of the driver or of a library.
template <class Handle>
class Owned {
 public:
  using Destroy = void (*)(Handle);
  explicit Owned(Destroy destroy) : destroy_(destroy) {}
  Owned(Owned&& other) noexcept : handle_(other.handle_), destroy_(other.destroy_) { other.handle_ = {}; }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Owned() { reset(); }

  void reset() {
    if (handle_) destroy_(handle_);
    handle_ = {};
  }
  /// For the call that creates it.
  Handle* put() {
    reset();
    return &handle_;
  }
  [[nodiscard]] Handle get() const { return handle_; }

 private:
  Handle handle_{};
  Destroy destroy_;
};

}  // namespace propfan::cuda
