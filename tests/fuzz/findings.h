// Keeps the inputs that go wrong without ending the process, so that one run finds many faults.
#pragma once

#include <functional>
#include <span>
#include <string>

namespace propfan::fuzz {

/// Tests an input. The process ends if it takes 30 s of CPU time, and after it if RLIMIT_CPU has passed.
void watch(std::span<const std::byte> input, const std::function<void()>& test);
bool is_testing();

/// Saves the current input, under a name that starts with $PROPFAN_FINDINGS, if the finding is of a new kind.
void report(const std::string& finding);

}  // namespace propfan::fuzz
