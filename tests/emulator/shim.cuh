// CUDA's built-in names and those of kernels/ptx.cuh, for a host compiler. Each access to memory is checked against the
// kernel's operands, and -fsanitize reports signed overflow to the handlers here.
#pragma once

#include <math.h>

#include "block.h"
#include "core/narrow_floats.h"

#define INLINE inline
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define threadIdx running->thread
#define blockIdx running->block
#define blockDim running->threads
#define gridDim running->blocks

using propfan::narrow::bits_as;

static propfan::emulator::Block* running;

inline void complain(const char* fault) {
  if (running->fault == nullptr) running->fault = fault;
}

extern "C" {
void __ubsan_handle_add_overflow() { complain("a sum overflows"); }
void __ubsan_handle_sub_overflow() { complain("a difference overflows"); }
void __ubsan_handle_mul_overflow() { complain("a product overflows"); }
void __ubsan_handle_negate_overflow() { complain("a negation overflows"); }
void __ubsan_handle_divrem_overflow() { complain("a quotient overflows"); }
}

struct float2 {
  float x, y;
};

inline float __int_as_float(int bits) { return bits_as<float>(bits); }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline double __longlong_as_double(long long bits) { return bits_as<double>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
#define __sinf sinf
#define __cosf cosf
inline void __syncthreads() { running->meet(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int step) {
  unsigned long long word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  word = running->exchange(word, threadIdx.x ^ step);
  __builtin_memcpy(&value, &word, sizeof(T));
  return value;
}

inline void wait_for_predecessor() { running->has_waited = true; }
inline void release_successor() {}

inline bool may_access(const void* address, unsigned long bytes, unsigned long alignment, bool writes) {
  const auto* const first = static_cast<const char*>(address);
  if (reinterpret_cast<unsigned long>(first) % alignment != 0) complain("an access is misaligned");
  for (const auto* extent = running->extents; extent != running->extents_end; ++extent) {
    if (first < extent->begin || first + bytes > extent->end || (writes && !extent->is_writable)) continue;
    if (!running->has_waited && !extent->is_constant) complain("an access comes before the wait");
    return running->fault == nullptr;
  }
  complain(writes ? "a store is out of bounds" : "a load is out of bounds");
  return false;
}

template <class T, int Count>
struct Vector;

template <int Count, class T>
Vector<T, Count> load_vector(const T* from) {
  Vector<T, Count> vector{};
  if (may_access(from, sizeof(vector), alignof(Vector<T, Count>), false))
    __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <int Count, class T>
void store_vector(T* to, const Vector<T, Count>& vector) {
  if (may_access(to, sizeof(vector), alignof(Vector<T, Count>), true)) __builtin_memcpy(to, &vector, sizeof(vector));
}

namespace types {

template <class Format>
struct Half {
  using Stored = unsigned short;
  using Wide = float;
  __attribute__((noinline)) static float decode(Stored stored) { return Format::decode(stored); }
  __attribute__((noinline)) static Stored encode(float wide) { return Format::encode(wide, false); }
  static unsigned encode_pair(float low, float high) { return encode(low) | unsigned{encode(high)} << 16; }
  static float2 decode_pair(unsigned pair) { return {decode(pair), decode(pair >> 16)}; }
};

using float16 = Half<propfan::narrow::float16>;
using bfloat16 = Half<propfan::narrow::bfloat16>;

}  // namespace types

inline unsigned prepend_int8(float low, float high, unsigned upper) {
  const auto code = [](float x) { return x != x ? 0U : static_cast<int>(rintf(fminf(fmaxf(x, -128), 127))) & 0xffU; };
  return code(low) | code(high) << 8 | upper << 16;
}

inline float power_of_two(float x) { return exp2f(x); }

namespace quick {

inline float tanh(float x) { return tanhf(x); }
inline float relu(float x) { return x < 0 ? 0 : x; }

}  // namespace quick

/// A narrow parameter takes the low bytes of its word, as on the GPU.
template <class T>
T next_parameter(const long long*& words) {
  T value;
  __builtin_memcpy(&value, words++, sizeof(T));
  return value;
}

template <class... Parameters>
void run_thread(void (*kernel)(Parameters...), propfan::emulator::Block* block) {
  running = block;
  const long long* words = block->parameters;
  // Braces take the parameters from left to right.
  struct Call {
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  } call{kernel, next_parameter<Parameters>(words)...};
}
