// The part of common.cuh that touches memory or is inline assembly. The emulator in tests/ has its own version, with
// which generated kernels run on the host.
#pragma once

#define INLINE __device__ __forceinline__

/// Lets the next kernel start, up to its own wait.
INLINE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// For early_launch.cuh alone.
INLINE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
#ifdef RACE_MODE
  // The next kernel gets a head start of 30 microseconds, in which it finds none of this one's results.
  release_successor();
  for (const long long start = clock64(); clock64() - start < 60000;) asm volatile("nanosleep.u32 2000;" ::: "memory");
#endif
}

INLINE unsigned shared_address(const void* pointer) { return static_cast<unsigned>(__cvta_generic_to_shared(pointer)); }

template <int Count, class T>
INLINE Vector<T, Count> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T, Count>*>(from);
}

template <int Count, class T>
INLINE void store_vector(T* to, const Vector<T, Count>& vector) {
  *reinterpret_cast<Vector<T, Count>*>(to) = vector;
}

/// Starts a copy of 4 or 16 bytes to shared memory. What is not `real` becomes zeros, but still needs a valid address.
template <int Bytes>
INLINE void copy_later(void* to, const void* from, bool real) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(real ? 4 : 0)
                 : "memory");
  }
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for this thread's copies, except the last Pending groups.
template <int Pending>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

namespace types {

#define HALF_TYPE(name, suffix, widen)                                               \
  struct name {                                                                      \
    using Stored = unsigned short;                                                   \
    using Wide = float;                                                              \
    static INLINE float decode(Stored stored) {                                      \
      float wide;                                                                    \
      asm(widen : "=f"(wide) : "h"(stored));                                         \
      return wide;                                                                   \
    }                                                                                \
    static INLINE Stored encode(float wide) {                                        \
      Stored stored;                                                                 \
      asm("cvt.rn." suffix ".f32 %0, %1;" : "=h"(stored) : "f"(wide));               \
      return stored;                                                                 \
    }                                                                                \
    static INLINE unsigned encode_pair(float low, float high) {                      \
      unsigned pair;                                                                 \
      asm("cvt.rn." suffix "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); \
      return pair;                                                                   \
    }                                                                                \
    static INLINE float2 decode_pair(unsigned pair) {                                \
      Stored low, high;                                                              \
      asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));              \
      return {decode(low), decode(high)};                                            \
    }                                                                                \
  };
HALF_TYPE(float16, "f16", "cvt.f32.f16 %0, %1;")
HALF_TYPE(bfloat16, "bf16", "{.reg .b16 zero; mov.b16 zero, 0; mov.b32 %0, {zero, %1};}")

}  // namespace types

/// The saturated int8 codes of two numbers, below the low 16 bits of `upper`.
INLINE unsigned prepend_int8(float low, float high, unsigned upper) {
  unsigned codes;
  // From Ada on, the assembler makes one instruction of these three and a ReLU before them.
  asm("{.reg .s32 a, b; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.pack.sat.s8.s32.b32 %0, b, a, %3;}"
      : "=r"(codes)
      : "f"(low), "f"(high), "r"(upper));
  return codes;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

namespace quick {

INLINE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
/// Exact. In this form the assembler makes it part of the rounding that follows.
INLINE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

}  // namespace quick
