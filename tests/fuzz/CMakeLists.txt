# The fuzzer: the library's sources, but for the CPU and CUDA back ends, under clang's sanitizers. run.py drives it.
cmake_minimum_required(VERSION 3.28)
project(propfan_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(root ${PROJECT_SOURCE_DIR}/../..)
cmake_path(NORMAL_PATH root)
include(${root}/cmake/dependencies.cmake)

set(folders core ir eval onnx passes runtime backends/reference formats compile engine api quantisation)
list(TRANSFORM folders REPLACE "(.+)" "${root}/src/\\1/*.cpp")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folders})
# Tracing comparisons finds the magic numbers of a format, and only slows the code that comes after the readers. They
# are linked last, since the first copy of an inline function serves all files.
set(reading "/src/(formats/|onnx/(reader|tensor_proto|identify|external_data)|core/(names|dim_text|io_format))")
set(readers ${sources})
list(FILTER readers INCLUDE REGEX ${reading})
list(FILTER sources EXCLUDE REGEX ${reading})
add_executable(fuzzer ${sources} ${readers} findings.cpp memory.cpp mutators.cpp targets.cpp)

# Conversions of floats that do not fit an integer are as undefined in ONNX as in C++.
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize=float-cast-overflow,vptr)
target_compile_options(fuzzer PRIVATE ${sanitizers} -O1 -gline-tables-only -w -fpch-instantiate-templates)
set_source_files_properties(${sources} mutators.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize-coverage=trace-cmp)
target_compile_definitions(fuzzer PRIVATE NDEBUG _GLIBCXX_ASSERTIONS PROPFAN_VERSION="0")
target_precompile_headers(fuzzer PRIVATE <algorithm> <charconv> <chrono> <cmath> <filesystem> <functional> <map> <memory>
                          <mutex> <numeric> <optional> <set> <span> <string> <unordered_map> <variant> <vector>)
target_include_directories(fuzzer PRIVATE ${root}/include ${root}/src)
target_link_options(fuzzer PRIVATE ${sanitizers})
target_link_libraries(fuzzer PRIVATE fmt::fmt external::xxhash external::zip ONNX::onnx protobuf::libprotobuf
                      nlohmann_json::nlohmann_json re2::re2 Threads::Threads ${CMAKE_DL_LIBS})
