// Compiles generated kernels for the host, and loads them.
#pragma once

#include <string>
#include <vector>

#include "grid.h"

namespace propfan::emulator {

struct Source {
  std::string name;  // of the kernel
  std::string text;
};

/// Those that are new to the process share one run of the compiler.
std::vector<Thread> compile_for_host(const std::vector<Source>& sources);

}  // namespace propfan::emulator
