// The green context, and a capture in it.
#include "backends/cuda/driver/library_capture.h"

namespace propfan::cuda {
namespace {

/// With all of the GPU's multiprocessors, since libraries size their launches by those. Nothing ever runs in it, and it
/// stays for the life of the process.
CUgreenCtx green_context(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, CUgreenCtx> by_gpu;
  const std::scoped_lock lock(mutex);
  CUgreenCtx& context = by_gpu[gpu.index];
  if (context != nullptr) return context;
  CUdevice device = 0;
  CUdevResource multiprocessors{};
  CUdevResourceDesc description = nullptr;
  check(driver().cuDeviceGet(&device, gpu.index), "find the GPU");
  check(driver().cuDeviceGetDevResource(device, &multiprocessors, CU_DEV_RESOURCE_TYPE_SM), "describe the GPU");
  check(driver().cuDevResourceGenerateDesc(&description, &multiprocessors, 1), "describe the GPU");
  check(driver().cuGreenCtxCreate(&context, description, device, CU_GREEN_CTX_DEFAULT_STREAM), "make a green context");
  return context;
}

}  // namespace

const Function& LibraryCapture::empty_kernel(Compiler& compiler) {
  return compiler.function("empty", "#include \"common.cuh\"\nextern \"C\" __global__ void empty() {}\n");
}

LibraryCapture::LibraryCapture(Compiler& compiler) : empty_kernel_(empty_kernel(compiler)) {
  CUgreenCtx green = green_context(compiler.gpu());
  check(driver().cuCtxFromGreenCtx(&context_, green), "use a green context");
  check(driver().cuGreenCtxStreamCreate(stream_.put(), green, CU_STREAM_NON_BLOCKING, 0), "make a stream");
}

Owned<CUgraph> LibraryCapture::capture(const LibraryCall& call) {
  CUfunction root = empty_kernel_.handle();
  // cuDNN spreads some convolutions over streams of its own, which join the capture. They must be green too.
  const ContextScope scope(context_);
  Owned<CUgraph> graph([](CUgraph handle) { driver().cuGraphDestroy(handle); });
  check(driver().cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_RELAXED), "start a capture");
  try {
    const CUlaunchConfig one_thread{1, 1, 1, 1, 1, 1, 0, stream_.get()};
    check(driver().cuLaunchKernelEx(&one_thread, root, nullptr, nullptr), "capture a kernel");
    call(stream_.get());
  } catch (...) {
    driver().cuStreamEndCapture(stream_.get(), graph.put());
    throw;
  }
  check(driver().cuStreamEndCapture(stream_.get(), graph.put()), "finish a capture");
  return graph;
}

}  // namespace propfan::cuda
