// Runs the threads of a launch on the host, one after another.
#pragma once

#include "block.h"

namespace propfan::emulator {

/// One thread of a kernel, from start to end.
using Thread = void (*)(Block*);

/// `launch` has the sizes, the extents and the parameters. Returns the first fault, at which it stops, or null.
const char* run_grid(Thread thread, const Block& launch);

}  // namespace propfan::emulator
