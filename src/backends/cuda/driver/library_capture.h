// Finds out what a library's call would launch, by capturing it where the application cannot notice.
//
// While a stream is being captured, a device-wide wait in any thread of its context fails, and ends the capture. So
// nothing is ever captured in the primary context, which is the application's. A green context shares its memory and
// its loaded kernels, takes two milliseconds to make, and is not concerned by such a wait.
#pragma once

#include <functional>

#include "backends/cuda/driver/compiler.h"

namespace propfan::cuda {

/// Starts work on the stream that it is given, and waits for nothing.
using LibraryCall = std::function<void(CUstream)>;

/// For one thread at a time.
class LibraryCapture {
 public:
  /// Throws ErrorCode::device where the driver has no green contexts.
  explicit LibraryCapture(Compiler& compiler);

  /// A graph whose only root is an empty kernel. It stands for the work before the call, so the edges from it show
  /// whether the library's kernels may launch early.
  Owned<CUgraph> capture(const LibraryCall& call);

  static const Function& empty_kernel(Compiler& compiler);

 private:
  const Function& empty_kernel_;
  CUcontext context_ = nullptr;
  Owned<CUstream> stream_{[](CUstream handle) { driver().cuStreamDestroy(handle); }};
};

}  // namespace propfan::cuda
