// What a kernel that runs on the host knows of its launch. The emulator and the kernels that it compiles share it, so
// it includes nothing.
#pragma once

namespace propfan::emulator {

struct Place {
  unsigned x = 0;
  unsigned y = 0;
};

/// The memory of one operand.
struct Extent {
  const char* begin = nullptr;
  const char* end = nullptr;
  bool is_constant = false;
  bool is_writable = false;
};

/// The threads of a block take turns, so each field speaks of the one that is running.
struct Block {
  Place thread;
  Place block;
  Place threads;
  Place blocks;
  bool has_waited = false;  // for the kernel before

  const Extent* extents = nullptr;
  const Extent* extents_end = nullptr;
  const long long* parameters = nullptr;
  const char* fault = nullptr;  // the first thing that a thread did wrong

  /// Returns when all threads that have not ended have called it.
  void (*meet)() = nullptr;
  /// Meets the others, and returns the word that thread `other` brought.
  unsigned long long (*exchange)(unsigned long long word, unsigned other) = nullptr;
};

}  // namespace propfan::emulator
