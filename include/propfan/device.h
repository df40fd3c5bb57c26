// Where an engine runs and where a tensor lives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace propfan {

struct Device {
  enum class Kind : std::uint8_t {
    automatic,  // a GPU where one is usable, else the CPU
    cpu,
    cuda,
    reference,  // plain loops on the host that round exactly as the graph says: the oracle, and slow
    none,       // builds a portable engine that can be saved and inspected, but not run
  };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {Kind::cpu, 0}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  /// Reads "auto", "cpu", "cuda", "cuda:N", "reference" or "none".
  static Device parse(std::string_view text);

  friend bool operator==(const Device&, const Device&) = default;
};

std::string to_string(Device device);

struct DeviceInfo {
  Device device;
  std::string name;
  std::string details;  // instruction set or compute capability, and library versions
  std::size_t memory_bytes = 0;
  std::string problem;  // why it cannot be used; empty if it can
};

/// The CPU and every GPU of this machine, usable or not.
std::vector<DeviceInfo> devices();

/// A cudaStream_t. On the CPU it is ignored and work is done by the time `enqueue` returns.
struct Stream {
  void* handle = nullptr;
};

}  // namespace propfan
