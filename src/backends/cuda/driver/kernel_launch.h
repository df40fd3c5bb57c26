// A Launch made of our own kernels.
#pragma once

#include <bit>
#include <functional>

#include "backends/cuda/driver/queue.h"
#include "backends/cuda/kernels/divisor.cuh"

namespace propfan::cuda {

/// A kernel's parameter of up to 8 bytes. A narrower one takes the low bytes.
struct Parameter {
  enum class Kind : std::uint8_t { number, input, output, workspace, reports, random_keys, counters };

  // NOLINTNEXTLINE(google-explicit-constructor): most parameters are plain numbers
  Parameter(std::int64_t number) : value(number) {}
  Parameter(Kind chosen, std::int64_t number) : kind(chosen), value(number) {}

  static Parameter real(double number) { return std::bit_cast<std::int32_t>(static_cast<float>(number)); }
  static Parameter divisor(std::int64_t number) { return std::bit_cast<std::int64_t>(Divisor::of(number)); }
  static Parameter pointer(const void* address) { return reinterpret_cast<std::intptr_t>(address); }
  /// Null if the node has no such input.
  static Parameter input(std::size_t index) { return {Kind::input, static_cast<std::int64_t>(index)}; }
  static Parameter output(std::size_t index = 0) { return {Kind::output, static_cast<std::int64_t>(index)}; }
  static Parameter workspace(std::int64_t offset = 0) { return {Kind::workspace, offset}; }
  static Parameter reports() { return {Kind::reports, 0}; }
  static Parameter random_keys() { return {Kind::random_keys, 0}; }
  /// Those of the queue.
  static Parameter counters() { return {Kind::counters, 0}; }

  /// The word that the kernel gets in a call.
  [[nodiscard]] std::int64_t resolve(const runtime::Arguments& arguments, Reports* reports, const void* key) const;

  Kind kind = Kind::number;
  std::int64_t value = 0;
};

/// Describes one of a call's tensors to TMA.
using MapEncoder = std::function<void(CUtensorMap&, const runtime::Arguments&)>;

struct KernelCall {
  const Function* function = nullptr;
  Geometry geometry;
  std::vector<Parameter> parameters;
  std::vector<MapEncoder> maps = {};           // at most three; they go before the other parameters
  std::shared_ptr<const void> structure = {};  // one that the host and the kernel share; it follows the maps
  std::size_t streamed_bytes = 0;              // of input 1, which holds weights; see Geometry::streamed

  void run(Queue& queue, const runtime::Arguments& arguments = {}) const;
};

/// The calls run in order.
std::unique_ptr<runtime::Launch> make_launch(std::vector<KernelCall> calls, std::int64_t workspace_bytes = 0);

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return divide_up(a, b) * b; }

/// `count` blocks along x. Throws ErrorCode::unsupported if a grid cannot have as many.
Geometry blocks(std::int64_t count, unsigned threads = 256);
/// A thread for each of `count` items.
inline Geometry threads_for(std::int64_t count, unsigned threads = 256) {
  return blocks(divide_up(count, threads), threads);
}

}  // namespace propfan::cuda
