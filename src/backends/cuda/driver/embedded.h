// The device sources that NVRTC compiles: all in kernels/, core/narrow_floats.h and ir/scalar_math.h, embedded.
#pragma once

#include <string_view>
#include <vector>

namespace propfan::cuda {

// `file_name` is as kernels include it, such as "scalar_math.h" or "product/params.cuh". The text ends in a NUL that
// the view does not count.
std::string_view embedded_source(std::string_view file_name);

// Every embedded file, in a fixed order. The names end in a NUL too.
std::vector<std::string_view> embedded_source_names();

}  // namespace propfan::cuda
