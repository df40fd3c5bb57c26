// Keeps the inputs that go wrong without ending the process, so that one run finds many faults.
#pragma once

#include <span>
#include <string>

namespace propfan::fuzz {

/// Starts on an input. The process ends if it takes 30 s of CPU time, and after it if RLIMIT_CPU has passed.
void watch(std::span<const std::byte> input);

/// Saves the current input, under a name that starts with $PROPFAN_FINDINGS, if the finding is of a new kind.
void report(const std::string& finding);

}  // namespace propfan::fuzz
