// The device sources that NVRTC compiles: kernels/*.cuh, core/narrow_floats.h and ir/scalar_math.h, embedded.
#pragma once

#include <string_view>
#include <vector>

namespace propfan::cuda {

// `file_name` has no folder, as in "scalar_math.h". The text ends in a NUL that the view does not count.
std::string_view embedded_source(std::string_view file_name);

// Every embedded file, in a fixed order. The names end in a NUL too.
std::vector<std::string_view> embedded_source_names();

}  // namespace propfan::cuda
