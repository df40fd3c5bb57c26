// Refuses large blocks, as a cap on memory would. An input that asks for them must get an error, and large tensors
// would only make the fuzzer slow. The sanitizer's own operators would end the process where the real ones throw.
#include <malloc.h>

#include <cstdlib>
#include <new>

#include "findings.h"

namespace {

bool is_granted(std::size_t bytes) { return bytes <= std::size_t{1} << 20U || !propfan::fuzz::is_testing(); }

}  // namespace

extern "C" void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return is_granted(bytes) ? ::memalign(alignment, bytes) : nullptr;
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return is_granted(bytes) ? std::malloc(bytes) : nullptr;
}
void* operator new(std::size_t bytes) {
  if (void* data = operator new(bytes, std::nothrow)) return data;
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t& /*tag*/) noexcept {
  return aligned_alloc(static_cast<std::size_t>(alignment), bytes);
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  if (void* data = operator new(bytes, alignment, std::nothrow)) return data;
  throw std::bad_alloc();
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { std::free(data); }
void operator delete(void* data, std::align_val_t /*alignment*/) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept { std::free(data); }
