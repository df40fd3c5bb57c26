// The floating-point mode in which kernels run.
#pragma once

#include <utility>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace propfan::cpu {

/// While it lives, this thread rounds to nearest and traps nothing. The pool's tasks inherit `keeps_denormals`.
class FloatMode {
 public:
  explicit FloatMode(bool keeps = keeps_denormals()) : kept_before_(std::exchange(keeps_denormals_, keeps)) {
#ifdef __x86_64__
    _mm_setcsr(_MM_MASK_MASK | (keeps ? 0 : _MM_FLUSH_ZERO_ON | denormals_are_zero));
#endif
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() {
    keeps_denormals_ = kept_before_;
#ifdef __x86_64__
    _mm_setcsr(saved_);
#endif
  }

  /// Otherwise denormal operands and results are 0.
  static bool keeps_denormals() { return keeps_denormals_; }

 private:
  static inline thread_local bool keeps_denormals_ = false;
  bool kept_before_;
#ifdef __x86_64__
  static constexpr unsigned denormals_are_zero = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace propfan::cpu
