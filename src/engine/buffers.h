// Checking the caller's tensors, and getting them to and from the places that kernels need.
#pragma once

#include "engine/strided.h"

namespace propfan::engine {

inline bool is_on_gpu(const TensorView& view) { return view.device.kind == Device::Kind::cuda; }

/// The legacy default stream is what the caller's own work on the inputs is ordered with.
inline std::optional<Stream> stream_for(bool inputs_on_gpu) {
  return inputs_on_gpu ? std::optional(Stream{}) : std::nullopt;
}

/// Throws if `view` is malformed, or in memory that the executor's device cannot reach. `what` is "input" or "output".
void check_view(const TensorView& view, const runtime::Executor& executor, const char* what, const std::string& name);

/// Gives a slot that describes `view` its memory: the view's own if it is dense, else a dense copy.
void attach(const TensorView& view, runtime::Slot& slot, StridedCopier& strided);

/// The host's kernels rely on 0 and 1, but a mask of bytes that is viewed as booleans can hold anything. This gives the
/// slot copies of such tensors, if they are on the host.
void make_plain_booleans(runtime::Slot& slot);

/// Makes the slot independent of the caller's memory.
void detach(runtime::Slot& slot, runtime::Executor& executor);

/// Starts to copy a result into a value that only the caller owns; it is finished once the executor is synchronised.
Value hand_over(runtime::Slot& slot, runtime::Executor& executor, bool to_host);

/// The memory that a view can touch.
struct Extent {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool on_gpu = false;

  Extent() = default;
  explicit Extent(const TensorView& view);
  [[nodiscard]] bool overlaps(const Extent& other) const {
    return begin < other.end && other.begin < end && on_gpu == other.on_gpu;
  }
};

}  // namespace propfan::engine
